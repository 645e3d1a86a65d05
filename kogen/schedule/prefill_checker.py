"""Checks a finished prefill plan. It shares no code with the planner."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

from kogen.errors import ScheduleError
from kogen.schedule.geometry import LANE_BYTES
from kogen.schedule.phases import (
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
from kogen.schedule.tasks import Attention
from kogen.schedule.values import RankSum, Value


def check(prefill: Prefill) -> None:
    faults = [*_fit(prefill), *_order(prefill), *_appends(prefill), *_sums(prefill)]
    faults += (fault for loop in prefill.loops for fault in _layout(prefill, loop))
    faults += (fault for phase in prefill.phases for fault in _experts(prefill, phase))
    if faults:
        raise ScheduleError("\n  - ".join(["the prefill plan fails its check:", *dict.fromkeys(faults)]))


def _accesses(phase: Phase) -> tuple[list[Buffer], list[Buffer]]:
    """What a phase reads, and what it writes."""
    reads, writes = list(phase.reads.values()), list(phase.writes.values())
    if isinstance(phase, Sweeps | Product) and phase.operand:
        (reads if isinstance(phase, Product) else writes).append(phase.operand)
    if isinstance(phase, Heads | Attend):
        (reads if isinstance(phase, Attend) else writes).append(phase.queries)
    if isinstance(phase, Combine):
        reads.append(phase.parts)
    if routing := phase.routing:
        chosen, listed = [routing.picks, routing.weights], [routing.lists, routing.counts]
        (writes if isinstance(phase, Choose) else reads).extend(chosen)
        if isinstance(phase, Sort) or (isinstance(phase, Product) and phase.task.route):
            (writes if isinstance(phase, Sort) else reads).extend(listed)
    return reads, writes


def _fit(prefill: Prefill) -> Iterator[str]:
    target, weights = prefill.schedule.target, prefill.schedule.weight_bytes
    if prefill.shared_bytes > (allowed := target.compute.shared_bytes_per_block):
        yield f"a block takes {prefill.shared_bytes:,} bytes of shared memory, but {target.name} allows {allowed:,}"
    if prefill.threads > (allowed := target.compute.max_threads_per_block):
        yield f"a block has {prefill.threads} threads, but {target.name} allows {allowed}"
    # Weights that do not fit by themselves are refused when they are loaded.
    if weights <= target.memory.bytes < weights + prefill.scratch_bytes:
        yield (
            f"chunks of {prefill.chunk:,} tokens take {prefill.scratch_bytes:,} bytes beside {weights:,} of weights, "
            f"but {target.name} has {target.memory.bytes:,}; lower the chunk"
        )


def _layout(prefill: Prefill, loop: Loop) -> Iterator[str]:
    used = (buffer for phase in loop.phases for buffers in _accesses(phase) for buffer in buffers)
    buffers = sorted({prefill.tokens, prefill.carry, *used}, key=lambda buffer: (buffer.offset, buffer.name))
    yield from (f"{a.name} and {b.name} overlap" for a, b in pairwise(buffers) if a.end > b.offset)
    routings = [phase.routing for phase in loop.phases if phase.routing]
    by_expert = {buffer for routing in routings for buffer in (routing.lists, routing.counts)}
    for buffer in buffers:
        if buffer.offset % LANE_BYTES or not 0 <= buffer.offset < buffer.end <= prefill.scratch_bytes:
            yield f"{buffer.name}, at {buffer.offset:,}, is misaligned or outside {prefill.scratch_bytes:,} bytes"
        if buffer.rows < prefill.chunk and buffer not in by_expert:
            yield f"{buffer.name} has {buffer.rows} rows for {prefill.chunk} tokens"
    for phase in loop.phases:
        for item, buffer in (*phase.reads.items(), *phase.writes.items()):
            if isinstance(item, Value) and buffer.pitch < item.width:
                yield f"{buffer.name} has {buffer.pitch} columns for {item.width}"
        if isinstance(phase, Product) and not phase.task.route and phase.operand.rows % phase.tiling.tokens:
            yield f"{phase.name} copies {phase.tiling.tokens} rows at a time of an operand with {phase.operand.rows}"


def _experts(prefill: Prefill, phase: Phase) -> Iterator[str]:
    """Buffers and blocks must do for any routing: every row on one expert, or the picks spread over all."""
    routing, chunk = phase.routing, prefill.chunk
    gathers = isinstance(phase, Product) and phase.task.route is not None
    needs: list[tuple[Buffer, int, int]] = []
    if routing:
        experts, chosen = routing.task.experts, routing.task.chosen
        needs += [(routing.picks, chunk, chosen), (routing.weights, chunk, chosen)]
        needs += [(routing.lists, experts, chunk), (routing.counts, experts, 1)]
        if isinstance(phase, Combine):
            needs.append((phase.parts, chunk * chosen, phase.task.values[0].width))
        if isinstance(phase, Sort) and phase.split.blocks(chunk) != experts:
            yield f"{phase.name} has {phase.split.blocks(chunk)} blocks for {experts} experts"
        if isinstance(phase, Product) and gathers:
            task, picks = phase.task, chunk * chosen
            if task.route != routing.task:
                yield f"{phase.name} follows another route than its task"
            columns = -(-task.sweeps[-1].width // STEP_COLUMNS) * STEP_COLUMNS
            needs.append((phase.operand, picks if task.mixes else chunk, columns))
            needs += ((buffer, picks, task.values[0].width) for buffer in phase.writes.values())
            # An expert's first pick opens a tile, and so does each whole tile of picks after it.
            opened = min(experts, picks)
            tiles = opened + min((picks - opened) // phase.tiling.tokens, opened * ((chunk - 1) // phase.tiling.tokens))
            if (blocks := phase.split.blocks(chunk)) < (most := tiles * phase.tiling.strips(task.outputs[0])):
                yield f"{phase.name} has {blocks} blocks, but a routing may need {most}"
    elif gathers or isinstance(phase, Choose | Sort | Combine):
        yield f"{phase.name} has no routing"
    for buffer, rows, pitch in needs:
        if buffer.rows < rows or buffer.pitch < pitch:
            yield f"{buffer.name} is [{buffer.rows},{buffer.pitch}], but {phase.name} may use [{rows},{pitch}]"


def _order(prefill: Prefill) -> Iterator[str]:
    for number, loop in enumerate(prefill.loops):
        written = {*prefill.sent, *[prefill.carry] * bool(number)}
        for phase in loop.phases:
            reads, writes = _accesses(phase)
            yield from (f"{phase.name} reads {x.name} before it is written" for x in reads if x not in written)
            if prefill.carry in writes and phase is not loop.phases[-1]:
                yield f"{phase.name} overwrites the carry before the end of {loop.routine.name}"
            written.update(writes)


def _sums(prefill: Prefill) -> Iterator[str]:
    """Ranks wait for each other before each phase that reads from peers, and nowhere else."""
    holds: dict[tuple[Buffer, int], int] = {}  # The region that wrote each slot.
    being_read: set[tuple[Buffer, int]] = set()
    for phase, region, _ in prefill.launches():
        being_read = set() if phase.reads_peers else being_read
        for one, buffer in phase.reads.items():
            if isinstance(one, RankSum):
                being_read.add(slot := (buffer, (region - one.delay) % buffer.slots))
                if holds.get(slot) != region - one.delay:
                    yield f"{phase.name} reads a slot of {buffer.name} that holds nothing, or another layer's"
        for buffer in set(prefill.sent).intersection(phase.writes.values()):
            holds[buffer, region % buffer.slots] = region
            if (buffer, region % buffer.slots) in being_read:
                yield f"{phase.name} overwrites {buffer.name} while a peer may read it"


def _appends(prefill: Prefill) -> Iterator[str]:
    made = [(phase.task, member) for phase, _, member in prefill.launches() if isinstance(phase, Heads)]
    for routine, task in prefill.schedule.tasks():
        if isinstance(task, Attention):
            members = [member for appended, member in made if appended is task]
            if members != list(range(layers := len(routine.regions))):
                yield f"{task.name} of {routine.name} fills the cache of {len(members)} layers, not {layers}"
