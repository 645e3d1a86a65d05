"""From a model's name to an engine: the steps of a load, in the order that finds a fault soonest."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from kogen.compiler.pipeline import Rendered, RenderedPrefill, compile_for, find_model
from kogen.compiler.scheduling import Planned, plan_both, plan_single
from kogen.compiler.spec import BuildSpec
from kogen.engine import prefills
from kogen.engine.context import check_cache_tokens, choose_context
from kogen.engine.drafting import plan_drafting
from kogen.engine.engine import Engine
from kogen.engine.hardware import Hardware
from kogen.engine.launches import Kernels
from kogen.engine.load_options import LoadOptions
from kogen.engine.prompt_reading import SHORTEST_PREFILL
from kogen.engine.prompts import Prompt
from kogen.engine.runner import Runner
from kogen.engine.tokenizer_loading import TokenizerLoading
from kogen.engine.weight_loading import fetch_models, load_weights
from kogen.errors import RequestError
from kogen.models.source import Architecture, Model, ModelName
from kogen.runtime.batch import ResidentBatch
from kogen.runtime.cache_size import fit_cache
from kogen.runtime.device import Device, Kernel
from kogen.runtime.footprint import Footprint, require_room
from kogen.runtime.launcher import load_monokernel
from kogen.runtime.memory import ModelMemory
from kogen.runtime.peers import close_devices
from kogen.runtime.resident import Resident
from kogen.runtime.simulator import Simulation
from kogen.target.loading import TargetName
from kogen.text.files import TemplateName, read_chat_template
from kogen.text.tokenizer import Tokenizer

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
    cache_tokens: int | None = None,
    fixed_drafts: bool = False,
) -> Engine:
    """Compile `model` and load it. Use the engine in a `with` block, or close it.

    `model` is a hub id, a checkpoint folder, a `config.json` or a bundled shape; the last two get random weights.
    A hub id may end in `@revision`. A LoRA adapter is merged into its base model.
    `device="auto"` takes the GPU if there is one, and otherwise the simulator. `tuned=False` ignores the knobs that
    `kogen tune` found for the model. `tp` shards it over that many GPUs; with `shared_gpu`, they are all played by one.
    `weights="fp8"` or `"int4"` quantises the 16-bit matrices of its layers as they are loaded, and `"lossless"` holds
    them exactly in 12.25 bits.

    Up to `batch` requests share each pass over the weights. With `speculate` (lookup or mtp) or a `draft` model, a
    pass also checks up to `draft_tokens` guesses: as many as pay, or with `fixed_drafts` all of them. Neither changes a
    reply. `prefill` reads prompts in large chunks; by default a GPU does that if the model and its memory allow.

    `context` is by default the model's own, as far as memory allows. The KV cache, which all requests and the prefix
    cache share, grows on demand up to `cache_tokens`.

    `chat_template` is a Jinja file, or its source, to use in place of the checkpoint's. If `first_prompt` would be
    refused, that happens before the weights are loaded. `generation_config=False` ignores the checkpoint's sampling
    settings, but not its end tokens.
    """
    spec = BuildSpec.of(
        model,
        target=target,
        arch=arch,
        weights=weights,
        knobs=knobs,
        tuned=tuned,
        tp=tp,
        shared_gpu=shared_gpu,
        batch=batch,
        speculate=speculate,
        draft=draft,
        draft_tokens=draft_tokens,
        prefill=prefill,
    )
    options = LoadOptions(
        device=device,
        context=context,
        simulation=simulation or Simulation(),
        progress=progress,
        chat_template=chat_template,
        first_prompt=first_prompt,
        generation_config=generation_config,
        cache_tokens=cache_tokens,
        fixed_drafts=fixed_drafts,
    )
    return open_engine(spec, options)


def open_engine(spec: BuildSpec, options: LoadOptions) -> Engine:
    return Engine(*open_runner(spec, replace(options, reads_prompts=True)))


def open_runner(spec: BuildSpec, options: LoadOptions) -> tuple[Model, Runner, Tokenizer | None]:
    """Everything that can be wrong with the input is found before any device memory is taken, and all that
    the settings decide before any weights are downloaded.
    """
    if options.fixed_drafts and not spec.batching.drafter:
        raise RequestError("fixed_drafts is given, but nothing makes drafts; add speculate or draft")
    template = None if options.chat_template is None else read_chat_template(options.chat_template)
    hardware = Hardware(spec, options)

    def check_before_download(model: Model, draft: Model | None) -> None:
        load = _Load(spec, options, hardware, model, draft)
        load.require_room()
        if options.reads_prompts and not model.checkpoint.adapter:  # Only its tensors say whether it has added tokens.
            TokenizerLoading(model, template).check(options.first_prompt, load.context, draft)

    found = find_model(spec, weights=True, generation=options.reads_prompts and options.generation_config)
    found_draft = spec.batching.find_draft(found, spec.arch, weights=True)
    model, draft = fetch_models(found, found_draft, check_before_download, options.progress, bool(spec.edited))
    text = TokenizerLoading(model, template) if options.reads_prompts or draft else None
    runner, tokenizer = _Load(spec, options, hardware, model, draft).open(text)
    return model, runner, tokenizer


class _Load:
    """A model, and its drafter if it has one, on their way to the devices."""

    def __init__(
        self, spec: BuildSpec, options: LoadOptions, hardware: Hardware, model: Model, draft: Model | None
    ) -> None:
        self._target = hardware.target_for(model)
        self._spec, self._options, self._hardware = replace(spec, target=self._target), options, hardware
        self._model, self._draft = model, draft
        self.context = choose_context(model, options.context, draft)
        self._cache_tokens = check_cache_tokens(options.cache_tokens, options.context and self.context)

    def require_room(self) -> None:
        """For the kernels that were asked for. It needs no weights."""
        plans = self._with_batch(plan_single(self._spec, self._model))
        readers = self._plan_prefill(plans, optional=False) if self._spec.batching.prefill else []
        devices = self._hardware.open(self._target)
        try:
            self._fit(devices, plans, readers, optional=False)
        finally:
            close_devices(devices)

    def open(self, text: TokenizerLoading | None) -> tuple[Runner, Tokenizer | None]:
        options, asked = self._options, self._spec.batching.prefill
        plans = self._with_batch(plan_single(self._spec, self._model))
        if text and options.first_prompt is not None:
            text.check_early(options.first_prompt, self.context)
        pays = options.reads_prompts and self.context > SHORTEST_PREFILL and prefills.pays_on(self._hardware.card)
        optional = asked is None and pays
        readers = self._plan_prefill(plans, optional) if asked or optional else []
        devices = self._hardware.open(self._target)
        try:
            own, (readers, need) = self.context, self._fit(devices, plans, readers, optional)
            self.context = need.context
            if need.context < own:
                why = "the KV cache was given no more" if self._cache_tokens else "memory allows no more"
                _log.warning("the context is %s tokens, not the model's %s: %s", f"{need.context:,}", f"{own:,}", why)
            if text:
                text.start()
            expected = plans[-1]
            with ThreadPoolExecutor(1) as beside:
                compiling = beside.submit(prefills.compile_all, devices[0], readers, optional)
                single, single_kernels = _load_kernel(devices, plans[0])
                if single is not plans[0]:  # It fell back to other knobs, and the batch kernel must follow.
                    plans = self._with_batch(single)
                batch, batch_kernels = _load_kernel(devices, plans[1]) if len(plans) > 1 else (None, [])
            tokenizer = text.check(options.first_prompt, self.context, self._draft) if text else None
            loaded, compiled = batch or single, compiling.result()
            if compiled and loaded is not expected:  # With other knobs, its weights may lie elsewhere.
                compiled = prefills.compile_all(devices[0], self._plan_prefill([loaded], optional), optional)
            largest = loaded.schedule
            memory = ModelMemory(devices, largest, self.context, need.pages)
            kernels = Kernels(
                batch=ResidentBatch(memory, largest, batch_kernels) if batch else None,
                single=Resident(memory, single.schedule, single_kernels),
                prefills=prefills.load_all(memory, compiled, optional),
                # `verify` and `bench` read no prompts, and need the kernel for one request to compare with.
                always_batch=options.reads_prompts and bool(self._spec.edit_of("batch")),
                always_prefill=bool(self._spec.edit_of("prefill")),
            )
            load_weights(memory, largest, [self._model, *filter(None, [self._draft])], options.progress)
            kernels.single.open_filter()
            if kernels.batch:
                kernels.batch.open_filter(kernels.single)
        except BaseException:
            close_devices(devices)
            raise
        return Runner(kernels, plan_drafting(single.schedule, largest, options.fixed_drafts)), tokenizer

    def _with_batch(self, single: Planned) -> list[Planned]:
        """The kernel for one request, and then the batch kernel if the spec needs one."""
        if not self._spec.batching.plan:
            return [single]
        return list(plan_both(self._spec, self._model, self._draft, single))

    def _plan_prefill(self, plans: Sequence[Planned], optional: bool) -> list[RenderedPrefill]:
        return prefills.plan_all(self._spec, plans[-1], self.context, optional)

    def _fit(
        self, devices: Sequence[Device], plans: Sequence[Planned], readers: list[RenderedPrefill], optional: bool
    ) -> tuple[list[RenderedPrefill], Footprint]:
        """Refuses what the devices cannot hold. It returns the prefill kernels, less optional ones without room."""
        schedules, free = [planned.schedule for planned in plans], min(device.free_bytes() for device in devices)
        fit = partial(fit_cache, schedules, self.context, self._options.context is not None, self._cache_tokens, free)
        need = fit(sum(reader.prefill.scratch_bytes for reader in readers))
        if lacks_room := optional and need.needed_bytes > free:
            need = fit(0)
        for device in devices:
            require_room(device, need)
        return prefills.do_without("its buffers do not fit in memory") if lacks_room else readers, need


def _load_kernel(devices: Sequence[Device], first: Planned) -> tuple[Planned, list[Kernel]]:
    """The plan that worked, which is `first` or one of its fallbacks, and its kernel on each device."""

    def load_planned(planned: Planned) -> tuple[Planned, list[Kernel]]:
        code = compile_for(devices[0], Rendered(planned))
        return planned, [load_monokernel(device, planned.schedule, code) for device in devices]

    return first.attempt(load_planned)
