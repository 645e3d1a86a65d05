"""From a model's name to an engine: choose the device and target, compile, and put the weights in place."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import rich.console
import rich.progress
from pydantic import PositiveInt, TypeAdapter, ValidationError

from kogen.compiler.batching import Batching
from kogen.compiler.parallelism import Parallelism
from kogen.compiler.scheduling import Planned, plan_batch, plan_model
from kogen.engine import options, prefills
from kogen.engine.drafting import plan_drafting
from kogen.engine.engine import Engine
from kogen.engine.launches import SHORTEST_PREFILL, Kernels
from kogen.engine.prompts import Prompt
from kogen.engine.runner import Runner
from kogen.engine.tokenizer_loading import TokenizerLoading
from kogen.errors import RequestError
from kogen.ir.knobs import Knobs, read_knobs
from kogen.ir.schedule import Schedule
from kogen.models.source import Architecture, Model, ModelName, Source
from kogen.render.kernel import render_kernel
from kogen.runtime.batch import ResidentBatch
from kogen.runtime.cards import choose_card
from kogen.runtime.device import Device, Kernel
from kogen.runtime.footprint import footprint, require_room
from kogen.runtime.launcher import load_monokernel
from kogen.runtime.memory import ModelMemory
from kogen.runtime.packing import DeviceWeights, placements
from kogen.runtime.peers import choose_cards, close_devices, open_devices
from kogen.runtime.resident import Resident
from kogen.runtime.simulator import SCALED_DOWN_SMS, Simulation, simulate_gpus
from kogen.runtime.upload import upload_weights
from kogen.target.card import target_on
from kogen.target.loading import DEFAULT_TARGET, TargetName, load_target
from kogen.target.schema import Target
from kogen.text.files import TemplateName, read_chat_template
from kogen.text.tokenizer import Tokenizer
from kogen.toolchain.kernels import compile_kernel

DEFAULT_CONTEXT = 8192
MAX_CONTEXT = 1 << 24  # Angles are products with the position in fp32.
_log = logging.getLogger("kogen")


def load(
    model: ModelName,
    target: TargetName | None = None,
    device: str = "auto",
    tp: int = 1,
    context: int | None = None,
    *,
    arch: Architecture | None = None,
    knobs: Mapping[str, int | str] | None = None,
    simulation: Simulation | None = None,
    progress: bool = False,
    tuned: bool = True,
    batch: int = 1,
    speculate: str | None = None,
    draft: ModelName | None = None,
    draft_tokens: int | None = None,
    prefill: bool | None = None,
    shared_gpu: bool = False,
    weights: str | None = None,
    chat_template: TemplateName | None = None,
    first_prompt: Prompt | None = None,
    generation_config: bool = True,
) -> Engine:
    """Compile `model` and load it. Use the engine in a `with` block, or close it.

    `model` is a hub id, a checkpoint folder, a `config.json` or a bundled shape; the last two get random weights.
    A hub id may end in `@revision`. A LoRA adapter is merged into its base model.
    `device="auto"` takes the GPU if there is one, and otherwise the simulator. `tuned=False` ignores the knobs that
    `kogen tune` found for the model. `tp` deals it to that many GPUs; with `shared_gpu`, they are all played by one.
    `weights="fp8"` quantises the wide matrices of its layers as they are loaded.

    Up to `batch` requests share each pass over the weights. With `speculate` (lookup or mtp) or a `draft` model, a
    pass also checks up to `draft_tokens` guesses. Neither changes a reply. `prefill` reads prompts in wide chunks; by
    default a GPU does that if the model and its memory allow.

    `chat_template` is a Jinja file, or its source, to use in place of the checkpoint's. If `first_prompt` would be
    refused, that happens before the weights are loaded. `generation_config=False` ignores the checkpoint's sampling
    settings, but not its end tokens.
    """
    given = (model, target, device, tp, context, arch, knobs, simulation, progress, tuned)
    batching = Batching(batch, speculate, draft, draft_tokens, prefill)
    opened, runner, tokenizer = open_runner(
        *given,
        batching=batching,
        shared_gpu=shared_gpu,
        reads_prompts=True,
        weights=weights,
        chat_template=chat_template,
        first_prompt=first_prompt,
        generation_config=generation_config,
    )
    return Engine(opened, runner, tokenizer)


def open_runner(
    model: ModelName,
    target: TargetName | None = None,
    device: str = "auto",
    tp: int = 1,
    context: int | None = None,
    arch: Architecture | None = None,
    knobs: Mapping[str, int | str] | None = None,
    simulation: Simulation | None = None,
    progress: bool = False,
    tuned: bool = True,
    profile: bool = False,
    batching: Batching | None = None,
    shared_gpu: bool = False,
    emulated_link_us: float | None = None,
    reads_prompts: bool = False,
    weights: str | None = None,
    chat_template: TemplateName | None = None,
    first_prompt: Prompt | None = None,
    generation_config: bool = True,
) -> tuple[Model, Runner, Tokenizer | None]:
    """Everything that can be wrong with the input is found before any device memory is taken, and all that
    the settings decide before any weights are downloaded.

    Only a runner that `reads_prompts` gets a tokenizer, and prefill unasked.
    """
    parallel, batching = Parallelism(tp, shared_gpu, emulated_link_us), batching or Batching()
    if emulated_link_us is not None and batching.prefill:
        raise RequestError("prefill reads its peers' memory, which an emulated link lacks; leave out --prefill")
    settings, simulation = read_knobs(knobs), simulation or Simulation()
    if not isinstance(simulation, Simulation):
        raise RequestError(f"simulation must be a kogen.Simulation, not {simulation!r:.60}")
    template = None if chat_template is None else read_chat_template(chat_template)
    named = None if target is None else load_target(target)
    card = choose_card(device, named.vendor if named else None)
    cards, real = (choose_cards(card, parallel.gpus), target_on(card, named)) if card else ([], None)
    generation = reads_prompts and generation_config
    found = Source(model, arch, weights=True, quantised=weights, mtp=batching.mtp, generation=generation)

    def target_for(opened: Model) -> Target:
        return real or _simulated_target(named, settings, simulation, parallel.hosted(opened.graph.lanes))

    def open_machines(chosen: Target) -> Sequence[Device]:
        return open_devices(cards) if card else simulate_gpus(chosen, simulation, parallel.gpus)

    def check_before_download(opened: Model, draft: Model | None) -> None:
        length = choose_context(opened, context, draft)
        plans = [plan_model(model, opened, target_for(opened), arch, knobs, tuned, parallel=parallel)]
        if batching.plan:
            plans.append(plan_batch(plans[0], opened, arch, knobs, batching, draft, parallel))
        readers = prefills.plan_all(plans[-1].schedule, length, False) if batching.prefill else []
        need = footprint([planned.schedule for planned in plans], length, sum(one.scratch_bytes for one in readers))
        machines = open_machines(target_for(opened))
        try:
            for machine in machines:
                require_room(machine, need)
        finally:
            close_devices(machines)
        if reads_prompts and not opened.checkpoint.adapter:  # Only its tensors say whether it has added tokens.
            TokenizerLoading(opened, template).check(first_prompt, length, draft)

    opened, draft = _fetch_models(found, batching.find_draft(arch, weights=True), check_before_download, progress)
    chosen = target_for(opened)
    length = choose_context(opened, context, draft)
    text = TokenizerLoading(opened, template) if reads_prompts or draft else None
    if text and first_prompt is not None:
        text.check_early(first_prompt, length)

    def plan_wide(single: Planned) -> list[Planned]:
        return [plan_batch(single, opened, arch, knobs, batching, draft, parallel)] if batching.plan else []

    def load_kernel(planned: Planned) -> tuple[Planned, list[Kernel]]:
        schedule = planned.schedule
        source = render_kernel(schedule, machines[0].prelude, planned.command, profile)
        code = compile_kernel(source, schedule).code if card else machines[0].compile(source, chosen.architecture)
        return planned, [load_monokernel(machine, schedule, code) for machine in machines]

    first = plan_model(model, opened, chosen, arch, knobs, tuned, parallel=parallel)
    first_wide = plan_wide(first)
    schedules = [planned.schedule for planned in (first, *first_wide)]
    unasked = batching.prefill is None and reads_prompts and length > SHORTEST_PREFILL and prefills.pays_on(card)
    readers = prefills.plan_all(schedules[-1], length, unasked) if batching.prefill or unasked else []
    need = footprint(schedules, length, sum(prefill.scratch_bytes for prefill in readers))
    machines = open_machines(chosen)
    try:
        lacks_room = unasked and any(need.needed_bytes > machine.free_bytes() for machine in machines)
        for machine in machines:
            require_room(machine, footprint(schedules, length) if lacks_room else need)
        if lacks_room:
            readers = prefills.do_without("its buffers do not fit in memory")
        if text:
            text.start()
        with ThreadPoolExecutor(1) as beside:
            compiling = beside.submit(prefills.compile_all, machines[0], readers, unasked)
            single, kernel = first.attempt(load_kernel)
            plans = first_wide if single is first else plan_wide(single)
            wide = [planned.attempt(load_kernel) for planned in plans]
        tokenizer = text.check(first_prompt, length, draft) if text else None
        widest = wide[0][0].schedule if wide else single.schedule
        memory = ModelMemory(machines, widest, length)
        batch = ResidentBatch(memory, widest, wide[0][1]) if wide else None
        resident = Resident(memory, single.schedule, kernel)
        kernels = Kernels(resident, batch, prefills.load_all(memory, compiling.result(), unasked))
        _load_weights(memory, widest, [opened, draft] if draft else [opened], progress)
    except BaseException:
        close_devices(machines)
        raise
    return opened, Runner(kernels, plan_drafting(single.schedule, widest)), tokenizer


def _fetch_models(
    model: Source, draft: Source | None, check: Callable[[Model, Model | None], None], progress: bool
) -> tuple[Model, Model | None]:
    """The model and its drafter, with their weights. If any must be downloaded, `check` first gets both without."""
    sources = [model, draft] if draft else [model]
    loaded = {source: source.load() for source in sources if not source.checkpoint.needs_download}
    if len(loaded) < len(sources):
        with _notes_hidden():
            known = [loaded.get(source) or source.describe() for source in sources]
            check(known[0], known[1] if draft else known[0].mtp)
    opened = [loaded.get(source) or source.load(progress) for source in sources]
    return opened[0], opened[1] if draft else opened[0].mtp


@contextmanager
def _notes_hidden() -> Iterator[None]:
    """For work on this thread that is done again later, and would give each note twice."""
    thread = threading.get_ident()

    def from_another(record: logging.LogRecord) -> bool:
        return record.thread != thread

    _log.addFilter(from_another)
    try:
        yield
    finally:
        _log.removeFilter(from_another)


def _load_weights(memory: ModelMemory, widest: Schedule, models: Sequence[Model], progress: bool) -> None:
    size = len(memory.ranks) * sum(placed.size for schedule in widest.models for placed in placements(schedule))
    with _bar("Loading weights", size, progress) as advance:
        for model, schedule, made in zip(models, widest.models, ("replies", "drafts"), strict=False):
            ranks = [DeviceWeights(rank.device, schedule, rank.weights.address, rank.number) for rank in memory.ranks]
            if model.files:
                upload_weights(model.files, ranks, advance)
                continue
            _log.warning("%s has no checkpoint, so its weights are random and its %s mean nothing", model.name, made)
            for rank in ranks:
                rank.randomise(advance)
        memory.stop()


def _simulated_target(named: Target | None, knobs: Knobs, simulation: Simulation, hosted: int) -> Target:
    target = named or load_target(DEFAULT_TARGET)
    sms = hosted * (knobs.blocks or max(2, SCALED_DOWN_SMS // hosted))
    return target if simulation.full_grid else target.with_sms(min(target.compute.sms, sms))


def choose_context(model: Model, context: int | None, draft: Model | None = None) -> int:
    owners = (("model", model), ("draft model", draft))
    tables = {name: rows for name, owner in owners if owner and (rows := owner.graph.table_rows("positions"))}
    if context is None:
        own = DEFAULT_CONTEXT
        with suppress(ValidationError):  # An architecture of the user's own may mean anything by this key.
            own = TypeAdapter(PositiveInt).validate_python(model.config.get("max_position_embeddings"))
        return min(DEFAULT_CONTEXT, *tables.values(), own)
    context = options.integer(context, "context", 1, MAX_CONTEXT)
    for name, rows in tables.items():
        if context > rows:
            raise RequestError(f"context is {context:,}, but the {name} has learned {rows:,} positions; lower it")
    return context


@contextmanager
def _bar(title: str, total: int, shown: bool) -> Iterator[Callable[[int], None]]:
    console = rich.console.Console(stderr=True)
    columns = ("{task.description}", rich.progress.BarColumn(), rich.progress.DownloadColumn())
    with rich.progress.Progress(
        *columns, console=console, transient=True, disable=not (shown and console.is_terminal)
    ) as bar:
        task = bar.add_task(title, total=total)
        yield lambda size: bar.advance(task, size)
