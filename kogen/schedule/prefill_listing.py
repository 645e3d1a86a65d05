"""Prefill's plan as text, one fact a line."""

from __future__ import annotations

from collections.abc import Iterator

from kogen.schedule.listing import FORMAT, equations, windows
from kogen.schedule.memory import expert_bytes
from kogen.schedule.phases import (
    PATCH_ROWS,
    STEP_COLUMNS,
    Attend,
    Buffer,
    Choose,
    Combine,
    Heads,
    Loop,
    Phase,
    Prefill,
    Product,
    Sort,
    Sweeps,
)
from kogen.schedule.settings import spans


def listing(prefill: Prefill) -> str:
    target = prefill.schedule.target
    lines = [
        f"schedule format {FORMAT}",
        f"target {target.name} {target.architecture}",
        f"prefill chunk={prefill.chunk} threads={prefill.threads} launches={len(list(prefill.launches()))} "
        f"last={prefill.last.name} in_layer={prefill.last_region - 1}",
        f"shared bytes={prefill.shared_bytes}/{target.compute.shared_bytes_per_block}",
        f"scratch bytes={prefill.scratch_bytes}",
        "",
        *map(_buffer, (prefill.tokens, prefill.carry, *prefill.sent)),
    ]
    for loop in prefill.loops:
        lines += ["", "prologue" if loop is prefill.loops[0] else f"loop {loop.routine.name} layers={layers(loop)}"]
        lines += (f"  {_buffer(buffer)}" for buffer in loop.buffers)
        last_phases = {phase.task.name: phase for phase in loop.phases}
        for phase in loop.phases:
            facts = " ".join(_facts(phase, target.compute.lanes))
            lines += [f"  phase {phase.name} blocks<={phase.split.blocks(prefill.chunk)} {facts}"]
            lines[-1] += " after=all_ranks" * phase.reads_peers
            lines += (f"    {line}" for line in work(phase))
            if phase is last_phases[phase.task.name]:
                lines += (f"    {line}" for line in loop.routine.settings_of(phase.task))
    return "\n".join(lines) + "\n"


def layers(loop: Loop) -> str:
    return spans([region - 1 for region in loop.routine.regions])


def work(phase: Phase) -> list[str]:
    """What a phase computes, a line for each formula."""
    match phase:
        case Combine(task=task):
            return ["dot0 = sum(parts of the row's picks)", *equations(task)[len(task.sweeps) :]]
        case Product(task=task) if task.mixes:
            return [*equations(task)[: len(task.sweeps)], "part = dot0"]
        case Sort():
            return ["lists[expert] = its picks, in the order of the rows"]
        case Sweeps(task=task):
            return equations(task)[: len(phase.batches)]
        case Product(task=task):
            return equations(task)[len(task.sweeps) :]
        case Heads() | Choose():
            return equations(phase.task)
    assert isinstance(phase, Attend)
    return [f"{phase.task.value.name} = attention(query, cache)"]


def _buffer(buffer: Buffer) -> str:
    return (
        f"buffer {buffer.name} [{buffer.rows},{buffer.pitch}] {buffer.element} offset={buffer.offset}"
        + f" slots={buffer.slots}" * (buffer.slots > 1)
    )


def _facts(phase: Phase, lanes: int) -> Iterator[str]:
    match phase:
        case Sweeps():
            yield f"template={'combine' if isinstance(phase, Combine) else 'sweeps'}"
            yield f"block_tokens={phase.split.tokens} batches={','.join(map(str, phase.batches))}"
        case Product(task=task, tiling=tiling):
            assert task.weights is not None
            expert = f"+expert*{expert_bytes(task.weights.copies[0][0], lanes)}" if task.route else ""
            yield f"template=product weights={task.weights.base}+index*{task.weights.stride}{expert}"
            yield from [f"encoding={task.encoding}"] * bool(task.encoding)
            yield f"matrices={task.matrices}" + " rows=picks" * bool(task.route)
            yield f"tile={tiling.tokens}x{tiling.weight_rows}x{STEP_COLUMNS}"
            yield f"warps={tiling.warps_down}x{tiling.warps_across} stages={tiling.stages}"
            yield f"shared_bytes={tiling.shared_bytes}"
        case Choose(task=route) | Sort(task=route):
            yield f"template={'route' if isinstance(phase, Choose) else 'sort'} experts={route.chosen}/{route.experts}"
        case Heads():
            yield f"template=heads heads={phase.task.heads}/{phase.task.kv_heads}x{phase.task.head_dim}"
            yield f"units={phase.task.units} cache_offset={phase.task.cache_offset}"
        case Attend():
            yield f"template=attention window={windows(phase.task)}" + " sinks=yes" * bool(phase.task.sinks)
            yield f"warp_tokens={phase.token_patches * PATCH_ROWS} slices={phase.slices}"
