"""Schedules a model as a command asks, with its tuned knobs, and with what to fall back to if they fail."""

from __future__ import annotations

import logging
import os
import shlex
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from kogen.checkpoint import hub
from kogen.compiler.batching import Batching
from kogen.compiler.parallelism import ONE_GPU, Parallelism
from kogen.compiler.tuned_lookup import Tuning, find_tuning
from kogen.compiler.yaml_knobs import spell_settings
from kogen.errors import KogenError, ScheduleError, SpillError
from kogen.ir.graph import Graph
from kogen.ir.knobs import Settings, read_knobs
from kogen.ir.schedule import Schedule
from kogen.models.quantising import in_16_bits, note_16_bit
from kogen.models.shapes import SHAPES
from kogen.models.source import Architecture, Model, ModelName
from kogen.schedule.passes.sharding import shard
from kogen.schedule.planner import plan
from kogen.target.loading import bundled_targets
from kogen.target.schema import Target

_SHARED_KNOBS = ("warps", "blocks", "attention_splits", "stream")  # The first three decide the order of sums.
_Result = TypeVar("_Result")
_log = logging.getLogger("kogen")


@dataclass(frozen=True)
class Planned:
    """A schedule, the command for its banner, and the knobs that made it.

    If `tuning` shaped it, `untuned` plans the model without. `lighter` plans it with ever less in registers.
    """

    model: str
    schedule: Schedule
    command: str
    knobs: Settings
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


def folder_name(
    model: str,
    target: Target,
    batching: Batching | None = None,
    parallel: Parallelism = ONE_GPU,
    weights: str | None = None,
) -> str:
    """MODEL-TARGET, then the labels. A `config.json` takes the name of its folder, if the path gives one."""
    path = Path(model.lower() if model.lower() in SHAPES else model)
    name = (path.parent if path.name == "config.json" else path).name.removesuffix(".json")
    if "@" in model and hub.is_id(model):  # A revision may have slashes.
        name = model.partition("/")[2].replace("/", "-")
    labels = [*filter(None, [weights]), *parallel.labels, *(batching.labels if batching else ())]
    return "-".join([name if name.strip(".") else "model", target.name, *labels])


def command_line(model: Model, target: Target, arch: Architecture | None, knobs: Settings | None) -> str:
    described = target.name if target in bundled_targets() else f"<the descriptor of {target.name}>"
    words = ["kogen", "build", model.name, "--target", described]
    words += ["--arch", Path(arch).name] if isinstance(arch, str | os.PathLike) else []
    words += ["--weights", model.quantised] if model.quantised else []
    words += (word for name, value in sorted((knobs or {}).items()) for word in ("--set", f"{name}={value}"))
    return shlex.join(words)


def plan_model(
    name: ModelName,
    model: Model,
    target: Target,
    arch: Architecture | None,
    knobs: Settings | None,
    tuned: bool,
    batching: Batching | None = None,
    draft: Model | None = None,
    parallel: Parallelism = ONE_GPU,
) -> Planned:
    """`model` is what `name` opened. With `tuned`, knobs that a sweep found for it go under the explicit ones."""
    explicit, batching = dict(knobs or {}), batching or Batching()
    ranks = parallel.ranks(model.graph.lanes, target)
    drafter = draft.graph if draft else None
    if drafter and model.weight_type == "fp16":  # Quantised weights go with bf16 alone.
        drafter = in_16_bits(drafter)
    if not batching.plan:
        _note_cut_scales(model.graph, ranks.count)

    def command(settings: Settings) -> str:
        flags = [*parallel.flags, *batching.flags(draft.name if draft else None), *["--no-tuned"] * (not tuned)]
        return f"{command_line(model, target, arch, settings)} {shlex.join(flags)}".rstrip()

    def schedule(settings: Settings) -> Schedule:
        return plan(model.graph, target, model.weight_type, read_knobs(settings), batching.plan, drafter, ranks)

    def untuned() -> Planned:
        return Planned(model.name, schedule(explicit), command(explicit), explicit, lighter=lighter)

    def lighter() -> Iterator[Planned]:
        held = schedule(explicit).grid.held_fragments
        for less in (
            {"held_fragments": max(1, held * 3 // 4)},
            {"held_fragments": max(1, held // 2), "held_stages": 0, "attention_slices": 1},
        ):
            if (settings := {**less, **explicit}) != explicit:
                banner = command(settings) + " --no-tuned" * bool(tuning)
                yield Planned(model.name, schedule(settings), banner, settings)

    file = folder_name(os.fspath(name), target, weights=model.quantised)
    tuning = find_tuning(model, target, file, explicit) if tuned and ranks.count == 1 else None
    if tuning is None or not tuning.knobs:
        return untuned()
    settings = {**tuning.knobs, **explicit}
    try:
        shaped = schedule(settings)
    except ScheduleError as error:
        planned = untuned()
        _note_misfit(tuning, error)
        return planned
    _log.warning("using %s: %s", tuning.origin, spell_settings(tuning.knobs))
    banner = f"{command(explicit)}  # tuned: {spell_settings(tuning.knobs)}"
    return Planned(model.name, shaped, banner, settings, tuning, untuned)


def plan_batch(
    single: Planned,
    model: Model,
    arch: Architecture | None,
    knobs: Settings | None,
    batching: Batching,
    draft: Model | None,
    parallel: Parallelism,
) -> Planned:
    """The kernel for several tokens a step, which gives the same bits as `single`.

    It takes the explicit `knobs`. Of those that were tuned for one token a step, it takes only what it must.
    """
    settings = {name: value for name, value in (knobs or {}).items() if name != "rows"}
    settings |= {name: single.knobs[name] for name in _SHARED_KNOBS if name in single.knobs}
    return plan_model(model.name, model, single.schedule.target, arch, settings, False, batching, draft, parallel)


def _note_cut_scales(graph: Graph, ranks: int) -> None:
    quantised = {weight.names for weight in graph.weights if weight.encoding}
    if quantised and ranks > 1:
        cut = (weight for weight in shard(graph, ranks).weights if weight.column_share and not weight.encoding)
        why = f"the shares of {ranks} ranks cut through a group of their columns"
        note_16_bit((weight for weight in cut if weight.names in quantised), why)


def _note_misfit(tuning: Tuning, error: KogenError) -> None:
    _log.warning("going on without %s, whose knobs do not fit: %s", tuning.origin, " ".join(str(error).split())[:400])
