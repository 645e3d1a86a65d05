"""The schedule as text: one fact a line, so that a small change makes a small diff."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby

from kogen.dsl.graph import Sinkhorn, Take
from kogen.schedule.cost import message_ns
from kogen.schedule.formula import Formula, Term
from kogen.schedule.geometry import LATENT_SPAN, SLOTS, ceil_div
from kogen.schedule.memory import expert_bytes
from kogen.schedule.overlap import exposed_ns
from kogen.schedule.program import Routine, Schedule
from kogen.schedule.settings import spans
from kogen.schedule.tasks import Attention, LatentAttention, Projection, Route, Select, Task, awaited, histories
from kogen.schedule.values import Gather, Value

FORMAT = 1


def listing(schedule: Schedule) -> str:
    grid, stream, shared, target = schedule.grid, schedule.stream, schedule.shared, schedule.target
    lines = [
        f"schedule format {FORMAT}",
        f"target {target.name} {target.architecture}",
        f"grid blocks={grid.blocks}/{target.compute.sms} warps={grid.warps}+{grid.feeder_warps} lanes={grid.lanes} "
        f"rows={grid.rows} registers<={grid.registers}",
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
            f"exchange {e.name} scope=device payload={e.payload} words={e.words} slots={SLOTS} copies={e.copies}"
            + f" counted_arrivals={e.arrivals}" * bool(e.arrivals)
            for e in schedule.exchanges
        ),
        *(f"link {x.name} scope=system payload={x.payload} words={x.words} slots={x.slots}" for x in schedule.links),
    ]
    for model in schedule.models:
        exposed = exposed_ns(model) if model.links else {}
        for routine in model.routines:
            lines += ["", _title(routine, model)]
            lines += (f"  {line}" for task in routine.tasks for line in _task(task, routine, model, exposed))
        votes = "vote" + ",rank_vote" * bool(schedule.links) + ",shortlist" * (model is schedule)
        lines.append(f"  task sample template=sampling blocks=all await={votes} publish={votes}")
    return "\n".join(lines) + "\n"


def _batch(schedule: Schedule) -> Iterator[str]:
    if batch := schedule.batch:
        yield f"batch seats={batch.seats} drafter={batch.drafter or '-'} drafts<={batch.drafts}"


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
    ) + f" feeders={stream.copies_in_flight}" * stream.in_turns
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
    return f"loop {routine.name} layers={spans([region - 1 for region in routine.regions])}"


def windows(task: Attention) -> str:
    """`2048*8,-*5` is eight layers with a window and five without."""
    runs = ((str(window or "-"), len(list(run))) for window, run in groupby(task.windows or [task.window]))
    return ",".join(window + f"*{count}" * (count > 1) for window, count in runs)


def _task(task: Task, routine: Routine, schedule: Schedule, exposed: dict[tuple[str, str], float]) -> Iterator[str]:
    grid = schedule.grid
    polled = ",".join(value.exchange.name for value in awaited(task) if value.exchange) or "-"
    published = ",".join(value.exchange.name for value in task.values if value.exchange) or "-"
    waits = f"await={polled} publish={published}" + "".join(f" send={v.link.name}" for v in task.values if v.link)
    if isinstance(task, Attention):
        span = grid.consumers
        yield (
            f"task {task.name} template=attention blocks={min(grid.blocks, task.units * task.splits)} "
            f"heads={task.heads}/{task.kv_heads}x{task.head_dim} window={windows(task)}"
            f"{' sinks=yes' * bool(task.sinks)} {waits}"
        )
        merge = f" merge={task.partials.name} when=positions_span_blocks" if task.partials else ""
        merge += f" run_tokens={task.run_tokens}" * (grid.rows > 1)
        yield (
            f"  split units={task.units} units_per_l2={task.units_per_l2} splits={task.splits} slices={task.slices} "
            f"held_fragments={grid.held_fragments} every={span}_positions{merge}"
        )
        yield (
            f"  state kv append bf16 owner={'unit' if schedule.shares_pages else 'block_of_span'} rollback=truncate "
            f"bytes_per_position={len(routine.regions) * task.units * task.page_bytes // grid.lanes}"
        )
    elif isinstance(task, LatentAttention):
        yield (
            f"task {task.name} template=latent blocks={min(grid.blocks, task.units * task.splits)} "
            f"heads={task.heads}/1x{'+'.join(map(str, task.widths))} window={task.window or '-'}"
            f"{' sinks=yes' * bool(task.sinks)}{' unturn=yes' * bool(task.unturn)} {waits}"
        )
        merge = f" merge={task.partials.name} when=entries_span_blocks" if task.partials else ""
        yield f"  split units={task.units} splits={task.splits} every={LATENT_SPAN}_entries{merge}"
    elif isinstance(task, Select):
        yield (
            f"task {task.name} template=select blocks={task.scorers} heads={task.heads}/1x{task.head_dim} "
            f"chosen={task.value.width} merge={task.tallies.name} {waits}"
        )
    elif isinstance(task, Route):
        early = " known=early" * task.early
        yield f"task {task.name} template=route blocks=all experts={task.chosen}/{task.experts}{early} {waits}"
    else:
        tiles, _ = task.streamed_tiles()
        yield (
            f"task {task.name} template={'mixture' if task.mixes else 'projection' if task.matrices else 'map'} "
            f"blocks={min(grid.blocks, tiles)} tiles={tiles} "
            f"tiles_per_block<={ceil_div(tiles, grid.blocks)} group={task.group_tiles} {waits}"
        )
        if task.weights:
            size = expert_bytes(task.weights.copies[0][0], grid.lanes)
            experts = f"+expert*{size} after={task.route.name}" if task.route else ""
            yield (
                f"  stream {task.weights.base}+index*{task.weights.stride}{experts} "
                f"{task.encoding or schedule.weight_type} "
                f"matrices={task.matrices} columns={task.sweeps[-1].width} chunks={task.sweeps[-1].chunks} "
                f"held_stages={task.held_stages}"
                + f" poll_rows={task.sweeps[-1].poll_rows}" * (grid.rows > 1)
                + f" input_groups={task.sweeps[-1].groups}" * (task.sweeps[-1].groups > 1)
            )
    for history in histories(task):
        owner = "block_of_column" if isinstance(task, Projection) else "readers"
        yield (
            f"  state rows append every={history.every} owner={owner} "
            f"rollback=truncate bytes_per_position={history.layers * history.page_bytes // grid.lanes}"
        )
    for one in (one for formula in task.formulas for one in formula.attributes("ranks")):
        link_ns = message_ns(grid.rows * one.width, schedule)
        late = link_ns if routine is schedule.routines[-1] else min(link_ns, exposed[routine.name, task.name])
        yield (
            f"  reduce {one.link.name} delay={one.delay} own={'yes' if one.own else 'no'} link_ns={link_ns:.0f} "
            f"hidden_by_stream_ns={link_ns - late:.0f} exposed_ns={late:.0f}"
        )
    yield from (f"  {line}" for line in (*equations(task), *routine.settings_of(task)))
    yield from (f"  {_value(value, grid.rows)}" for value in task.values if not isinstance(task, Route))


def equations(task: Task) -> list[str]:
    """What a task computes, a line for each formula."""
    if isinstance(task, Projection):
        lines = []
        for sweep in task.sweeps:
            forms = [f"{r.name} = {r.op}({{}})" for r in sweep.reductions] + ["operand = {}"] * sweep.operand
            lines.append(_equation(sweep.formula, forms))
        return lines + [_equation(output.formula, [f"{output.value.name} = {{}}"]) for output in task.outputs]
    if isinstance(task, Route):
        return [_equation(task.formula, ["chosen = {}", "weights = {}"])]
    if isinstance(task, LatentAttention):
        parts = ((f"{name}{n}", one) for name, formulas in task.parts.items() for n, one in enumerate(formulas))
        return [_equation(formula, [f"{name} = {{}}"]) for name, formula in parts]
    names = ("query", "weights", "key") if isinstance(task, Select) else ("query", "key", "value")
    return [_equation(formula, [f"{name} = {{}}"]) for name, formula in zip(names, task.formulas, strict=True)]


def _equation(formula: Formula, forms: list[str]) -> str:
    named, results = formula.spell(_term)
    return "; ".join([*(f"{name} = {text}" for name, text in named), *map(str.format, forms, results)])


def _gather(op: str, gather: Gather) -> str:
    settings, names = gather.settings, ", ".join(source.name for source in gather.sources)
    if isinstance(settings, Take):
        place = f"{settings.first}+" * bool(settings.first) + (f"(n-{settings.at})" if settings.at else "n")
        place += f"/{settings.repeat}" * (settings.repeat > 1)
        place += f"%{settings.span}" * (settings.repeat * settings.span < settings.count)
        return f"{names}[{place if settings.span > 1 else settings.first}]"
    if isinstance(settings, Sinkhorn):
        return f"sinkhorn({names}; {settings.iterations}, {settings.eps:.7g})"
    return f"{op}({names}, {settings.name}; every {settings.first.shape[0]})" if settings else op


def _term(term: Term, arguments: list[str]) -> str:
    if isinstance(term.attribute, Gather):
        return _gather(term.op, term.attribute)
    match term.op:
        case "constant":
            return f"{term.attribute:.7g}"
        case "dot":
            return f"dot{term.attribute}"
        case "received" | "kept" | "vector" | "scalar" | "reduction" | "ranks":
            return str(term.attribute.name)
        case "expert_vector":
            return f"{term.attribute.name}[expert]"
        case "mixed_vector":
            return f"mixed({term.attribute.vectors.name})"
        case "expert_weight":
            return "weights[expert]"
        case "top_k":
            return f"top_k({arguments[0]}, {term.attribute.count})"
        case "top_groups":
            return f"top_groups({arguments[0]}, {term.attribute.count}/{term.attribute.groups}, {term.attribute.best})"
        case "lookup" | "hashed":
            return f"{term.attribute.table.name}[{term.attribute.ids}]"
        case "rope":
            return f"rope({arguments[0]}; {term.attribute.rope})"
    return f"{term.op}({', '.join(arguments)})"


def _value(value: Value, rows: int) -> str:
    places = ["sharded(blocks)"] + ["owner_copy"] * (value.kept is not None)
    places += ["replicated(blocks)"] * (value.exchange is not None)
    places += ["partial(ranks)"] * (value.link is not None)
    return f"value {value.name} [{rows},{f'{value.slots},' * bool(value.slots)}{value.width}] f32 {' '.join(places)}"
