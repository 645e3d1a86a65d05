"""Renders the sources that no schedule shapes: the kernels that fill and read memory, and the simulator's machine."""

from __future__ import annotations

from kogen.render import abi
from kogen.render.sources import Prelude, fill, prelude_view
from kogen.target.schema import Target

SUPPORT_THREADS = 512


def render_support(prelude: Prelude, target: Target) -> str:
    view = prelude_view(prelude, target, "direct")
    structs = (abi.FILL, abi.FILL_LOSSLESS, abi.FILL_CODES, abi.READ)
    return fill("core/support.j2", **view, structs=structs, threads=SUPPORT_THREADS)


def render_head_copy(prelude: Prelude, target: Target) -> str:
    view = prelude_view(prelude, target, "direct")
    return fill("ops/projection/filter/copy.j2", **view, structs=(abi.QUANTISE_HEAD,), threads=SUPPORT_THREADS)


def render_machine(lanes: int) -> str:
    return fill("isa/sim/machine.j2", lanes=lanes)
