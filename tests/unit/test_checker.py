"""The checker passes what the planner makes, and rejects schedules with one thing wrong."""

from __future__ import annotations

from dataclasses import replace

import pytest
from hypothesis import given, reject
from plans import machines, model_sizes
from schedules import changed, swapped

import kogen
from kogen.checkpoint.config import Config
from kogen.dsl.tracing import trace
from kogen.io.documents import Document
from kogen.ir.knobs import Knobs
from kogen.ir.schedule import Batch
from kogen.ir.terms import Kept, Received
from kogen.models.families import FAMILIES
from kogen.models.source import open_model
from kogen.schedule.check.kernel import check
from kogen.schedule.planner import plan
from kogen.target.loading import load_target
from kogen.target.schema import Target

QKV, ATTENTION, OUT, GATE_UP, DOWN = range(5)
SOUND = plan(open_model("qwen3-0.6b", None, weights=False).graph, load_target("h200"), "bf16", Knobs())
TASKS = SOUND.routines[1].tasks


def with_tasks(*tasks):
    return replace(SOUND, routines=(SOUND.routines[0], replace(SOUND.routines[1], tasks=tasks), SOUND.routines[2]))


def with_task(index, **changes):
    return with_tasks(*(replace(task, **changes) if n == index else task for n, task in enumerate(TASKS)))


def without_wait(index):
    sweep = TASKS[index].sweeps[0]
    (term,) = sweep.formula.find(Received)
    return changed(SOUND, sweep, formula=swapped(term, Kept(term.value), sweep.formula))


(RESIDUAL,), (HIDDEN,), (Q, K, _) = TASKS[OUT].values, TASKS[GATE_UP].values, TASKS[QKV].values
MUTANTS = {
    "a dropped wait": (lambda: without_wait(GATE_UP), "reads all of o_proj without waiting"),
    "a dropped publish": (lambda: changed(SOUND, HIDDEN, exchange=None), "gate_up, which is never published"),
    "a dropped owner's copy": (
        lambda: changed(SOUND, RESIDUAL, kept=None),
        "without waiting for the block that owns it",
    ),
    "a dropped task": (lambda: with_tasks(*TASKS[:OUT], *TASKS[OUT + 1 :]), "o_proj, which nothing writes"),
    "a repeated task": (lambda: with_tasks(TASKS[QKV], *TASKS), "q is written twice"),
    "tasks out of order": (lambda: with_tasks(TASKS[1], TASKS[0], *TASKS[2:]), "a cycle of waits"),
    "a result written early": (lambda: changed(SOUND, RESIDUAL, role="residual_out"), "the last task, and no other"),
    "an exchange reused": (lambda: changed(SOUND, K, exchange=Q.exchange), "exchange q is reused while it may be read"),
    "an owner's copy reused": (lambda: changed(SOUND, RESIDUAL, kept=0), "owner's copies: .* overlaps"),
    "a stage reused": (lambda: changed(SOUND, SOUND.stream, copies_in_flight=99), "reuse a stage"),
    "a task that runs ahead": (lambda: changed(SOUND, TASKS[GATE_UP].sweeps[0].formula, steps=()), "waits for nothing"),
    "exchanges overlap": (lambda: changed(SOUND, K.exchange, offset=K.exchange.offset - 1), "q overlaps k"),
    "an exchange too short": (lambda: changed(SOUND, Q.exchange, words=Q.width - 4), "q overlaps the next buffer"),
    "weights overlap": (
        lambda: changed(SOUND, TASKS[DOWN].weights, stride=512),
        r"down_proj\[0\] overlaps down_proj\[1\]",
    ),
    "the wrong weights": (lambda: with_task(DOWN, weights=TASKS[OUT].weights), "does not hold the tiles"),
    "tiles overlap": (lambda: changed(SOUND, TASKS[QKV].outputs[1], first_tile=1), "not every element is written once"),
    "a tile left out": (lambda: with_task(OUT, tiles=TASKS[OUT].tiles - 1), "not every element is written once"),
    "a group too large": (lambda: with_task(OUT, group_tiles=33), "never written"),
    "a short cache": (
        lambda: changed(SOUND, TASKS[ATTENTION].paging, offset=16),
        "KV cache: .* overlaps the end",
    ),
    "too many splits": (lambda: with_task(ATTENTION, splits=17), "a cycle of waits"),
    "a reduction left out": (lambda: changed(SOUND, TASKS[QKV].sweeps[0], reductions=()), "sum0 before its sweep"),
    "the workspace too small": (lambda: changed(SOUND, SOUND.shared, workspace_bytes=128), "operand overlaps"),
    "a ring too deep": (lambda: changed(SOUND, SOUND.stream, ring_stages=15), "the ring and the workspace overlap"),
    "a turn longer than the ring": (lambda: changed(SOUND, SOUND.stream, taken_together=15), "15 stages at once"),
    "too many blocks": (lambda: changed(SOUND, SOUND.grid, blocks=133), "only 132 can be resident"),
    "too many registers": (lambda: changed(SOUND, SOUND.grid, registers=232), "more registers"),
    "too many stages held": (lambda: with_task(OUT, held_stages=3), "wait for ones that never come"),
    "a cache's stage too large": (lambda: with_task(ATTENTION, stage_spans=2), "overlaps the next, or crosses"),
    "a cache's turn longer than the ring": (lambda: changed(SOUND, SOUND.stream, ring_stages=7), "a turn needs more"),
    "a shared cache in the ring": (lambda: with_task(ATTENTION, shares_kv=True), "before the newest keys are stored"),
    "more slices than blocks": (lambda: with_task(ATTENTION, slices=17), "leave dimensions unwritten"),
    "slices under a long window": (
        lambda: with_task(ATTENTION, window=226, short_window=True),
        "keys that they never wrote",
    ),
    "a count never reached": (
        lambda: changed(SOUND, HIDDEN.exchange, counter=0, arrivals=129),
        "wait for 129 arrivals",
    ),
    "a layer left out": (lambda: changed(SOUND, SOUND.routines[1], regions=(1, 2)), "each region once"),
}


AMD = plan(open_model("qwen3-0.6b", None, weights=False).graph, load_target("mi300x"), "bf16", Knobs())


AMD_ATTENTION = AMD.routines[1].tasks[ATTENTION]
MUTANTS |= {
    "a stage without a producer warp": (
        lambda: changed(AMD, AMD.stream, copies_in_flight=5),
        "none of the 4 producer warps loads",
    ),
    "half a stage loaded": (lambda: changed(AMD, AMD.stream, stage_loads=8), "each byte of a stage once"),
    "copies overlap": (lambda: changed(AMD, AMD.exchanges[1], offset=8), "residual overlaps q"),
    "too little room for copies": (lambda: replace(AMD, copied_bytes=AMD.copied_bytes - 4), "overlaps the end"),
    "a copy left unwritten": (lambda: changed(AMD, AMD.exchanges[1], copies=2), "a copy that nothing writes"),
    "a map that leaves the copies": (
        lambda: changed(AMD, AMD.placement, flips=(4096, 0)),
        "outside an exchange's copies",
    ),
    "splits beyond one L2": (lambda: changed(AMD, AMD_ATTENTION, splits=39), "a cycle of waits"),
    "heads without an L2": (lambda: changed(AMD, AMD.placement, l2s=4), "some heads have no block"),
    "a cache without producers": (lambda: changed(AMD, AMD_ATTENTION, stage_spans=1), "no producer warp brings"),
    "pages overlap": (lambda: changed(AMD, AMD_ATTENTION, span_bytes=16384), "a page of its cache overlaps"),
    "too many threads": (lambda: changed(AMD, AMD.grid, warps=16), "1280 threads exceed 1024"),
}

GRAPHS = [open_model(name, None, weights=False).graph for name in ("llama-3.2-1b", "qwen3-0.6b")]
BATCHED = plan(GRAPHS[0], load_target("h200"), "bf16", Knobs(operand="polled"), Batch(2, "model", 3), GRAPHS[1])
BATCHED_TASKS, DRAFT_TASKS = (model.routines[1].tasks for model in BATCHED.models)


MUTANTS |= {
    "more drafts than rows": (lambda: changed(BATCHED, BATCHED.batch, drafts=8), "need more than 8 rows"),
    "no draft model": (lambda: replace(BATCHED, draft=None), "waited for but absent"),
    "a draft with its own ring": (
        lambda: replace(BATCHED, draft=replace(BATCHED.draft, stream=replace(BATCHED.stream, copies_in_flight=1))),
        "another stream",
    ),
    "a draft over the model's cache": (
        lambda: changed(BATCHED, DRAFT_TASKS[ATTENTION].paging, offset=0),
        "KV cache: .* over",
    ),
    "a draft over the model's weights": (
        lambda: changed(BATCHED, DRAFT_TASKS[OUT].weights, base=0),
        "weights: .* overlaps",
    ),
    "a draft on the model's exchange": (
        lambda: changed(BATCHED, DRAFT_TASKS[QKV].values[0], exchange=BATCHED_TASKS[QKV].values[0].exchange),
        "exchange q is reused",
    ),
    "slices with roll-back": (lambda: changed(BATCHED, BATCHED_TASKS[ATTENTION], slices=2), "may be rolled back"),
    "a run too long": (lambda: changed(BATCHED, BATCHED_TASKS[ATTENTION], run_tokens=3), "more query heads than"),
    "a poll beyond the rows": (
        lambda: changed(BATCHED, BATCHED_TASKS[OUT].sweeps[0], poll_rows=9),
        "polls rows that nothing",
    ),
}

RELAYED = plan(GRAPHS[0], load_target("h200"), "bf16", Knobs(rows=16))
RELAYED_TASKS = RELAYED.routines[1].tasks
MUTANTS |= {
    "polls of too many rows": (lambda: changed(SOUND, SOUND.grid, rows=9), "products have too few rows"),
    "a relay too short": (lambda: changed(RELAYED, RELAYED_TASKS[DOWN].relay, words=64), "next buffer of its relay"),
    "a relay reused": (lambda: changed(RELAYED, RELAYED_TASKS[OUT], relay=RELAYED_TASKS[QKV].relay), "2 writers"),
    "a norm in pieces": (lambda: changed(RELAYED, RELAYED_TASKS[QKV], pieces=2), "reduction is split"),
    "a relay that holds": (lambda: changed(RELAYED, RELAYED_TASKS[OUT], held_stages=1), "holds no stages"),
    "a chunk beyond the ring": (lambda: changed(RELAYED, RELAYED_TASKS[DOWN], loaded_stages=20), "more places at once"),
    "sums beyond the workspace": (lambda: changed(RELAYED, RELAYED_TASKS[GATE_UP], group_tiles=9), "sums overlap"),
}


@pytest.mark.parametrize("name", MUTANTS)
def test_a_mutant_is_rejected(name):
    mutate, message = MUTANTS[name]
    check(changed(SOUND, SOUND.grid))
    with pytest.raises(kogen.ScheduleError, match=message):
        check(mutate())


def test_weights_beyond_the_cards_memory_are_refused():
    target = SOUND.target.model_copy(update={"memory": SOUND.target.memory.model_copy(update={"bytes": 10**9})})
    with pytest.raises(kogen.ScheduleError, match=r"take 1\.2 GB, but h200 has 1\.0 GB"):
        check(replace(SOUND, target=target))


@given(model_sizes(largest=9000), machines(most_blocks=304))
def test_random_plans_pass_and_stream_every_weight(sizes, machine):
    target, knobs = machine
    config = Config(Document("random", sizes, kogen.CheckpointError))
    graph = trace(FAMILIES[sizes["family"]], config)
    try:
        schedule = plan(graph, Target.model_validate(target), "bf16", Knobs(**knobs))
    except kogen.ScheduleError as error:
        # A few blocks cannot keep a wide residual for many rows. Hypothesis fails a test that rejects most cases.
        assert str(error).startswith("a block needs")
        reject()
    check(schedule)
    packed = {weight for item in schedule.packed for parts in item.copies for part in parts for weight in part}
    assert packed == set(graph.weights)
