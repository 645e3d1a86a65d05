"""The whole pipeline up to the binary. It needs no GPU and no weights."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from pathlib import Path

from kogen.compiler.batching import Batching
from kogen.compiler.folder import Contents
from kogen.compiler.parallelism import ONE_GPU, Parallelism
from kogen.compiler.result import Build, Resources, report_head
from kogen.compiler.scheduling import Planned, command_line, plan_batch, plan_model
from kogen.compiler.yaml_knobs import spell_settings
from kogen.ir.knobs import Settings, read_knobs
from kogen.ir.prefill import Prefill
from kogen.ir.schedule import Schedule
from kogen.models.source import Architecture, Model, ModelName, open_model
from kogen.render.kernel import render_kernel
from kogen.render.prefill import render_prefill
from kogen.runtime.cards import find_card
from kogen.schedule.cost import TYPICAL_POSITION, predict
from kogen.schedule.prefill import plan_prefill
from kogen.target.card import bundled_target_for
from kogen.target.loading import DEFAULT_TARGET, TargetName, load_target
from kogen.target.schema import Target
from kogen.toolchain.kernels import compile_kernel, compile_prefill


@dataclass(frozen=True)
class Rendered:
    """A build before a compiler has seen it: the part that is the same on every machine."""

    planned: Planned
    source: str

    @classmethod
    def of(cls, planned: Planned) -> Rendered:
        return cls(planned, render_kernel(planned.schedule, planned.schedule.target.isa.language, planned.command))

    @property
    def schedule(self) -> Schedule:
        return self.planned.schedule

    @property
    def contents(self) -> Contents:
        model, schedule, tuning = self.planned.model, self.schedule, self.planned.tuning
        target = schedule.target
        resources = {
            **report_head(model, schedule, schedule.grid.blocks, schedule.grid.threads, schedule.shared.total_bytes),
            "bytes_per_token": schedule.bytes_per_token(0),
            "kv_bytes_per_position": schedule.cache_bytes_per_page // schedule.grid.lanes,
            "exchange_bytes": schedule.exchange_bytes + schedule.copied_bytes + schedule.inbox_bytes,
            **({"ranks": schedule.ranks.count, "gpus": schedule.ranks.gpus} if schedule.links else {}),
            # Rounded twice, because Python's versions differ in the last bits of a sum.
            "predicted_us_per_token": round(round(predict(schedule, TYPICAL_POSITION).us_per_token, 6), 1),
            **({"tuned": spell_settings(tuning.knobs)} if tuning else {}),
        }
        return Contents(f"{model} for {target.name}", self.source, str(schedule), resources, {})

    def compile(self) -> Build:
        return self.planned.attempt(lambda planned: (self if planned is self.planned else self.of(planned))._compile())

    def _compile(self) -> Build:
        schedule, grid = self.schedule, self.schedule.grid
        compiled = compile_kernel(self.source, schedule)
        usage = asdict(compiled.usage)
        sizes = (grid.blocks, grid.threads, schedule.shared.total_bytes, schedule.weight_bytes)
        resources = Resources(*sizes, **usage)
        contents = replace(self.contents, compiled=usage)
        return Build(self.planned.model, schedule, self.source, compiled.code, compiled.listing, resources, contents)


@dataclass(frozen=True)
class RenderedPrefill:
    model: str
    prefill: Prefill
    source: str

    @property
    def _blocks(self) -> int:
        return max(phase.split.blocks(self.prefill.chunk) for phase in self.prefill.phases)

    @property
    def contents(self) -> Contents:
        prefill, target = self.prefill, self.prefill.schedule.target
        resources = {
            **report_head(self.model, prefill.schedule, self._blocks, prefill.threads, prefill.shared_bytes),
            "chunk_tokens": prefill.chunk,
            "scratch_bytes": prefill.scratch_bytes,
        }
        return Contents(f"prefill of {self.model} for {target.name}", self.source, str(prefill), resources, {})

    def compile(self) -> Build:
        prefill, compiled = self.prefill, compile_prefill(self.source, self.prefill)
        usage = asdict(compiled.usage)
        sizes = (self._blocks, prefill.threads, prefill.shared_bytes, prefill.schedule.weight_bytes)
        contents = replace(self.contents, compiled=usage)
        resources = Resources(*sizes, **usage)
        return Build(self.model, prefill, self.source, compiled.code, compiled.listing, resources, contents)


def choose_target(target: TargetName | None) -> Target:
    """The named target, else that of the GPU present, else the default."""
    if target is not None:
        return load_target(target)
    card = find_card()
    return (card and bundled_target_for(card)) or load_target(DEFAULT_TARGET)


def _open_named(model: ModelName, arch: Architecture | None, weights: str | None, mtp: bool = False) -> Model:
    opened = open_model(model, arch, weights=False, quantised=weights, mtp=mtp)
    if opened.folder and Path(model).is_symlink():  # Where a link leads differs between machines.
        return replace(opened, name=Path(model).name)
    return opened


def render(
    model: ModelName,
    target: Target,
    arch: Architecture | None,
    knobs: Settings | None,
    tuned: bool = True,
    parallel: Parallelism = ONE_GPU,
    weights: str | None = None,
) -> Rendered:
    read_knobs(knobs)
    opened = _open_named(model, arch, weights)
    return Rendered.of(plan_model(model, opened, target, arch, knobs, tuned, parallel=parallel))


def render_build(
    model: ModelName,
    target: Target,
    arch: Architecture | None,
    knobs: Settings | None,
    tuned: bool,
    batching: Batching,
    parallel: Parallelism = ONE_GPU,
    weights: str | None = None,
) -> Rendered | RenderedPrefill:
    """The one kernel that `batching` names."""
    if not (batching.plan or batching.prefill):
        return render(model, target, arch, knobs, tuned, parallel, weights)
    batching.check_one_kernel()
    read_knobs(knobs)
    opened = _open_named(model, arch, weights, batching.mtp)
    single = plan_model(model, opened, target, arch, knobs, tuned and not batching.prefill, parallel=parallel)
    if batching.plan:
        draft = batching.describe_draft(opened, arch)
        return Rendered.of(plan_batch(single, opened, arch, knobs, batching, draft, parallel))
    prefill = plan_prefill(single.schedule)
    command = " ".join([command_line(opened, target, arch, knobs), *parallel.flags, "--prefill"])
    return RenderedPrefill(opened.name, prefill, render_prefill(prefill, target.isa.language, command))


def build(
    model: ModelName,
    target: TargetName | None = None,
    tp: int = 1,
    *,
    arch: Architecture | None = None,
    knobs: Settings | None = None,
    tuned: bool = True,
    batch: int = 1,
    speculate: str | None = None,
    draft: ModelName | None = None,
    draft_tokens: int | None = None,
    prefill: bool | None = None,
    shared_gpu: bool = False,
    weights: str | None = None,
) -> Build:
    """Compile `model`: a hub id, a checkpoint folder, a `config.json` or a bundled shape.

    `tuned=False` ignores the knobs that `kogen tune` found for it. With a batch or speculation, as in `kogen.load`,
    this is the kernel for several tokens a step. With `prefill`, it is the kernels that read prompts.
    `weights="fp8"` builds the kernel for weights that `kogen.load` quantises.
    """
    parallel = Parallelism(tp, shared_gpu)
    batching = Batching(batch, speculate, draft, draft_tokens, prefill)
    return render_build(model, choose_target(target), arch, knobs, tuned, batching, parallel, weights).compile()
