"""A gated mean over groups of tokens, which makes compressed KV."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kogen.errors import ModelError
from kogen.ir.formula import Site, Term
from kogen.ir.geometry import ELEMENT_BYTES
from kogen.ir.graph import Node
from kogen.ir.library import Library
from kogen.ir.meaning import Interpreter
from kogen.ir.op import COMPRESSION, Array, Onset, Surroundings
from kogen.ir.prefill import LANE_COLUMNS
from kogen.ir.schedule import Routine, Schedule
from kogen.ir.scope import Scope
from kogen.ir.state import History, State
from kogen.ir.terms import GATHERS, GatherTerm
from kogen.ir.values import Packed
from kogen.ops.core.gather import Gather
from kogen.ops.core.tensor import Parameter, Tensor, flat, make, plain, positive, refuse, weight_of

_WORD_BYTES = 4


def pool(values: Tensor, gates: Tensor, bias: Parameter, every: int, overlap: bool = False) -> Tensor:
    """At the last of `every` tokens, each element's mean over them, weighted by the softmax of its gate. Else zero.

    `bias` is [every, width], and adds to the gates by their place in the group. With `overlap` the result is half as
    wide: it pools the group's second halves together with the first halves of the group before.
    """
    sources = flat(values, "pool"), flat(gates, "pool")
    if sources[0].width != sources[1].width or (overlap and sources[0].width % 2):
        refuse(f"pool of {sources[0].shape} by {sources[1].shape}: widths must be equal, and even for an overlap")
    table = weight_of(plain(bias, "pool"), (positive(every, "every"), sources[0].width), "table")
    return make(Pool(), sources, sources[0].width // (2 if overlap else 1), weight=table)


@dataclass(frozen=True)
class Pool(Gather):
    """Its weight has a row for each token of a group."""

    name, stored = "pool", True

    def meaning(self, node: Node, inputs: Sequence[Any], run: Interpreter) -> Any:
        biases = (bias.astype(np.float32).reshape(node.own_weight.shape) for bias in run.weights(node))
        return np.stack([_pool(node.width, *lane) for lane in zip(*inputs, biases, strict=True)])

    def misuse(self, node: Node, around: Surroundings) -> ModelError | None:
        return around.outside_layers(node, self.name)

    def onsets(self, node: Node) -> Iterable[Onset]:
        return [Onset(COMPRESSION, node.own_weight.shape[0])]

    def sensitive_inputs(self, node: Node) -> Sequence[Node]:
        return node.inputs

    def term(self, node: Node, scope: Scope) -> Term:
        # A value and its gate share a word.
        width = node.inputs[0].width
        windows = [width // node.width * node.own_weight.shape[0]] * scope.layers
        history = scope.history("block_of_column", 2 * ELEMENT_BYTES * width, windows=windows)
        return PoolTerm(node.width, self.sources(node, scope), scope.pack_weight(node), history)


def _pool(width: int, values: Array, gates: Array, bias: Array) -> Array:
    every, pooled = len(bias), np.zeros((len(values), width), np.float32)
    gates = gates + bias[np.arange(len(gates)) % every]
    for end in range(every, len(values) + 1, every):
        parts: list[Any] = [np.s_[end - every : end, -width:]]
        if width < values.shape[1] and end > every:
            parts.append(np.s_[end - 2 * every : end - every, :width])
        own, scores = (np.concatenate([x[part] for part in parts]) for x in (values, gates))
        weights = np.exp(scores - scores.max(axis=0))
        pooled[end - 1] = (own * weights).sum(axis=0) / weights.sum(axis=0)
    return pooled


@dataclass(frozen=True)
class PoolTerm(GatherTerm):
    bias: Packed
    history: History

    kind, template, sites = "pool", "ops/pool/terms.j2", (Site.OUTPUT, Site.PREFILL_ROW)

    @property
    def every(self) -> int:
        return self.bias.first.shape[0]

    @property
    def halves(self) -> int:
        """2 if groups overlap, and otherwise 1."""
        return self.sources[0].width // self.width

    def text(self, arguments: Sequence[str]) -> str:
        return f"pool({', '.join(source.name for source in self.sources)}, {self.bias.name}; every {self.every})"

    @property
    def states(self) -> Sequence[State]:
        return (self.history,)

    @property
    def libraries(self) -> Sequence[Library]:
        return (GATHERS, Library(22, "ops/pool/library.j2"))

    @property
    def prefill_libraries(self) -> Sequence[Library]:
        return (*self.history.libraries, Library(22, "ops/pool/prefill_pool.j2"))

    @property
    def loads(self) -> int:
        return LANE_COLUMNS * self.halves

    def faults(self, routine: Routine, schedule: Schedule) -> Iterable[str]:
        return self.history.faults(_WORD_BYTES * self.sources[0].width, len(routine.regions))
