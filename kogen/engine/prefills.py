"""The prefill kernels of a load. Those that nobody asked for are `optional`, and never fail it."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kogen.compiler.pipeline import RenderedPrefill, compile_for
from kogen.compiler.scheduling import Planned
from kogen.compiler.spec import BuildSpec
from kogen.errors import DeviceError, ScheduleError, ToolchainError
from kogen.ir.prefill import Prefill
from kogen.runtime.device import Device
from kogen.runtime.memory import ModelMemory
from kogen.runtime.prefill import Prefiller
from kogen.schedule.prefill import DEFAULT_CHUNK, plan_prefill
from kogen.schedule.prefill_chunk import chunk_for
from kogen.target.card import Card

_log = logging.getLogger("kogen")


def pays_on(card: Card | None) -> bool:
    """The simulator gains less by it than compiling it takes."""
    return card is not None


def plan_all(spec: BuildSpec, largest: Planned, context: int, optional: bool) -> list[RenderedPrefill]:
    """One for each model of the largest kernel."""
    usual = chunk_for(largest.schedule, DEFAULT_CHUNK)
    chunk = usual if spec.edit_of("prefill") else min(usual, context)  # A build knows no context.
    try:
        plans = [plan_prefill(model, chunk) for model in largest.schedule.models]
    except ScheduleError as error:
        if not optional:
            raise
        return do_without(error)
    return [RenderedPrefill(spec, largest.model, plan, "kogen.load") for plan in plans]


def compile_all(device: Device, kernels: Sequence[RenderedPrefill], optional: bool) -> list[tuple[Prefill, bytes]]:
    try:
        return [_compile(device, kernel, optional) for kernel in kernels]
    except (ScheduleError, ToolchainError) as error:
        if not optional:
            raise
        return do_without(error)


def _compile(device: Device, kernel: RenderedPrefill, optional: bool) -> tuple[Prefill, bytes]:
    """Phases with wgmma leave the compiler few registers to spare. The portable ones are far better than none."""
    try:
        return kernel.prefill, compile_for(device, kernel)
    except ToolchainError as error:
        if not optional or not kernel.schedule.target.isa.has_warpgroups:
            raise
        _log.warning("trying prefill without wgmma, which is slower: %s", _brief(error))
    portable = plan_prefill(kernel.schedule, min(kernel.prefill.chunk, DEFAULT_CHUNK), warpgroups=False)
    return portable, compile_for(device, replace(kernel, prefill=portable))


def load_all(memory: ModelMemory, compiled: Sequence[tuple[Prefill, bytes]], optional: bool) -> list[Prefiller]:
    try:
        return [Prefiller(memory, prefill, binary) for prefill, binary in compiled]
    except DeviceError as error:
        if not optional:
            raise
        return do_without(error)


def do_without(why: object) -> list[Any]:
    _log.warning("going on without prefill, so long prompts are slow: %s", _brief(why))
    return []


def _brief(why: object) -> str:
    return " ".join(str(why).split())[:300]
