"""Checks a finished schedule against the rules that the templates rely on.

It reads the schedule alone and shares no code with the planner, so a planner's mistake is not made twice.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import pairwise
from math import ceil

from kogen.dsl.graph import MAX_LAYERS, Weight
from kogen.errors import ScheduleError
from kogen.schedule.entry_checker import entry_faults
from kogen.schedule.formula import Formula
from kogen.schedule.geometry import ELEMENT_BYTES, LANE_BYTES, QUAD, SLOTS, TILE_ROWS, packing
from kogen.schedule.link_checker import link_faults
from kogen.schedule.pacing_checker import pacing_faults
from kogen.schedule.program import Routine, Schedule
from kogen.schedule.tasks import (
    Attention,
    LatentAttention,
    Projection,
    Route,
    Select,
    Task,
    awaited,
    gathers,
    histories,
)
from kogen.schedule.values import Parts, Value

Faults = Iterator[str]
Extent = tuple[int, int, str]  # Start, size and owner.


def check(schedule: Schedule) -> None:
    """Raise unless each output is written once, each read follows its write, no buffer is reused while it may be
    read, no wait is circular, and memory fits."""
    memory = schedule.target.memory.bytes
    if (weights := schedule.ranks.hosted * schedule.weight_bytes) > memory:
        raise ScheduleError(
            f"the weights take {weights / 1e9:,.1f} GB, but {schedule.target.name} has {memory / 1e9:,.1f} GB; "
            "choose a larger target, or more GPUs with --tp"
        )
    faults = [*_block_faults(schedule), *_device_memory_faults(schedule), *_batch_faults(schedule)]
    faults += link_faults(schedule)
    for model in schedule.models:
        faults += _region_faults(model)
        for routine in model.routines:
            faults += (f"{routine.name}: {fault}" for fault in _routine_faults(routine, model))
    if faults:
        raise ScheduleError("the schedule is unsound, which is a fault in kogen:\n  " + "\n  ".join(faults))


def _overlaps(space: str, extents: Iterable[Extent], room: int) -> Faults:
    laid = sorted([*extents, (room, 0, "the end")])
    for (start, size, owner), (after, _, other) in pairwise(laid):
        if start + size > after or owner == "the end":
            yield f"{space}: {owner} overlaps {other}"


def _block_faults(schedule: Schedule) -> Faults:
    grid, stream, shared, compute = schedule.grid, schedule.stream, schedule.shared, schedule.target.compute
    if (blocks := schedule.ranks.hosted * grid.blocks) > compute.sms:
        yield f"{blocks} blocks wait for each other, but only {compute.sms} can be resident"
    if grid.threads > compute.max_threads_per_block:
        yield f"{grid.threads} threads exceed {compute.max_threads_per_block}"
    if stream.strategy == "direct":
        if not 0 < stream.copies_in_flight * stream.stage_warps <= grid.feeder_warps:
            yield f"consumers wait for stages that none of the {grid.feeder_warps} feeder warps loads"
        if stream.stage_loads != ceil(grid.stage_bytes / (stream.stage_warps * grid.lanes * LANE_BYTES)):
            yield "the feeders' loads do not write each byte of a stage once"
    elif not 1 <= stream.copies_in_flight <= stream.ring_stages:
        yield f"{stream.copies_in_flight} copies in flight reuse a stage of a ring of {stream.ring_stages}"
    elif stream.in_turns and stream.copies_in_flight > min(grid.feeder_warps, stream.ring_stages - 1):
        yield "a turn has no feeder, or a feeder could miss the landing of its last copy"
    if shared.total_bytes > compute.shared_bytes_per_block:
        yield f"shared memory: {shared.total_bytes} bytes exceed {compute.shared_bytes_per_block}"
    if stream.ring_stages * grid.stage_bytes + shared.workspace_bytes > shared.total_bytes:
        yield "shared memory: the ring and the workspace overlap the end"
    held = grid.warps * grid.registers + grid.feeder_warps * grid.feeder_registers
    if not held * grid.lanes <= grid.threads * grid.launch_registers <= compute.registers_per_sm:
        yield "warps wait for more registers than their block has"


def _batch_faults(schedule: Schedule) -> Faults:
    batch, draft, rows = schedule.batch, schedule.draft, schedule.grid.rows
    if batch and max(batch.seats, 1 + batch.drafts) > rows:
        yield f"{batch.seats} seats with {batch.drafts} drafts need more than {rows} rows, so some are never served"
    if (draft is not None) != (batch is not None and batch.drafter in ("model", "mtp")):
        yield "a draft model is waited for but absent, or present but never run"
    lasts = [routine.tasks[-1].values[0] for routine in schedule.routines if schedule.layers in routine.regions]
    stored = {(last.recall, last.width) for last in lasts}
    recalls = (one for _, task in (draft or schedule).tasks() for one in gathers(task) if not one.sources)
    if any(one.history is None or (one.history, one.width) not in stored for one in recalls):
        yield "the draft recalls what no layer stores, or what another block does"
    shared = ("grid", "stream", "placement", "shared", "exchanges", "weight_type", "ranks", "links")
    for name in (name for name in shared if draft and getattr(draft, name) != getattr(schedule, name)):
        yield f"the draft model counts on another {name} than the kernel has"


def _region_faults(schedule: Schedule) -> Faults:
    regions = sorted(region for routine in schedule.routines for region in routine.regions)
    if regions != list(range(schedule.layers + 2)):
        yield "the routines do not run each region once"
    if schedule.layers > MAX_LAYERS:
        yield f"tags are reused within a token of {schedule.layers} layers"


def _packed_bytes(parts: Parts, lanes: int) -> int:
    def row_bytes(w: Weight) -> int:
        if not w.encoding:
            return 2 * lanes * ceil(w.columns / lanes)
        pieces = ceil(w.columns / (QUAD * lanes))
        if w.encoding == "fp8":
            return pieces * QUAD * lanes + 4 * ceil(pieces / 4)
        return pieces * QUAD * lanes * {"fp8_blocks": 132, "mxfp4": 68}[w.encoding] // 128

    return sum(
        (w.experts or 1) * (ceil(w.rows / TILE_ROWS) * TILE_ROWS * row_bytes(w) if w.role == "matrix" else 4 * w.rows)
        for part in parts
        for w in part
    )


def _exchange_memory_faults(schedule: Schedule) -> Faults:
    placement = schedule.placement
    whole_pieces = schedule.copied_bytes // (placement.copies * placement.piece_bytes) * placement.piece_bytes
    rooms = {placement.copies: whole_pieces, 1: schedule.exchange_bytes}
    for copies, room in rooms.items():
        extents = [(e.offset, SLOTS * e.words, e.name) for e in schedule.exchanges if e.copies == copies]
        extents += (
            (e.counter, 1, f"the counter of {e.name}") for e in schedule.exchanges if e.arrivals and copies == 1
        )
        yield from _overlaps("exchanges", extents, room // 4)
    for exchange in schedule.exchanges:
        if exchange.copies not in rooms:
            yield f"exchange {exchange.name}: a reader can wait at a copy that nothing writes"
    if 1 << len(placement.flips) != placement.copies or any(
        flip % (placement.copies * placement.piece_bytes) for flip in placement.flips
    ):
        yield "the address map sends a reader outside an exchange's copies"


def _device_memory_faults(schedule: Schedule) -> Faults:
    weights = (
        (packed.base + member * packed.stride, _packed_bytes(parts, schedule.grid.lanes), f"{packed.name}[{member}]")
        for model in schedule.models
        for packed in model.packed
        for member, parts in enumerate(packed.copies)
    )
    yield from _overlaps("weights", weights, schedule.weight_bytes)
    yield from _exchange_memory_faults(schedule)
    tasks = [pair for model in schedule.models for pair in model.tasks()]
    caches = [
        (task.cache_offset, len(routine.regions) * task.units * task.page_bytes, f"{routine.name}.{task.name}")
        for routine, task in tasks
        if isinstance(task, Attention)
    ]
    owners = {history: f"{routine.name}.{task.name}" for routine, task in tasks for history in histories(task)}
    caches += ((history.offset, history.layers * history.page_bytes, name) for history, name in owners.items())
    yield from _overlaps("KV cache", caches, schedule.cache_bytes_per_page)

    # A routine counts its own uses of an exchange, so a second writer would repeat tags. The carry counts regions.
    written = [value.exchange for _, task in tasks for value in task.values if value.role != "carry_out"]
    written += [task.partials for _, task in tasks if isinstance(task, Attention | LatentAttention)]
    written += [task.tallies for _, task in tasks if isinstance(task, Select)]
    written += [model.routines[0].tasks[-1].values[0].exchange for model in schedule.models]
    written += schedule.exchanges[-1 if schedule.links else -2 :]
    for exchange in dict.fromkeys(filter(None, written)):
        if written.count(exchange) > 1:
            yield f"exchange {exchange.name} is reused while it may be read: it has {written.count(exchange)} writers"
        if exchange not in schedule.exchanges:
            yield f"exchange {exchange.name} has no memory"


def _routine_faults(routine: Routine, schedule: Schedule) -> Faults:
    grid = schedule.grid
    writers = {value: task for task in routine.tasks for value in task.values}
    ends = [value for value in writers if value.role != "local"]
    last = "logits" if routine is schedule.routines[-1] else "carry_out"
    if ends != list(routine.tasks[-1].values) or [value.role for value in ends] != [last]:
        yield f"the last task, and no other, must write {last}"

    done: set[Value] = set()
    for task in routine.tasks:
        faults = [*_read_faults(task, done, writers, routine is schedule.routines[0]), *_size_faults(task, schedule)]
        faults += entry_faults(task, routine, schedule)
        if isinstance(task, Projection):
            faults += _tile_faults(task)
        faults += (f"{value.name} is written twice" for value in task.values if value in done)
        yield from (f"{task.name}: {fault}" for fault in faults)
        done.update(task.values)

    yield from _routing_faults(routine, schedule)

    def extent(value: Value) -> Extent:
        floats = grid.rows * ceil(ceil(value.width / TILE_ROWS) / grid.blocks) * TILE_ROWS
        return value.kept or 0, floats, value.name

    # Each region's result replaces the carry in place, after the last read of it.
    carry = schedule.routines[0].tasks[-1].values[0]
    kept = [carry, *(value for value in writers if value.role == "local" and value.kept is not None)]
    yield from _overlaps("owner's copies", map(extent, kept), schedule.shared.kept_floats)
    if routine in schedule.routines[1:-1]:
        yield from pacing_faults(routine, grid.blocks)


def _routing_faults(routine: Routine, schedule: Schedule) -> Faults:
    routes = [task for task in routine.tasks if isinstance(task, Route)]
    routed = [task for task in routine.tasks if isinstance(task, Projection) and task.route]
    if len(routes) > 1:
        yield "a second route overwrites the first while it may be read"
    for task in (task for task in routine.tasks if isinstance(task, Projection)):
        if (task.weights.first.experts if task.weights else 0) != (task.route.experts if task.route else 0):
            yield f"{task.name}: its route does not choose among the experts that its stream holds"
        if task.route and (task.route not in routine.tasks[: routine.tasks.index(task)] or task.held_stages):
            yield f"{task.name}: its weights wait for a route that comes later: a cycle of waits"
        if task.encoding and task.encoding not in schedule.grid.encodings:
            yield f"{task.name}: its narrow stages overlap the next place of the ring"
    if routes and not any(task.mixes and task.tiles >= schedule.grid.blocks for task in routed):
        yield "a block with no expert's tile can overwrite a route while its feeders read it"


def _reads(formulas: Iterable[Formula], *kinds: str) -> list[Value]:
    return [value for formula in formulas for kind in kinds for value in formula.attributes(kind)]


def _read_faults(task: Task, done: set[Value], writers: dict[Value, Task], first_routine: bool) -> Faults:
    for value in awaited(task) + _reads(task.formulas, "kept"):
        if value in writers and value not in done:
            yield f"it waits for {value.name}, which is written only after it: a cycle of waits"
        elif value not in done and (value.role != "carry_in" or first_routine):
            yield f"it reads {value.name}, which nothing writes"
    for value in awaited(task):
        if value.exchange is None:
            yield f"it waits for {value.name}, which is never published"

    # Without a wait, a thread can only read an element that its own block made.
    outputs = task.outputs if isinstance(task, Projection) else ()
    for value in _reads(task.formulas[: len(task.formulas) - len(outputs)], "kept"):
        yield f"it reads all of {value.name} without waiting for the other blocks"
    for output in outputs:
        for value in output.formula.attributes("kept"):
            writer = writers.get(value)
            same_split = len(outputs) == 1 and value.width == output.value.width
            if value.kept is None or not same_split or (writer and len(writer.values) > 1):
                yield f"it reads {value.name} without waiting for the block that owns it"

    if isinstance(task, Projection):
        reduced: set[object] = set()
        for formula, makes in zip(
            task.formulas, [*(s.reductions for s in task.sweeps), *[()] * len(outputs)], strict=True
        ):
            yield from (
                f"it reads {r.name} before its sweep" for r in formula.attributes("reduction") if r not in reduced
            )
            reduced.update(makes)


def _tile_faults(task: Projection) -> Faults:
    sizes = [ceil(output.value.width / TILE_ROWS) for output in task.outputs]
    if [output.first_tile for output in task.outputs] != [
        sum(sizes[:n]) for n in range(len(sizes))
    ] or task.tiles != sum(sizes):
        yield "its outputs' tiles overlap or leave a gap, so not every element is written once"
    if task.weights:
        wanted = [[(output.value.width, task.sweeps[-1].width)] * task.matrices for output in task.outputs]
        kinds = {(w.encoding, w.experts) for parts in task.weights.copies for part in parts for w in part}
        if len(kinds) > 1 or any(
            [[(w.rows, w.columns) for w in part] for part in parts] != wanted for parts in task.weights.copies
        ):
            yield "its weight stream does not hold the tiles that it waits for"


def _size_faults(task: Task, schedule: Schedule) -> Faults:
    grid, shared = schedule.grid, schedule.shared
    for value in task.values:
        if value.exchange and value.exchange.words < grid.rows * (value.slots or 1) * ceil(value.width / QUAD) * QUAD:
            yield f"{value.name} overlaps the next slot of its exchange"
        writers = min(grid.blocks, task.tiles) if isinstance(task, Projection) and len(task.values) == 1 else 0
        if value.exchange and value.exchange.arrivals > writers:
            yield f"readers of {value.name} wait for {value.exchange.arrivals} arrivals, but there are {writers}"
    if isinstance(task, Route | LatentAttention | Select):
        return
    if isinstance(task, Attention):
        words = grid.rows * task.units * task.splits * task.unit_heads * task.head_dim * QUAD
        if task.splits > 1 and (task.partials is None or task.partials.words < words):
            yield "its partial results have too little room"
        if task.splits > 1 and task.units_per_l2 * task.splits > grid.blocks // schedule.placement.l2s:
            yield "a block would merge a part that it has yet to make: a cycle of waits"
        if task.units_per_l2 * schedule.placement.l2s < task.units or schedule.placement.l2s > grid.blocks:
            yield "some heads have no block, so they are never written"
        if task.slices > 1 and (task.window or task.slices > task.splits or task.head_dim % (task.slices * TILE_ROWS)):
            yield "its slices would read keys that they never wrote, or leave dimensions unwritten"
        if task.slices > 1 and grid.rows > 1:
            yield "its slices would each write a key that may be rolled back, and an old one could land last"
        if not 1 <= task.run_tokens <= TILE_ROWS // task.unit_heads:
            yield "a run has more query heads than a matrix instruction has rows, so some are never written"
        if task.page_bytes < 2 * grid.lanes * ceil(task.head_dim / grid.lanes) * grid.lanes * ELEMENT_BYTES:
            yield "a page of its cache overlaps the next"
        return
    grouped = any(sweep.groups > 1 for sweep in task.sweeps)
    if grouped and (task.tiles % task.sweeps[-1].groups or (task.sweeps[-1].chunks > 1 and task.group_tiles > 1)):
        yield "some tiles would meet the operand of another group, or stages in another order than the stream's"
    fewest = 1 if grouped else min(task.group_tiles, max(1, task.tiles // grid.blocks))
    places = task.matrices and ceil(task.sweeps[-1].chunk_stages / packing(task.encoding))
    if task.held_stages > fewest * task.matrices * places:
        yield "a block would hold stages that are not its first group's, or wait for ones that never come"
    if task.encoding and task.held_stages % places:
        yield "it holds part of a narrow tile, which would then be read from the next"
    if task.group_tiles * TILE_ROWS * grid.rows > grid.consumers:
        yield "a group has more elements than the block has threads, so some are never written"
    if task.group_tiles * task.matrices > shared.dot_tiles or any(
        len(s.reductions) > shared.reductions for s in task.sweeps
    ):
        yield "its partial sums overlap the next buffer"
    for sweep in task.sweeps:
        if not 1 <= sweep.poll_rows <= grid.rows:
            yield "it polls rows that nothing writes, or none"
        if (
            sweep.operand
            and grid.rows * sweep.together * sweep.chunk_stages * grid.stage_columns * ELEMENT_BYTES
            > shared.workspace_bytes
        ):
            yield "its operand overlaps the next buffer"
