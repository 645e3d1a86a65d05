"""Finds what a LoRA adapter does to each of a model's weights. The result is that of peft's unmerged model."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from kogen.checkpoint.adapter_config import CONFIG_FILE, MERGE_IT, AdapterConfig, Overrides
from kogen.checkpoint.merged import AddedBias, Change, LowRank, Magnitude, Merged, TokenRows
from kogen.checkpoint.names import DOWN, GATE_UP, FusedTensor, fused, is_of_other_part, spellings
from kogen.checkpoint.shards import FLOATS, Entry, read_entries
from kogen.checkpoint.stored import Stored, StoredFormat, Tensors
from kogen.errors import CheckpointError
from kogen.io.documents import first_few
from kogen.ir.graph import Graph, Node
from kogen.ir.weights import Weight

WEIGHT_FILE = "adapter_model.safetensors"
MAX_NAME_LENGTH = 256
_PREFIX = "base_model.model."
_HEAD = "lm_head.weight"
_TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter)(?=\.)")
_COPIES = re.compile(r"\.(modules_to_save|original_module)(?=\.)")  # Some versions of peft save these besides.
_FUSED_AXES_SINCE = (0, 19)  # Earlier versions of peft took the rows of a fused expert for its inputs.
_Names = tuple[str, ...]


def may_change(config: AdapterConfig, family: str, weight: Weight) -> bool:
    """By the settings alone, for when the adapter's tensors are not at hand."""
    names = [spelling for name in weight.stored_names for spelling in spellings(family, name)]
    names += [found.name for found in map(fused, names) if found]
    return any(config.targets_module(name.removesuffix(".weight")) or config.targets_parameter(name) for name in names)


class Adapter:
    """The tensors in `folder`, for a base model whose model_type is `family`."""

    def __init__(self, folder: Path, config: AdapterConfig, family: str, formats: Sequence[StoredFormat]) -> None:
        self._file, self._config, self._family = folder / WEIGHT_FILE, config, family
        found = read_entries(folder, [WEIGHT_FILE])
        if not found:
            raise CheckpointError(f"{self._file}: it holds no tensors; save the adapter again")
        if len(longest := max(found, key=len)) > MAX_NAME_LENGTH:
            raise CheckpointError(
                f"{self._file}: {longest!r:.60} has {len(longest):,} characters; the limit is {MAX_NAME_LENGTH}"
            )
        self._entries = {name.removeprefix(_PREFIX): entry for name, entry in found.items()}
        self._entries = {name: entry for name, entry in self._entries.items() if not is_of_other_part(name)}
        self._whole = Tensors(
            {_WRAPPERS.sub("", name): entry for name, entry in self._entries.items()}, family, formats
        )
        self._modules = {name.partition(".lora_")[0] for name in self._whole.entries if ".lora_" in name}
        named = [*self._modules, *(f"{module}.{own}" for module in self._modules for own in ("weight", GATE_UP, DOWN))]
        self._ranks = Overrides(config.file, "rank_pattern", config.settings.rank_pattern, named)
        self._alphas = Overrides(config.file, "alpha_pattern", config.settings.alpha_pattern, named)
        self._tied: dict[_Names, _Names] = {}  # For each weight that `untie` made, its names in the base model.
        self._changes: dict[_Names, tuple[Change, ...]] = {}

    def vocabulary(self, graph: Graph) -> int | None:
        """That of the adapter's own embedding or head, which differs from the base model's if tokens were added."""
        names = (name for table in _token_tables(graph) for name in (*self._whole.names(table), _HEAD))
        shapes = (self._whole.entries[name].shape for name in names if name in self._whole.entries)
        return next((shape[0] for shape in shapes if len(shape) == 2), None)

    def untie(self, graph: Graph) -> Graph:
        """An adapter may change the embedding and a tied head apart, so each then becomes a weight of its own."""
        heads = {node.own_weight.names for node in graph.nodes if node.op.kind.streams_weights}
        tied = {table.names for table in _token_tables(graph) if table.names in heads and self._touches(table)}

        def change(node: Node) -> Weight:
            weight = node.own_weight
            if weight.names not in tied:
                return weight
            head = tuple(name for name in weight.names if name.endswith("head.weight")) or (_HEAD,)
            own = head if node.op.kind.streams_weights else tuple(name for name in weight.names if name not in head)
            self._tied[own] = weight.names
            return replace(weight, names=own)

        return graph.with_weights(change) if tied else graph

    def in_base(self, weight: Weight) -> Weight:
        return replace(weight, names=self._tied[weight.names]) if weight.names in self._tied else weight

    def replacement(self, weight: Weight) -> Stored | None:
        """The adapter's own copy of the whole tensor."""
        if own := self._whole.find(weight):
            return own[0]
        if any(map(self._config.saves, self._whole.names(weight))):
            raise CheckpointError(
                f"{self._file}: it has no tensor {weight.stored_names[0]}, which modules_to_save in {CONFIG_FILE} "
                "lists; save the adapter again"
            )
        # A tied tensor follows the other, unless that is a copy which peft has cut loose.
        follows = self._config.settings.ensure_weight_tying
        names = tuple(name for name in self._others(weight) if follows or not self._config.saves(name))
        return next(iter(self._whole.find(replace(weight, names=names))), None) if names else None

    def merged(self, weight: Weight, base: Stored) -> Stored | Merged:
        if not (changes := self._changes_of(weight)):
            return base
        if isinstance(last := changes[-1], Magnitude) and last.embedding and last.column_norms is None:
            last = replace(last, column_norms=Merged(base, changes[:-1]).column_norms(weight))
            self._changes[weight.stored_names] = changes = (*changes[:-1], last)
        return Merged(base, changes)

    def check(self, weights: Iterable[Weight]) -> None:
        """Refuses an adapter unless each of its tensors fits one of `weights`. It needs none of the base model's."""
        used: set[str] = set()
        for weight in (one for whole in weights for one in whole.each_expert):
            parts = filter(None, (self.replacement(weight), *self._changes_of(weight)))
            used.update(entry.name.removeprefix(_PREFIX) for part in parts for entry in part.entries)
        spare = {name for name in self._entries if _COPIES.sub("", name) in used}
        if unused := sorted(set(self._entries) - spare):
            raise CheckpointError(
                f"{self._file}: {len(unused):,} of its tensors fit no weight of the base model, or no setting in "
                f"{CONFIG_FILE}: {first_few(unused)}; check that this is the adapter's base, or {MERGE_IT}"
            )

    def _others(self, weight: Weight) -> _Names:
        """The names of the tensor that it is tied to in the base model."""
        if not (names := self._tied.get(weight.names)):
            return ()
        return tuple(name for name in dict.fromkeys((*names, _HEAD)) if name not in weight.names)

    def _touches(self, table: Weight) -> bool:
        names = (*self._whole.names(table), _HEAD)
        modules = (name.removesuffix(".weight") for name in names)
        return any(name in self._whole.entries for name in names) or any(
            module in self._modules or module + _TOKEN_ROWS in self._entries for module in modules
        )

    def _spellings(self, names: _Names) -> list[str]:
        return [spelling for name in names for spelling in spellings(self._family, name)]

    def _changes_of(self, weight: Weight) -> tuple[Change, ...]:
        if (names := weight.stored_names) not in self._changes:
            self._changes[names] = () if weight.model_lanes else tuple(self._find_changes(weight))
        return self._changes[names]

    def _find_changes(self, weight: Weight) -> Iterator[Change]:
        names, stacked = self._spellings(weight.stored_names), weight.stored_shape != weight.shape
        if weight.role != "matrix":
            if self._config.settings.lora_bias and not stacked:
                yield from self._added_bias(weight, [name.removesuffix(".bias") for name in names])
            return
        if weight.experts:
            places = [FusedTensor(name, 0, 1) for name in names] if stacked else list(filter(None, map(fused, names)))
            yield from self._fused_experts(weight, places)
        if stacked:
            return
        modules = [name.removesuffix(".weight") for name in names]
        tied = self._spellings(self._others(weight)) if weight.names[0].endswith("head.weight") else []
        yield from self._token_rows(weight, modules + [name.removesuffix(".weight") for name in tied])
        if module := next((module for module in modules if module in self._modules), None):
            yield (change := self._low_rank(weight, module))
            if self._config.settings.use_dora:
                yield self._magnitude(weight, module, change.embedding)

    def _low_rank(self, weight: Weight, module: str) -> LowRank:
        as_parameter = self._config.targets_parameter(f"{module}.weight")
        follows = self._config.settings.ensure_weight_tying and weight.names in self._tied
        if not (as_parameter or follows or self._config.targets_module(module)):
            message = f"{WEIGHT_FILE} changes {module}, which these settings leave out; use the file saved with it"
            raise self._config.file.fault("target_modules", message)
        rank, scale = self._rank_and_scale(f"{module}.weight" if as_parameter else module)
        outputs, inputs = weight.shape[::-1] if weight.transposed else weight.shape
        if f"{module}.lora_embedding_A" in self._entries:
            a = self._tensor(f"{module}.lora_embedding_A", rank, outputs)
            return LowRank(a, self._tensor(f"{module}.lora_embedding_B", inputs, rank), scale, embedding=True)
        a = self._tensor(f"{module}.lora_A.weight", rank, inputs)
        return LowRank(a, self._tensor(f"{module}.lora_B.weight", outputs, rank), scale)

    def _magnitude(self, weight: Weight, module: str, embedding: bool) -> Magnitude:
        name = f"{module}.lora_magnitude_vector"
        name = f"{name}.weight" if f"{name}.weight" in self._entries else name
        return Magnitude(self._tensor(name, weight.shape[1 if embedding or weight.transposed else 0]), embedding)

    def _fused_experts(self, weight: Weight, places: list[FusedTensor]) -> Iterator[LowRank]:
        for place in places:
            module, _, own = place.name.rpartition(".")
            if module not in self._modules or not self._config.targets_parameter(place.name):
                continue
            # peft wraps the module once for each tensor, so that of the first ends up inside that of the second.
            inner = own == GATE_UP and self._config.targets_parameter(f"{module}.{DOWN}")
            prefix = f"{module}.base_layer" if inner else module
            rows, inputs = weight.shape[::-1] if weight.transposed else weight.shape
            if not weight.transposed and self._config.version < _FUSED_AXES_SINCE:
                message = f"before 0.19, peft adapted fused experts with other axes; with that version, {MERGE_IT}"
                raise self._config.file.fault("peft_version", message)
            rank, scale = self._rank_and_scale(place.name)
            a = self._tensor(f"{prefix}.lora_A.weight", weight.experts * rank, inputs)
            b = self._tensor(f"{prefix}.lora_B.weight", place.parts * rows, weight.experts * rank)
            yield LowRank(a, b, scale, experts=weight.experts, first_row=place.part * rows)
            return

    def _added_bias(self, weight: Weight, modules: list[str]) -> Iterator[AddedBias]:
        if module := next((module for module in modules if f"{module}.lora_B.bias" in self._entries), None):
            yield AddedBias(self._tensor(f"{module}.lora_B.bias", *weight.shape), self._rank_and_scale(module)[1])

    def _token_rows(self, weight: Weight, modules: list[str]) -> Iterator[TokenRows]:
        module = next((module for module in modules if module + _TOKEN_ROWS in self._entries), None)
        if module and (tokens := self._config.trained_tokens(module)):
            if max(tokens) >= weight.shape[0] or len(set(tokens)) < len(tokens):
                message = f"expected token ids below {weight.shape[0]:,}, each of them once"
                raise self._config.file.fault("trainable_token_indices", message)
            yield TokenRows(self._tensor(module + _TOKEN_ROWS, len(tokens), weight.shape[1]), np.array(tokens))

    def _rank_and_scale(self, module: str) -> tuple[int, float]:
        settings = self._config.settings
        if not (rank := int(self._ranks.get(module, settings.r))):
            raise self._config.file.fault("rank_pattern", f"it gives {module} a rank of 0")
        return rank, self._config.scale(rank, self._alphas.get(module, settings.lora_alpha))

    def _tensor(self, name: str, *shape: int) -> Entry:
        if not (entry := self._entries.get(name)):
            raise CheckpointError(f"{self._file}: it has no tensor {name}; save the adapter again")
        if entry.shape != shape:
            raise CheckpointError(
                f"{self._file}: {name} is {list(entry.shape)}, but the base model and the rank in {CONFIG_FILE} make "
                f"it {list(shape)}; check that this is the adapter's base"
            )
        if entry.dtype not in FLOATS:
            raise CheckpointError(f"{self._file}: {name} is {entry.dtype}; kogen reads {', '.join(FLOATS)}")
        return entry


def _token_tables(graph: Graph) -> list[Weight]:
    return [table for table in graph.tables("tokens") if table.role == "matrix"]
