"""Loads a runner from the keywords of `kogen.load`."""

from dataclasses import fields, replace

from kogen.compiler.spec import BuildSpec
from kogen.engine import loading
from kogen.engine.load_options import LoadOptions


def split_options(model, profile=False, **keywords):
    """The spec and the options of a load."""
    options = LoadOptions(**{own.name: keywords.pop(own.name) for own in fields(LoadOptions) if own.name in keywords})
    return replace(BuildSpec.of(model, **keywords), profile=profile), options


def open_runner(model, target=None, device="auto", **keywords):
    return loading.open_runner(*split_options(model, target=target, device=device, **keywords))
