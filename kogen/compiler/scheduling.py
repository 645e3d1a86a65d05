"""Schedules a model as a spec asks, with its tuned knobs, and with what to fall back to if they fail."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

from kogen.compiler.batching import Batching
from kogen.compiler.spec import BuildSpec
from kogen.compiler.split_matrices import spare_split_matrices
from kogen.compiler.tuned_lookup import Kernel, Tuning, find_tuning
from kogen.compiler.yaml_knobs import spell_settings
from kogen.errors import KogenError, ScheduleError, SpillError
from kogen.ir.graph import Graph
from kogen.ir.knobs import KnobSettings, knob_of, read_knobs
from kogen.ir.schedule import Schedule
from kogen.models.compressing import where_it_pays
from kogen.models.quantising import in_16_bits, note_16_bit
from kogen.models.source import Model
from kogen.schedule.passes.sharding import shard
from kogen.schedule.planner import plan

# The first six decide the order of sums, and the last where the weights lie.
SHARED_KNOBS = ("warps", "blocks", "attention_splits", "split_k", "all_reduce", "mixture", "stream", "projections")
TUNED_COMMENT = "  # tuned: "  # In a banner, between the command and the tuned knobs.
_Result = TypeVar("_Result")
_log = logging.getLogger("kogen")


@dataclass(frozen=True)
class Planned:
    """A schedule, the command for its banner, and the knobs and the graph that made it.

    If `tuning` shaped it, `untuned` plans the model without. `lighter` plans it with ever less in registers.
    """

    spec: BuildSpec
    model: str
    schedule: Schedule
    command: str
    knobs: KnobSettings
    graph: Graph
    tuning: Tuning | None = None
    untuned: Callable[[], Planned] | None = None
    lighter: Callable[[], Iterable[Planned]] = tuple

    def fallbacks(self) -> Iterator[Planned]:
        """All that `attempt` may try after this."""
        plain = self
        if self.untuned:
            yield (plain := self.untuned())
        yield from plain.lighter()

    def attempt(self, work: Callable[[Planned], _Result]) -> _Result:
        """Neither tuned knobs nor the scheduler's guess at registers fail a command that works without them."""
        try:
            return work(self)
        except KogenError as error:
            failure = error
        plain = self
        if self.tuning and self.untuned:
            plain = self.untuned()
            try:
                result = work(plain)
            except SpillError as error:
                failure = error
            else:
                _note_misfit(self.tuning, failure)
                return result
        for planned in plain.lighter() if isinstance(failure, SpillError) else ():
            try:
                result = work(planned)
            except SpillError as error:
                failure = error
            else:
                _log.warning("the default knobs spill with this compiler, so this is `%s`", planned.command)
                return result
        raise failure


def plan_single(spec: BuildSpec, model: Model) -> Planned:
    """The kernel for one request. `model` is what the spec's name opened."""
    spec = replace(spec.with_target(), batching=Batching())
    return _plan(spec, model, None, _tuning(spec, model))


def plan_batch(spec: BuildSpec, model: Model, draft: Model | None, single: Planned) -> Planned:
    """The kernel for several tokens a step, which gives the same bits as `single`.

    It takes the spec's knobs. Of those that were tuned for one token a step, it takes only what it must. It may
    have tuned knobs of its own, unless it holds a draft model.
    """
    knobs = {name: value for name, value in spec.knobs.items() if name != "rows"}
    knobs |= {name: value for name, value in single.knobs.items() if knob_of(name) in SHARED_KNOBS}
    spec = replace(spec, target=single.schedule.target, knobs=knobs, batching=replace(spec.batching, prefill=None))
    tuning = None if draft else _tuning(spec, model)
    if tuning and (shared := [name for name in tuning.knobs if knob_of(name) in SHARED_KNOBS]):
        _log.warning("not using %s: %s must be as in the kernel for one request", tuning.origin, ", ".join(shared))
        tuning = None
    return _plan(replace(spec, tuned=bool(tuning and tuning.knobs)), model, draft, tuning)


def plan_both(spec: BuildSpec, model: Model, draft: Model | None, single: Planned) -> tuple[Planned, Planned]:
    """The kernels between which a request may change, for one token a step and for several.

    A narrow drafter may leave the second fewer blocks. The first must follow, since blocks decide attention's splits.
    """
    batch = plan_batch(spec, model, draft, single)
    if (blocks := batch.schedule.grid.blocks) == single.schedule.grid.blocks:
        return single, batch
    message = "the drafter has work for only %d blocks, so replies are those of the model with `--set blocks=%d`"
    _log.warning(message, blocks, blocks)
    return plan_single(replace(single.spec, knobs={**single.knobs, "blocks": blocks}, tuned=False), model), batch


def kernel_of(spec: BuildSpec) -> Kernel:
    return Kernel(int(spec.parallel.tp), spec.batching.plan.rows if spec.batching.plan else 1)


def _tuning(spec: BuildSpec, model: Model) -> Tuning | None:
    if not spec.tuned or spec.parallel.shared_gpu:
        return None
    return find_tuning(model, spec.chosen_target, spec.name, spec.knobs, kernel_of(spec))


def _plan(spec: BuildSpec, model: Model, draft: Model | None, tuning: Tuning | None) -> Planned:
    """Knobs that a sweep found for the model go under the spec's own."""
    target, explicit, batch = spec.chosen_target, spec.knobs, spec.batching.plan_with(draft, model)
    ranks = spec.parallel.ranks(model.graph.model_lanes, target)
    graph = where_it_pays(model.graph, ranks.gpus, note=not batch)
    drafter = where_it_pays(draft.graph, ranks.gpus, note=False) if draft else None
    if drafter and model.weight_type == "fp16":  # Quantised weights go with bf16 alone.
        drafter = in_16_bits(drafter)
    if not batch:
        _note_cut_scales(graph, ranks.count)

    def planned(asked: BuildSpec, knobs: KnobSettings) -> Planned:
        settings = read_knobs(knobs)
        own = spare_split_matrices(graph, target, settings, ranks)
        schedule = plan(own, target, model.weight_type, settings, batch, drafter, ranks)
        command = asked.command(model.name, draft.name if draft else None)
        return Planned(asked, model.name, schedule, command, knobs, own)

    def untuned() -> Planned:
        plain = planned(spec, explicit)
        # An edited source fits one schedule only.
        return plain if spec.edit_of("batch" if batch else "single") else replace(plain, lighter=lighter)

    def lighter() -> Iterator[Planned]:
        default = planned(spec, explicit).schedule
        held = default.grid.held_fragments
        unfiltered: KnobSettings = {"head_filter": "none"} if default.models[-1].head_filter else {}
        not_early: KnobSettings = {"early_stages": 0} if default.stream.early_stages else {}
        light: KnobSettings = {"held_fragments": max(1, held * 3 // 4), **not_early}
        bare: KnobSettings = {"held_fragments": max(1, held // 2), "held_stages": 0, "attention_slices": 1}
        for less in (light, {**bare, **unfiltered}, {**bare, **unfiltered, "register_use": "least"}):
            if (knobs := {**less, **explicit}) != explicit:
                yield planned(replace(spec, knobs=knobs, tuned=spec.tuned and not tuning), knobs)

    if tuning is None or not tuning.knobs:
        return untuned()
    try:
        shaped = planned(spec, {**tuning.knobs, **explicit})
    except ScheduleError as error:
        plain = untuned()
        _note_misfit(tuning, error)
        return plain
    _log.warning("using %s: %s", tuning.origin, spell_settings(tuning.knobs))
    command = f"{shaped.command}{TUNED_COMMENT}{spell_settings(tuning.knobs)}"
    return replace(shaped, command=command, tuning=tuning, untuned=untuned)


def _note_cut_scales(graph: Graph, ranks: int) -> None:
    quantised = {weight.names for weight in graph.weights if weight.encoding}
    if quantised and ranks > 1:
        cut = (weight for weight in shard(graph, ranks).weights if weight.column_share and not weight.encoding)
        why = f"the shares of {ranks} ranks cut through a group of their columns"
        note_16_bit((weight for weight in cut if weight.names in quantised), why)


def _note_misfit(tuning: Tuning, error: KogenError) -> None:
    _log.warning("going on without %s, whose knobs do not fit: %s", tuning.origin, " ".join(str(error).split())[:400])
