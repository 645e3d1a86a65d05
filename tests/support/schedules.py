"""Makes schedules without a compiler, and spoils them."""

from __future__ import annotations

import inspect
import re
from dataclasses import fields, is_dataclass, replace

import pytest

import kogen
from kogen.compiler.pipeline import render
from kogen.compiler.spec import BuildSpec
from kogen.ir.formula import Step
from kogen.ir.op import Op
from kogen.ir.weights import Weight
from kogen.ops.rope.settings import Rope
from kogen.target.loading import load_target


def schedule_of(model="llama-3.2-1b", target="h200", arch=None, **options):
    return render(BuildSpec(model, load_target(target), arch=arch, tuned=False, **options)).schedule


def at_its_line(function, message, error=kogen.KogenError):
    """Expects an error that starts with the file and the line of `function`."""
    file, line = inspect.getfile(function), inspect.getsourcelines(function)[1]
    return pytest.raises(error, match=f"^{re.escape(file)}:{line}: .*{message}")


def swapped(old, new, item):
    """The schedule with `old` replaced wherever it is mentioned, as a consistent planner's mistake would have it."""
    if type(item) is type(old) and item == old:
        return new
    if isinstance(item, Step):
        return Step(swapped(old, new, item.term), item.arguments)
    if isinstance(item, tuple):
        return tuple(swapped(old, new, part) for part in item)
    if is_dataclass(item) and not isinstance(item, Weight | Rope | Op):
        return replace(item, **{own.name: swapped(old, new, getattr(item, own.name)) for own in fields(item)})
    return item


def changed(schedule, item, **changes):
    return swapped(item, replace(item, **changes), schedule)


def with_phases(plan, change):
    prologue, loop = plan.loops
    return replace(plan, loops=(prologue, replace(loop, phases=tuple(change(loop.phases)))))
