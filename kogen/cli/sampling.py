"""The options that choose tokens."""

from __future__ import annotations

import functools
import logging
from dataclasses import replace
from typing import Any

import click

from kogen.cli.options import Command
from kogen.engine.load_options import LoadOptions
from kogen.engine.sampling import SamplingOptions

_NEED_TEMPERATURE = {"top_k": (0, 1), "top_p": (1,), "min_p": (0,), "seed": ()}  # With the values that ask for nothing.
_log = logging.getLogger("kogen")


def sampling(command: Command) -> Command:
    """Passes the options that were given as one dict, `sampling`. It checks them before the long load."""

    @click.option("--temperature", type=float, help="0 is greedy. [0; for chat, the checkpoint's]")
    @click.option("--top-k", type=int, help="Sample among the K likeliest tokens.")
    @click.option("--top-p", type=float, help="Sample among the likeliest tokens that hold this mass.")
    @click.option("--min-p", type=float, help="Sample among the tokens that are this share as likely as the likeliest.")
    @click.option("--repetition-penalty", type=float, help="Above 1, it lowers the tokens that have come before.")
    @click.option("--seed", type=int, help="Makes sampling repeatable.")
    @functools.wraps(command)
    def wrapped(**given: Any) -> None:
        options = {name: given.pop(name) for name in ("temperature", "repetition_penalty", *_NEED_TEMPERATURE)}
        chosen = {name: value for name, value in options.items() if value is not None}
        SamplingOptions(**chosen)
        command(sampling=chosen, **given)

    return wrapped


def note_if_greedy(given: dict[str, Any], default_temperature: float = 0.0) -> None:
    idle = any(name in given and given[name] not in neutral for name, neutral in _NEED_TEMPERATURE.items())
    if idle and given.get("temperature", default_temperature) == 0:
        _log.warning("--top-k, --top-p, --min-p and --seed do nothing to a greedy reply; give a --temperature above 0")


def generation_config(command: Command) -> Command:
    """It goes below `options.loading`, and adds to its `load`."""

    @click.option("--no-generation-config", is_flag=True, help="Ignore the sampling settings of the checkpoint.")
    @functools.wraps(command)
    def wrapped(load: LoadOptions, no_generation_config: bool, **given: Any) -> None:
        command(load=replace(load, generation_config=not no_generation_config), **given)

    return wrapped
