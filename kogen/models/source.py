"""Turns a MODEL argument (hub id, folder, `config.json` or bundled shape) into a graph and its files."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from kogen.checkpoint.adapter import WEIGHT_FILE, Adapter, may_change
from kogen.checkpoint.config import Config, end_tokens, read_config
from kogen.checkpoint.generation import GenerationConfig, read_generation_config
from kogen.checkpoint.location import CONFIG_FILE, Checkpoint, locate, weights_passed_over
from kogen.checkpoint.quantisation import Quantisation
from kogen.checkpoint.shards import read_entries
from kogen.checkpoint.stored import Tensors
from kogen.checkpoint.weights import WeightFiles
from kogen.dsl.tracing import trace_with_mtp
from kogen.encodings import FORMATS, QUANTISERS
from kogen.encodings.lossless import LOSSLESS
from kogen.errors import CheckpointError, ModelError
from kogen.io.documents import first_few
from kogen.ir.graph import Graph
from kogen.ir.weights import Weight
from kogen.models import laneformer, quantising
from kogen.models.architecture import Architecture as Architecture
from kogen.models.architecture import read_definitions
from kogen.models.compressing import choose_lossless
from kogen.models.families import MTP_LAYERS, find_family, is_built_in, text_settings
from kogen.models.shapes import SHAPES

_log = logging.getLogger("kogen")
ModelName = str | os.PathLike[str]


@dataclass(frozen=True)
class Model:
    name: str  # Fit for a banner: never an absolute path.
    config: Config
    graph: Graph
    weight_type: Literal["bf16", "fp16"]
    end_tokens: tuple[int, ...]
    checkpoint: Checkpoint
    files: WeightFiles | None  # None too when the weights were not asked for.
    quantised: str | None = None  # What `--weights` asked for.
    mtp: Model | None = None  # Its own drafter, if that was asked for.
    generation: GenerationConfig = field(default_factory=GenerationConfig)  # Empty unless it was asked for.
    declared_quantisation: Quantisation | None = None  # What its settings say of how the weights are stored.

    @property
    def folder(self) -> Path | None:
        """That of the base model's weights. None for a shape or a bare config.json, whose weights are random."""
        return self.checkpoint.base.path if self.checkpoint.base else None

    @property
    def text_folder(self) -> Path | None:
        """That of the tokenizer, which an adapter may bring."""
        return self.checkpoint.fetch_text()


class Source:
    """A model whose settings have been read and traced, so that an unsupported one costs no download.

    `weights` says whether `load` will be called. `otherwise` is the architecture for a family that is not built in.
    `quantised` is the value of `--weights`. With `generation`, the checkpoint's generation settings are read.
    """

    def __init__(
        self,
        model: ModelName | Checkpoint,
        arch: Architecture | None,
        weights: bool,
        otherwise: Architecture | None = None,
        quantised: str | None = None,
        mtp: bool = False,
        generation: bool = False,
    ) -> None:
        quantising.check_request(quantised)
        checkpoint = model if isinstance(model, Checkpoint) else locate(model, SHAPES, weights)
        if arch is None and not is_built_in(checkpoint.config):
            arch = otherwise
        self.definitions = own = read_definitions(arch)
        self._built_in = own.forward is None
        self.checkpoint = checkpoint = replace(checkpoint, config=text_settings(checkpoint.config, self._built_in))
        self._quantisation = checkpoint.quantisation(FORMATS)
        self._family, self._quantised = str(checkpoint.config.get("model_type")), quantised
        self._forward = own.forward or find_family(checkpoint.config)
        drafter = own.mtp or MTP_LAYERS.get(self._forward)
        if mtp and not drafter:
            raise ModelError(
                f"{checkpoint.name} has no MTP layer that kogen knows; an architecture file gives one as "
                "mtp(tokens, w, config)"
            )
        self._drafter = drafter if mtp else None
        named = model.name if isinstance(model, Checkpoint) else model
        self._file = checkpoint.base.path / CONFIG_FILE if checkpoint.base else named
        self._graphs = self._trace(checkpoint.config)
        self._generation = GenerationConfig()
        if generation and checkpoint.base:
            self._generation = read_generation_config(checkpoint.generation_file, checkpoint.config)

    @property
    def graph(self) -> Graph:
        """As the settings give it, before an adapter or an encoding changes it."""
        return self._graphs[0]

    def describe(self) -> Model:
        """Without its weights. The settings say how they are stored, and nothing is fetched."""
        adapter = self.checkpoint.adapter
        config, graphs, _ = self._adapt() if adapter and not adapter.hub_id else self._plain()
        return self._model(config, graphs, None, end_tokens(config))

    def load(self, progress: bool = False) -> Model:
        """With its weights, which are fetched and checked against the graph."""
        checkpoint = self.checkpoint
        if not (base := checkpoint.base):
            if checkpoint.passed_over:
                _log.warning("%s", weights_passed_over(checkpoint.passed_over))
            return self.describe()
        generation = [read_config(checkpoint.generation_file)] if checkpoint.generation_file else []
        named = end_tokens(checkpoint.config, *generation)
        checkpoint.fetch_text()
        if checkpoint.adapter:
            checkpoint.adapter.fetch_weights([WEIGHT_FILE], progress)
        config, graphs, adapter = self._adapt()
        if adapter:  # Before the base model's download.
            adapter.check(_weights(graphs))
        base.fetch_weights(checkpoint.weight_files, progress)
        declared = self._quantisation.declared if self._quantisation else None
        tensors = Tensors(read_entries(base.path, checkpoint.weight_files), self._family, FORMATS, declared)
        files, used = WeightFiles(base.path, tensors, adapter), _weights(graphs)
        files.check(used)
        if unused := files.unused(used):
            message = f"the architecture does not use {len(unused)} of the checkpoint's tensors: {first_few(unused)}"
            if self._forward is laneformer.forward:  # It is a reconstruction, so they may be a part that it lacks.
                raise CheckpointError(f"{base.path}: {message}; correct config.json, or write this variant for --arch")
            _log.warning("%s", message)
        if adapter:
            into = "the weights beside it" if base == checkpoint.adapter else base.hub_id or base.path
            _log.warning("merging the LoRA adapter of %s into %s", checkpoint.name, into)
        return self._model(config, graphs, files, named)

    def _trace(self, config: Config) -> list[Graph]:
        with blaming_settings(self._file if self._built_in else None):
            return trace_with_mtp(self._forward, self._drafter, config)

    def _plain(self) -> tuple[Config, list[Graph], None]:
        return self.checkpoint.config, self._graphs, None

    def _adapt(self) -> tuple[Config, list[Graph], Adapter | None]:
        """An adapter may change the size of the vocabulary, and untie the head."""
        folder, settings = self.checkpoint.adapter, self.checkpoint.adapter_config
        if not (folder and settings):
            return self._plain()
        config, graphs = self.checkpoint.config, self._graphs
        adapter = Adapter(folder.path, settings, self._family, FORMATS)
        if (vocabulary := adapter.vocabulary(graphs[0])) not in (None, config.get("vocab_size")):
            config = config.changed("vocab_size", vocabulary)
            graphs = self._trace(config)
        return config, [adapter.untie(graph) for graph in graphs], adapter

    def _model(self, config: Config, graphs: list[Graph], files: WeightFiles | None, named: tuple[int, ...]) -> Model:
        """`named` are the end tokens that its settings give."""
        checkpoint, quantised = self.checkpoint, self._quantised
        name, stored = checkpoint.name, self._quantisation
        fp16 = config.get("dtype", config.get("torch_dtype")) == "float16"
        if files:
            fp16 = files.all_fp16(_weights(graphs))
        if stored or quantised or files:
            at_load = QUANTISERS.get(quantised or "")
            graphs = [quantising.choose_encodings(graph, stored, files, at_load, self._adapted) for graph in graphs]
            fp16 &= not any(weight.encoding for weight in _weights(graphs))  # MXFP4 and prefill need bf16.
        if quantised == LOSSLESS.name:
            graphs = [choose_lossless(graph, files, fp16) for graph in graphs]
        ends = tuple(token for token in named if 0 <= token < graphs[0].vocabulary)
        if files and (beyond := [token for token in named if token >= graphs[0].vocabulary]):
            _log.warning("the end token %d is beyond the vocabulary of %s, so it ends no reply", beyond[0], name)
        opened = Model(name, config, graphs[0], "fp16" if fp16 else "bf16", ends, checkpoint, files, quantised)
        opened = replace(opened, generation=self._generation, declared_quantisation=stored)
        if not self._drafter:
            return opened
        return replace(opened, mtp=replace(opened, name=f"the MTP layer of {name}", graph=graphs[1]))

    def _adapted(self, weight: Weight) -> bool:
        settings = self.checkpoint.adapter_config
        return settings is not None and may_change(settings, self._family, weight)


def _weights(graphs: list[Graph]) -> list[Weight]:
    return [weight for graph in graphs for weight in graph.weights]


def open_model(
    model: ModelName, arch: Architecture | None, weights: bool, quantised: str | None = None, mtp: bool = False
) -> Model:
    """With `weights`, the checkpoint is fetched and checked against the graph. Without, only its settings are."""
    source = Source(model, arch, weights, quantised=quantised, mtp=mtp)
    return source.load() if weights else source.describe()


@contextmanager
def blaming_settings(file: object | None) -> Iterator[None]:
    """What the DSL refuses in a built-in function is a fault of the settings in `file`. None is for a user's own."""
    try:
        yield
    except ModelError as error:
        if file is None:
            raise
        reason = re.sub(r"^.*?(\w+\.py:\d+): (.*)", r"\2 (\1)", str(error))
        raise ModelError(f"{file}: kogen cannot compile these settings: {reason}") from None
