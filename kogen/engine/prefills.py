"""The prefill kernels of a load. Those that nobody asked for are `optional`, and never fail it."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

from kogen.errors import DeviceError, ScheduleError, ToolchainError
from kogen.ir.prefill import Prefill
from kogen.ir.schedule import Schedule
from kogen.render.prefill import render_prefill
from kogen.runtime.device import Device
from kogen.runtime.memory import ModelMemory
from kogen.runtime.prefill import Prefiller
from kogen.schedule.prefill import DEFAULT_CHUNK, plan_prefill
from kogen.target.card import Card
from kogen.toolchain.kernels import compile_prefill

_log = logging.getLogger("kogen")


def pays_on(card: Card | None) -> bool:
    """The simulator gains less by it than compiling it takes."""
    return card is not None


def plan_all(widest: Schedule, context: int, optional: bool) -> list[Prefill]:
    try:
        return [plan_prefill(model, min(DEFAULT_CHUNK, context)) for model in widest.models]
    except ScheduleError as error:
        if not optional:
            raise
        return do_without(error)


def compile_all(machine: Device, prefills: Sequence[Prefill], optional: bool) -> list[tuple[Prefill, bytes]]:
    try:
        return [(prefill, _compile(machine, prefill)) for prefill in prefills]
    except ToolchainError as error:
        if not optional:
            raise
        return do_without(error)


def load_all(memory: ModelMemory, compiled: Sequence[tuple[Prefill, bytes]], optional: bool) -> list[Prefiller]:
    try:
        return [Prefiller(memory, prefill, binary) for prefill, binary in compiled]
    except DeviceError as error:
        if not optional:
            raise
        return do_without(error)


def do_without(why: object) -> list[Any]:
    _log.warning("going on without prefill, so long prompts are slow: %s", " ".join(str(why).split())[:300])
    return []


def _compile(machine: Device, prefill: Prefill) -> bytes:
    source, architecture = render_prefill(prefill, machine.prelude, "kogen.load"), prefill.schedule.target.architecture
    return machine.compile(source, architecture) if machine.prelude == "sim" else compile_prefill(source, prefill).code
