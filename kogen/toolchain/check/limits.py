"""Holds the compiler's figures against the target."""

from __future__ import annotations

from collections.abc import Iterator

from kogen.ir.geometry import ceil_div
from kogen.ir.schedule import Schedule
from kogen.target.schema import Compute
from kogen.toolchain.usage import Usage


def register_limit(compute: Compute, threads: int) -> int:
    """What a thread may have if its block is to fit. The bank that holds the most warps decides."""
    warps_in_bank = ceil_div(threads, compute.lanes * compute.register_banks)
    in_bank = compute.registers_per_sm // compute.register_banks // compute.lanes
    return min(in_bank // warps_in_bank, compute.max_registers_per_thread)


def _knobs_to_lower(schedule: Schedule) -> str:
    grid = schedule.grid
    knobs = {"warps": grid.warps, "rows": grid.rows, "held_fragments": grid.held_fragments}
    if held := schedule.knob("held_stages"):
        knobs["held_stages"] = held
    if (slices := schedule.knob("attention_slices") or 1) > 1:
        knobs["attention_slices"] = slices
    *first, last = (f"{name} (now {value})" for name, value in knobs.items())
    return f"lower {', '.join(first)} or {last}"


def faults(usage: Usage, schedule: Schedule) -> Iterator[str]:
    target, threads = schedule.target, schedule.grid.threads
    limit = register_limit(target.compute, threads)
    if usage.spill_bytes:
        yield (
            f"it spills {usage.spill_bytes:,} bytes and the limit is 0: {threads} threads leave too few "
            f"registers for each; {_knobs_to_lower(schedule)}"
        )
    elif usage.stack_bytes:
        yield (
            f"a thread takes {usage.stack_bytes:,} bytes of stack and the limit is 0; index local arrays by constants "
            f"only, or {_knobs_to_lower(schedule)}"
        )
    if usage.registers > limit:
        yield (
            f"a thread takes {usage.registers} registers, but {target.name} has {limit} for each of {threads} threads; "
            f"{_knobs_to_lower(schedule)}"
        )
    planned, allowed = schedule.shared.total_bytes, target.compute.shared_bytes_per_block
    if planned + usage.static_shared_bytes > allowed:
        yield (
            f"a block takes {planned + usage.static_shared_bytes:,} bytes of shared memory ({planned:,} planned and "
            f"{usage.static_shared_bytes:,} static), but {target.name} allows {allowed:,}; lower ring_stages"
        )
