"""Prefill's plan as text, one fact a line."""

from __future__ import annotations

from kogen.ir.prefill import Buffer, Prefill
from kogen.schedule.listing import FORMAT
from kogen.schedule.settings import layers_of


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
        *map(_buffer, (prefill.tokens, prefill.residual, *prefill.sent, *prefill.lasting)),
    ]
    for loop in prefill.loops:
        lines += [
            "",
            "prologue" if loop is prefill.loops[0] else f"loop {loop.routine.name} layers={layers_of(loop.routine)}",
        ]
        lines += (f"  {_buffer(buffer)}" for buffer in loop.buffers)
        last_phases = {phase.task.name: phase for phase in loop.phases}
        for phase in loop.phases:
            facts = " ".join(phase.facts(target.compute.lanes))
            after = " after=all_ranks" if phase.reads_peers else ""
            after += " only=first_layer" if phase.first_layer_only else ""
            lines.append(f"  phase {phase.name} blocks<={phase.split.blocks(prefill.chunk)} {facts}{after}")
            lines += (f"    {line}" for line in phase.equations())
            if phase is last_phases[phase.task.name]:
                lines += (f"    {line}" for line in loop.routine.settings_of(phase.task))
    return "\n".join(lines) + "\n"


def _buffer(buffer: Buffer) -> str:
    slots = f" slots={buffer.versions}" if buffer.versions > 1 else ""
    slots += " panels" if buffer.panels else ""
    slots += f" ranks={buffer.ranks}" if buffer.ranks > 1 else ""
    return f"buffer {buffer.name} [{buffer.rows},{buffer.pitch}] {buffer.element} offset={buffer.offset}{slots}"
