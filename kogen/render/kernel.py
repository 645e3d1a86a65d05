"""Renders a monokernel."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate

from kogen.render import abi
from kogen.render.entries import latent_view, select_view
from kogen.render.sources import Prelude, fill, in_comment, prelude_view
from kogen.render.spelling import FUNCTIONS, camel, exchange_constant, link_constant
from kogen.render.tasks import View, attention_view, projection_view, route_view
from kogen.schedule.geometry import LATENT_SPAN, TALLY_BINS, TALLY_ROUNDS, ceil_div, tile_bytes
from kogen.schedule.program import Routine, Schedule
from kogen.schedule.settings import spans
from kogen.schedule.tasks import Attention, LatentAttention, Projection, Route, Select, Task, gathers, histories

_COARSEST_TIMER_US = 2  # How long a profile waits for the timer to move.


def render_kernel(schedule: Schedule, prelude: Prelude, command: str, profile: bool = False) -> str:
    """`command` goes in the banner. With `profile`, the kernel records when each phase ends."""
    every = [(model, routine) for model in schedule.models for routine in model.routines]
    streamed = [
        [(routine, task) for task in routine.tasks if isinstance(task, Projection) and task.weights]
        for _, routine in every
    ]
    places = {
        (model is schedule.draft, region): (kind, member)
        for kind, (model, routine) in enumerate(every)
        for member, region in enumerate(routine.regions)
    }
    tasks = [task for _, routine in every for task in routine.tasks]
    used = {term.op for task in tasks for formula in task.formulas for term in formula.terms}
    sinks = any(isinstance(task, Attention | LatentAttention) and task.sinks for task in tasks)
    routines = [_routine_view(routine, kind, model, sinks) for kind, (model, routine) in enumerate(every)]
    own = len(schedule.routines)
    models = [{"prefix": "", "first_region": 0, "layers": "kLayers", "classes": routines[1 : own - 1]}]
    if schedule.draft:
        classes = routines[own + 1 : -1]
        models.append(
            {"prefix": "draft_", "first_region": "kDraftRegion", "layers": "kDraftLayers", "classes": classes}
        )
    request = abi.SEATED if schedule.batch else abi.REQUEST
    launch = abi.launch_struct(schedule.batch is not None, schedule.ranks.count)
    return fill(
        "kernel.j2",
        command=in_comment(command),
        **prelude_view(prelude, schedule.target, schedule.stream.strategy, schedule.ranks.count > 1),
        ranks=schedule.ranks,
        links=_link_views(schedule),
        grid=schedule.grid,
        placement=schedule.placement,
        constants=_constants(schedule),
        mode="batch" if schedule.batch else "single",
        batch=schedule.batch,
        draft=schedule.draft is not None,
        structs=(request, abi.FAULT, abi.MARK, abi.TOKEN_STATE, launch),
        phases=[phase.name.lower() for phase in abi.Phase],
        profiling=profile,
        mark_bit=hex(abi.PHASE_MARK),
        timer_bit=hex(abi.TIMER_MARK),
        timer_step_cycles=round(_COARSEST_TIMER_US * schedule.target.compute.clock_mhz),
        counters=any(exchange.arrivals for exchange in schedule.exchanges),
        functions=[function for name, function in FUNCTIONS.items() if name in used],
        exchanges=[{**vars(exchange), "constant": exchange_constant(exchange)} for exchange in schedule.exchanges],
        segments=[_segment_view(routine, task, schedule) for pairs in streamed for routine, task in pairs],
        first_segments=[0, *accumulate(map(len, streamed))],
        regions=[places[region] for region in sorted(places)],
        used=used,
        recall=any(value.recall for task in tasks for value in task.values),
        library=_library(schedule, tasks),
        latent_span=LATENT_SPAN,
        tally_rounds=TALLY_ROUNDS,
        tally_bins=TALLY_BINS,
        sinks=sinks,
        routed=bool(schedule.routes),
        in_turns=schedule.stream.in_turns,
        shares_pages=schedule.shares_pages,
        routines=routines,
        models=models,
    )


def _library(schedule: Schedule, tasks: list[Task]) -> list[str]:
    """The templates that only some kernels need, in order."""
    attention, latent, select, route = (
        any(isinstance(task, kind) for task in tasks) for kind in (Attention, LatentAttention, Select, Route)
    )
    needed = {
        "history": any(map(histories, tasks)),
        "gathers": any(map(gathers, tasks)),
        "pages": attention,
        "page_fences": schedule.shares_pages,
        "heads": attention or latent or route,
        "merging": attention or latent,
        "attention": attention,
        "entries": latent,
        "latent": latent,
        "scan": select,
        "select": select,
        "routing": route,
        "experts": route,
    }
    return [name for name, wanted in needed.items() if wanted]


def _constants(schedule: Schedule) -> list[str]:
    grid, stream, shared, placement = schedule.grid, schedule.stream, schedule.shared, schedule.placement
    ahead = ("prefetch_stages", "prefetch_gap_cycles") if stream.strategy == "bulk" else ("stage_warps", "stage_loads")
    pages = ceil_div(schedule.copied_bytes, placement.page_bytes)
    copies = {"piece_words": placement.piece_bytes // 4, "page_words": placement.page_bytes // 4, "copied_pages": pages}
    lines: list[dict[str, int]] = [
        {
            "layers": schedule.layers,
            "vocabulary": schedule.sampled_vocabulary,
            "own_logits": schedule.own_logits,
            "trace_floats": schedule.trace_floats,
        },
        {"sample_task": len(schedule.routines[-1].tasks), "seats": schedule.seats, "in_prompt": abi.IN_PROMPT},
        *_batch_constants(schedule),
        *_rank_constants(schedule),
        *([{"most_chosen": max(route.chosen for route in schedule.routes)}] if schedule.routes else []),
        {name: getattr(grid, name) for name in ("blocks", "warps", "consumers", "threads", "rows")},
        {"xcds": placement.xcds, "l2s": placement.l2s, "copies": placement.copies, **(copies if pages else {})},
        {name: getattr(grid, name) for name in ("launch_registers", "feeder_registers", "registers")},
        {name: getattr(grid, name) for name in ("stage_columns", "stage_bytes", "batch_loads", "held_fragments")},
        {
            name: getattr(stream, name)
            for name in ("ring_stages", "copies_in_flight", "taken_together", "poll_delay_cycles")
        },
        {name: getattr(stream, name) for name in ahead},
        {"shared_bytes": shared.total_bytes, "workspace_bytes": shared.workspace_bytes},
        {name: getattr(shared, name) for name in ("dot_tiles", "reductions", "kept_floats")},
        *({f"finish_{finish.name}": finish.value for finish in list(abi.Finish)[n : n + 4]} for n in (0, 4)),
    ]
    return [
        *(f"constexpr int {', '.join(f'k{camel(name)} = {value}' for name, value in line.items())};" for line in lines),
        f"constexpr Narrow kWeightType = Narrow::{schedule.weight_type};",
    ]


def _rank_constants(schedule: Schedule) -> Iterator[dict[str, int]]:
    if (ranks := schedule.ranks).count > 1:
        yield {"ranks": ranks.count, "hosted": ranks.hosted}
    if ranks.emulated:
        cycles = round(ranks.link_ns * schedule.target.compute.clock_mhz / 1e3)
        yield {"link_cycles": cycles, "link_slots": sum(link.slots for link in schedule.links)}


def _link_views(schedule: Schedule) -> list[View]:
    """Slots are also numbered through all links."""
    firsts = accumulate((link.slots for link in schedule.links), initial=0)
    return [
        {
            "constant": link_constant(link),
            "fields": (
                len(schedule.exchanges) + 1 + link.index,
                link.offset,
                link.words,
                link.slots,
                first,
                link.period,
                link.first_region,
            ),
        }
        for link, first in zip(schedule.links, firsts, strict=False)
    ]


def _batch_constants(schedule: Schedule) -> Iterator[dict[str, int]]:
    if batch := schedule.batch:
        yield {"drafts": batch.drafts, "most_end_tokens": abi.MAX_END_TOKENS, "guessed_bit": abi.GUESSED_BIT}
        last = schedule.models[-1]
        yield {
            "logit_pitch": schedule.logit_pitch,
            "draft_vocabulary": last.sampled_vocabulary,
            "draft_logits": last.own_logits,
        }
    if draft := schedule.draft:
        yield {"draft_layers": draft.layers, "draft_region": schedule.layers + 2}


def _segment_view(routine: Routine, task: Projection, schedule: Schedule) -> View:
    assert task.weights is not None
    grid = schedule.grid
    chunk_bytes = tile_bytes(task.sweeps[-1].chunk_stages * grid.stage_columns, grid.lanes, task.encoding)
    sizes: list[object] = [task.tiles, task.matrices, task.group_tiles, task.tile_bytes(grid.lanes), chunk_bytes]
    sizes += [grid.coded_stage_bytes(task.encoding)] * grid.narrow
    sizes += [f"Segment::k{'Mixture' if task.mixes else 'Experts'}"] * bool(task.route)
    return {"name": f"{routine.name}_{task.name}", "fields": (task.weights.base, task.weights.stride, *sizes)}


def _routine_view(routine: Routine, kind: int, model: Schedule, sinks: bool) -> View:
    views, early, calls = [], [], []
    for number, task in enumerate(routine.tasks):
        name = f"{routine.name}_{task.name}"
        if isinstance(task, Attention):
            views.append(attention_view(task, camel(name), sinks))
            early.append((number, f"prefetch_pages<{camel(name)}>(b)"))
            calls.append((number, f"attention<{camel(name)}>(b)"))
        elif isinstance(task, LatentAttention):
            views.append(latent_view(task, camel(name), sinks))
            early.append((number, f"prefetch_entries<{camel(name)}>(b)"))
            calls.append((number, f"latent_attention<{camel(name)}>(b)"))
        elif isinstance(task, Select):
            views.append(select_view(task, camel(name)))
            calls.append((number, f"select_groups<{camel(name)}>(b)"))
        elif isinstance(task, Route):
            views.append(route_view(task, name))
            early += [(number, f"{name}_early(b)")] * task.early
            calls.append((number, f"{name}(b)"))
        else:
            views.append(projection_view(task, name, model.grid.rows))
            calls.append((number, f"{name}(b)"))
    layers = f"layers {spans([region - 1 for region in routine.regions])}"
    owner = routine.name.partition("layer")[0].replace("_", " ")
    title = owner + layers if routine in model.routines[1:-1] else routine.name.replace("_", " ")
    return {
        "name": routine.name,
        "kind": kind,
        "title": title,
        "members": len(routine.regions),
        "tasks": views,
        "calls": early + calls,
    }
