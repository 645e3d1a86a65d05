"""Checks that an architecture, as written in the DSL, is the model that transformers runs.

Both sides run in fp32 and no kernel takes part. So this sees faults that bf16's rounding would hide, and it reaches
positions that are too far for the simulator.
"""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kogen.bench.accuracy import (
    Array,
    Range,
    Reference,
    transformers_reference,
    transformers_settings,
    transformers_uncapped,
    worst_range,
)
from kogen.bench.budget import check_room_for_weights
from kogen.bench.caps import Cap, caps_at, caps_in_settings
from kogen.bench.choices import Taken
from kogen.bench.reference_model import AS_PUBLISHED, Loading
from kogen.bench.thresholds import key_name
from kogen.checkpoint.dequantised import dequantised_tensors
from kogen.checkpoint.weights import WeightFiles
from kogen.encodings import QUANTISERS
from kogen.errors import CheckpointError, ModelError
from kogen.extras import require_extra
from kogen.ir.graph import Graph, Node
from kogen.ir.meaning import Interpreter
from kogen.models.families import MULTIMODAL
from kogen.models.source import Model

PORT_RATIO = 0.25  # Of bf16's error. A right port is far below it, and differs only in the order of its sums.


@dataclass(frozen=True)
class Meaning:
    """What a graph gives in NumPy."""

    logits: Array
    choices: list[Taken]
    caps: list[Cap]


@dataclass(frozen=True)
class Port:
    tokens: int
    worst: Range
    other_choices: int  # Of experts or cache entries, which transformers would not have taken.

    @property
    def passed(self) -> bool:
        return self.worst.passed and not self.other_choices


def run_meaning(graph: Graph, interpreter: Interpreter) -> Meaning:
    sent: dict[Node, Array] = {}
    result, choices, caps = np.empty(0, np.float32), [], list[Cap]()
    for region in graph.regions:
        values = {**sent, region.residual: result} if region.residual else {}
        for node in region.nodes:
            values[node] = interpreter.evaluate(node, values)
            caps += caps_at(node, values)
            if choice := node.op.choice(node):
                numbers = values[node][0, :, : node.width // 2] if node.op.routes else values[node][0]
                choices.append(Taken(numbers.astype(np.int64), choice.experts))
        sent |= {node: values[node] for _, node in region.sent}
        result = values[region.result]
    return Meaning(np.concatenate(list(result), axis=1)[:, : graph.vocabulary], choices, caps)


class Transformers:
    """transformers on a model's checkpoint, or the `obstacle` to running it there.

    It gets a quantised checkpoint dequantised, and an adapter through peft. `same_weights` is false then, and if
    `--weights` quantises, since the kernel rounds those weights otherwise than transformers does in bf16.
    """

    def __init__(self, model: Model) -> None:
        self._model, self._folder, self._loading = model, Path(), AS_PUBLISHED
        self.settings: dict[str, Any] = {}
        self.obstacle, self.same_weights = "", False
        if model.folder is None or model.files is None:
            self.obstacle = f"the weights of {model.name} are random; name a checkpoint's folder or hub id instead"
        elif model.graph.model_lanes > 1:
            self.obstacle = "transformers has no models with lanes"
        else:
            try:
                self._prepare(model.folder, model.files)
            except CheckpointError as error:
                self.obstacle = str(error)

    def _prepare(self, folder: Path, files: WeightFiles) -> None:
        checkpoint, graph = self._model.checkpoint, self._model.graph
        require_extra("reference", "comparing with transformers", error=CheckpointError)
        self._folder, self.settings = folder, transformers_settings(folder)
        quantised = self._model.declared_quantisation or any(files.stored(weight).encoding for weight in graph.weights)
        converted = bool(quantised or checkpoint.adapter)
        text_only = self.settings.get("model_type") in MULTIMODAL and not checkpoint.adapter  # Shards may be absent.
        check_room_for_weights(graph, copies=2 if converted or text_only else 1)
        if checkpoint.adapter:
            require_extra("reference", "comparing an adapter with peft", "peft", error=CheckpointError)
        if converted or text_only:
            adapter = checkpoint.adapter.path if checkpoint.adapter else None
            self._loading = Loading(dequantised_tensors(files, graph.weights), adapter, graph.vocabulary, text_only)
        self.same_weights = not (converted or self._model.quantised in QUANTISERS)

    def run(self, tokens: list[int], choices: Sequence[Taken]) -> Reference | None:
        if self.obstacle:
            return None
        try:
            found = transformers_reference(self._folder, tokens, choices, self._loading)
        except CheckpointError as error:
            self.obstacle = str(error)
            return None
        if found.missing:  # Its two runs would make up different weights, and so set a limit that anything meets.
            self.obstacle = f"transformers needs tensors that the checkpoint lacks, such as {found.missing[0]}"
            return None
        if (theirs := found.fp32.shape[-1]) != (ours := self._model.graph.vocabulary):
            raise ModelError(f"the architecture gives {ours:,} logits a token, but transformers gives {theirs:,}")
        return found

    def check_port(
        self, tokens: list[int], starts: Sequence[int], known: tuple[Meaning, Reference] | None
    ) -> tuple[Port | None, list[Cap]]:
        """And the caps of the settings. `known` has both sides' results for these tokens, if they exist already."""
        if (both := known or self._run_both(tokens)) is None:
            return None, []
        meaning, reference = both
        worst = worst_range(meaning.logits, reference.fp32, reference.bf16, PORT_RATIO, starts)
        caps = []
        for path, value in caps_in_settings(self.settings).items():
            # A cap is reached if transformers without it would fail as a port.
            uncapped = transformers_uncapped(self._folder, tokens, meaning.choices, path, self._loading)
            missed = uncapped is None or worst_range(uncapped, reference.fp32, reference.bf16, PORT_RATIO).passed
            caps.append(Cap(value, key_name(path), reached=not missed))
        return Port(len(tokens), worst, reference.agreement.unexplained), caps

    def _run_both(self, tokens: list[int]) -> tuple[Meaning, Reference] | None:
        """On the weights as they are stored, whatever `--weights` asks for."""
        if self.obstacle or (files := copy(self._model.files)) is None:
            return None
        files.quantisers = {}
        meaning = run_meaning(self._model.graph, Interpreter(tokens, files.read))
        reference = self.run(tokens, meaning.choices)
        return (meaning, reference) if reference else None
