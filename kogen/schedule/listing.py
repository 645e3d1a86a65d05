"""The schedule as text: one fact a line, so that a small change makes a small diff."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from kogen.ir.clock import message_ns
from kogen.ir.geometry import EXCHANGE_BUFFERS, ceil_div
from kogen.ir.schedule import Routine, Schedule
from kogen.ir.task import Task, all_states, awaited
from kogen.ir.terms import AllReduced
from kogen.ir.values import Value
from kogen.schedule.overlap import exposed_ns
from kogen.schedule.settings import layers_of

FORMAT = 1


def in_current_words(text: str) -> str:
    """A stored schedule with today's names. Earlier versions of this format spell the residual and the batch otherwise.

    The residual's exchange or buffer is always listed, so a schedule that lacks it under today's name is an older one.
    """
    if re.search(r"(?m)^(exchange|buffer) residual ", text):
        return text
    return re.sub(r"(?<![\w.])(draft_)?carry(?![\w.])", r"\1residual", text).replace("\nbatch seats=", "\nbatch size=")


def listing(schedule: Schedule) -> str:
    grid, stream, shared, target = schedule.grid, schedule.stream, schedule.shared, schedule.target
    lines = [
        f"schedule format {FORMAT}",
        f"target {target.name} {target.architecture}",
        f"grid blocks={grid.blocks}/{target.compute.sms} warps={grid.warps}+{grid.producer_warps} lanes={grid.lanes} "
        f"rows={grid.rows} registers<={grid.registers}{' register_use=least' if grid.saves_registers else ''}",
        *_batch(schedule),
        *_ranks(schedule),
        *_placement(schedule),
        *_stream(schedule),
        f"poll delay_cycles={stream.poll_delay_cycles}",
        f"shared bytes={shared.total_bytes}/{target.compute.shared_bytes_per_block} "
        f"workspace_bytes={shared.workspace_bytes} dot_tiles={shared.dot_tiles} kept_floats={shared.kept_floats}",
        f"weights {schedule.weight_type} bytes={schedule.weight_bytes}",
        "",
        *(
            f"exchange {e.name} scope=device payload={e.payload} words={e.words} slots={EXCHANGE_BUFFERS} "
            f"copies={e.copies}" + (f" counted_arrivals={e.arrivals}" if e.arrivals else "")
            for e in schedule.exchanges
        ),
        *(f"link {x.name} scope=system payload={x.payload} words={x.words} slots={x.buffers}" for x in schedule.links),
    ]
    for model in schedule.models:
        exposed = exposed_ns(model) if model.links else {}
        for routine in model.routines:
            lines += ["", _title(routine, model)]
            lines += (f"  {line}" for task in routine.tasks for line in _task(task, routine, model, exposed))
        votes = "vote" + (",rank_vote" if schedule.links else "") + (",shortlist" if model is schedule else "")
        lines.append(f"  task sample template=sampling blocks=all await={votes} publish={votes}")
    return "\n".join(lines) + "\n"


def _batch(schedule: Schedule) -> Iterator[str]:
    if batch := schedule.batch:
        yield f"batch size={batch.slots} drafter={batch.drafter or '-'} drafts<={batch.drafts}"
    if (draft := schedule.draft) and (block := draft.block):
        context = ",".join(task.name for task in draft.routines[0].tasks[: draft.routines[0].context_tasks])
        first = "yes" if block.first_drafts else "no"
        yield f"block rows<={block.size} mask_token={block.mask_token} first_drafts={first} context_tasks={context}"


def _ranks(schedule: Schedule) -> Iterator[str]:
    if (ranks := schedule.ranks).count > 1:
        yield (
            f"ranks count={ranks.count} gpus={ranks.gpus} per_gpu={ranks.hosted} over={schedule.link_kind} "
            f"latency_ns={ranks.link_ns:.0f} inbox_bytes={schedule.inbox_bytes}"
        )


def _placement(schedule: Schedule) -> Iterator[str]:
    placement = schedule.placement
    if placement.xcds > 1:
        per_xcd = ceil_div(schedule.ranks.hosted * schedule.grid.blocks, placement.xcds)
        yield f"roles xcds={placement.xcds} blocks_per_xcd={per_xcd} l2s={placement.l2s} claim=ticket"
    if placement.copies > 1:
        yield (
            f"copies iods={placement.copies} piece_bytes={placement.piece_bytes} bytes={schedule.copied_bytes} "
            f"page_bytes={placement.page_bytes} flips={','.join(map(hex, placement.flips))} choose=timing"
        )


def _stream(schedule: Schedule) -> Iterator[str]:
    stream, l2 = schedule.stream, schedule.target.l2
    yield (
        f"ring strategy={stream.strategy} stages={stream.ring_stages} stage_bytes={schedule.grid.stage_bytes} "
        f"copies_in_flight={stream.copies_in_flight} taken_together={stream.taken_together}"
    ) + (f" feeders={stream.copies_in_flight}" if stream.in_turns else "")
    if stream.most_copies:
        yield f"pace most_copies={stream.most_copies} cycles_per_4kib={stream.pace_cycles} from=route"
    if stream.extra_copy_from:
        yield f"pace most_copies={stream.copies_in_flight + 1} from=stage_{stream.extra_copy_from}_of_task"
    if stream.early_stages:
        copies = stream.early_copies or stream.copies_in_flight
        yield f"early into=registers stages={stream.early_stages} of=next_layer copies_in_flight={copies}"
    if stream.strategy == "bulk":
        ahead = f"into=l2 stages={stream.prefetch_stages} gap_cycles={stream.prefetch_gap_cycles}"
    else:
        ahead = (
            f"into=registers stages={stream.copies_in_flight} warps_per_stage={stream.stage_warps} "
            f"loads_per_lane={stream.stage_loads}"
        )
    yield f"prefetch {ahead} (l2_bytes={l2.bytes} partitions={l2.partitions})"


def _title(routine: Routine, schedule: Schedule) -> str:
    if routine is schedule.routines[0]:
        return routine.name
    if routine is schedule.routines[-1]:
        return f"{routine.name} when=logits_needed"
    return f"loop {routine.name} layers={layers_of(routine)}"


def _task(task: Task, routine: Routine, schedule: Schedule, exposed: dict[tuple[str, str], float]) -> Iterator[str]:
    grid = schedule.grid
    polled = ",".join(value.exchange.name for value in awaited(task) if value.exchange) or "-"
    published = ",".join(value.exchange.name for value in task.values if value.exchange) or "-"
    waits = f"await={polled} publish={published}" + "".join(f" send={v.link.name}" for v in task.values if v.link)
    template, facts, details = task.describe(replace(schedule, grid=task.own_grid(grid)))
    if blocks := task.own_blocks:
        facts += f" on_blocks={blocks[0]}-{blocks[-1]}"
    if task.copies_in_flight:
        facts += f" copies_in_flight={task.copies_in_flight}"
    if task.knobs.get("poll_delay_cycles") == 0:
        facts += " first_poll=at_once"
    yield f"task {task.name} template={template} {facts} {waits}"
    yield from (f"  {line}" for line in details)
    for state in all_states(task):
        owner = state.owner_in(schedule.shares_pages)
        yield f"  state {state.layout} owner={owner} rollback={state.rollback} {state.size}"
    for one in (one for formula in task.formulas for one in formula.find(AllReduced)):
        link_ns = message_ns(grid.rows * one.width, schedule)
        late = link_ns if routine is schedule.routines[-1] else min(link_ns, exposed[routine.name, task.name])
        yield (
            f"  reduce {one.link.name} delay={one.delay} own={'yes' if one.own else 'no'} link_ns={link_ns:.0f} "
            f"hidden_by_stream_ns={link_ns - late:.0f} exposed_ns={late:.0f}"
            + ("" if one.readers == "owner" else " polled_by=readers")
        )
    yield from (f"  {line}" for line in (*task.equations(), *routine.settings_of(task)))
    yield from (f"  {_value(value, grid.rows)}" for value in task.values if not task.router)


def _value(value: Value, rows: int) -> str:
    places = {
        "sharded(blocks)": value.in_blocks is None,
        "made_by_every_block": value.in_blocks is not None,
        "owner_copy": value.kept is not None,
        "replicated(blocks)": value.exchange is not None,
        "partial(ranks)": value.link is not None,
    }
    shape = ",".join(str(size) for size in (rows, value.choices, value.width) if size)
    return f"value {value.name} [{shape}] f32 {' '.join(place for place, there in places.items() if there)}"
