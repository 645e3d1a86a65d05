"""What each operator means, in NumPy, over a whole sequence. It defines the language; no engine runs it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kogen.dsl import sequences
from kogen.dsl.graph import Choice, Graph, Latent, Node, Sinkhorn, Take, Weight, ordered

Array = NDArray[np.float32]
ReadWeight = Callable[[Weight], NDArray[Any]]

ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "abs": np.abs,
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf, otypes=[np.float32]),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "maximum": np.maximum,
    "minimum": np.minimum,
    "greater": np.greater,
    "where": lambda condition, a, b: np.where(condition != 0, a, b),
}


def _take(take: Take, x: Array, width: int) -> Array:
    taken = np.zeros((*x.shape[:-1], width), np.float32)
    taken[..., take.at : take.at + take.count] = x[..., take.first + np.arange(take.count) // take.repeat % take.span]
    return taken


def _sinkhorn(settings: Sinkhorn, x: Array) -> Array:
    square = x.reshape(*x.shape[:-1], settings.size, settings.size)
    square = np.exp(square - square.max(axis=-1, keepdims=True))
    square = square / square.sum(axis=-1, keepdims=True) + settings.eps
    for axis in [-2, *[-1, -2] * (settings.iterations - 1)]:
        square = square / (square.sum(axis=axis, keepdims=True) + settings.eps)
    return np.asarray(square.reshape(x.shape))


def _project(x: Array, matrix: Array, groups: int) -> Array:
    parts = zip(np.split(x, groups, axis=-1), np.split(matrix, groups), strict=True)
    return np.concatenate([part @ rows.T for part, rows in parts], axis=-1)


def _mask(picks: NDArray[Any], width: int) -> NDArray[np.bool_]:
    return np.asarray((picks[..., None] == np.arange(width)).any(axis=-2))


def _choose(choice: Choice, scores: Array) -> Array:
    groups = scores.reshape(*scores.shape[:-1], choice.groups, -1)
    ratings = np.sort(groups, axis=-1)[..., -choice.best :].sum(axis=-1)
    picks = np.argsort(-ratings, axis=-1, kind="stable")[..., : choice.count]
    mask = np.repeat(_mask(picks, choice.groups), groups.shape[-1], axis=-1)
    return np.where(np.isnan(scores).any(axis=-1, keepdims=True), np.float32("nan"), mask)


def _route(count: int, chosen: Array, weights: Array) -> Array:
    experts = np.argsort(chosen == 0, axis=-1, kind="stable")[..., :count]
    return np.concatenate([experts, np.take_along_axis(chosen * weights, experts, axis=-1)], axis=-1)


class Interpreter:
    """Evaluates nodes for one sequence of token ids, in each of `lanes`. A value is [lanes, tokens, width].

    `read` gives a weight's rows as [rows, columns] or [rows]. With `storage`, a narrow float type, every weight and
    every operator's result is rounded to that type, which shows how much error such a type explains. `routing` has
    the experts, [lanes, tokens, chosen], that some routes are to take whatever their scores, and the groups of some
    selections.
    """

    def __init__(
        self,
        token_ids: Sequence[int],
        read: ReadWeight,
        storage: Any = np.float32,
        lanes: int = 1,
        routing: Mapping[Node, NDArray[Any]] | None = None,
    ) -> None:
        self._ids = {"tokens": np.asarray(token_ids), "positions": np.arange(len(token_ids))}
        self._read, self._storage, self._lanes = read, storage, lanes
        self._forced = {x.inputs[0] if x.op == "route" else x: numbers for x, numbers in (routing or {}).items()}

    def evaluate(self, root: Node, known: Mapping[Node, Array]) -> Array:
        """The value of `root`, computed from the nearest `known` nodes. Those include what earlier regions sent."""
        result: Array = self._values(root, known)[root]
        return result

    def scores(self, choice: Node, known: Mapping[Node, Array]) -> Array:
        """What a route or a selection chooses by."""
        if choice.op == "select":
            return sequences.group_scores(choice.attribute, *(self.evaluate(x, known) for x in choice.inputs))
        return self.evaluate(choice.inputs[0].inputs[0], known)

    def logits(self, graph: Graph, recalled: Array | None = None) -> Array:
        """[tokens, vocabulary]. An MTP layer needs what it recalls."""
        known = {node: recalled for node in graph.prologue.nodes if node.op == "recalled" and recalled is not None}
        value = np.empty(0, np.float32)
        for region in graph.regions:
            values = self._values(region.result, {**known, region.carry: value} if region.carry else known)
            known |= {node: values[node] for _, node in region.sent}
            value = values[region.result]
        return np.concatenate(list(value), axis=1)[:, : graph.vocabulary]

    def _values(self, root: Node, known: Mapping[Node, Array]) -> dict[Node, Any]:
        values: dict[Node, Any] = {}
        with np.errstate(all="ignore"):
            for node in ordered([root], known.__contains__):
                if node.op in self._ids:
                    values[node] = self._ids[node.op]
                elif node.op == "route":  # An expert's number is never rounded.
                    values[node] = (
                        known[node] if node in known else _route(node.width // 2, *(values[x] for x in node.inputs))
                    )
                elif node.op == "select":  # Nor is a group's.
                    values[node] = known[node] if node in known else self._select(node, values)
                elif node in known:
                    values[node] = self._round(known[node])
                elif node.op == "lane_sum" and node.attribute.delay:
                    values[node] = self._round(self._apply(node, [self._round(known[node.attribute.source])]))
                else:
                    values[node] = self._round(self._apply(node, [values[source] for source in node.inputs]))
        return values

    def _select(self, node: Node, values: Mapping[Node, Array]) -> NDArray[Any]:
        if node in self._forced:
            return self._forced[node]
        scores = sequences.group_scores(node.attribute, *(values[source] for source in node.inputs))
        return sequences.select(node.attribute, scores)

    def _round(self, value: Any) -> Array:
        rounded: Array = np.asarray(value).astype(self._storage, copy=False).astype(np.float32, copy=False)
        return rounded

    def _weights(self, weight: Weight) -> list[NDArray[Any]]:
        if weight.varies:
            return [self._read(weight.on(lane)) for lane in range(self._lanes)]
        return [self._read(weight)] * self._lanes

    def _of_experts(self, node: Node, inputs: list[Any]) -> Array:
        """[lanes, tokens, chosen, width], or its sum over the chosen."""
        experts, weights = np.split(inputs[-1], 2, axis=-1)
        result = np.empty((*experts.shape, node.width), np.float32)
        for lane in range(self._lanes):
            for expert in np.unique(experts[lane]):
                tokens, slots = np.nonzero(experts[lane] == expert)
                own = self._round(self._read(replace(node.attribute.on(lane), expert=int(expert))))
                if node.op == "linear":
                    own = (inputs[0][lane, tokens, slots] if node.inputs[0].slots else inputs[0][lane, tokens]) @ own.T
                result[lane, tokens, slots] = own
        return result if node.slots else (result if node.op == "linear" else result * weights[..., None]).sum(axis=2)

    def _apply(self, node: Node, inputs: list[Any]) -> Any:
        shape = (self._lanes, len(self._ids["tokens"]), *[node.heads] * bool(node.heads), node.width)
        if isinstance(node.attribute, Weight) and node.attribute.experts:
            return self._of_experts(node, inputs)
        match node.op:
            case "top_k" | "top_groups":
                return (
                    _mask(self._forced[node], node.width) if node in self._forced else _choose(node.attribute, *inputs)
                )
            case "hashed":
                lists = np.stack(self._weights(node.attribute)).reshape(self._lanes, *node.attribute.shape)[
                    :, inputs[0]
                ]
                return (lists[..., None] == np.arange(node.width)).sum(axis=-2)
            case "expert_weight":
                return inputs[0][..., node.slots :, None]
            case "sinks":
                return np.stack([np.broadcast_to(one[:, None], shape[1:]) for one in self._weights(node.attribute)])
            case "constant":
                return node.attribute
            case "scalar":
                return np.stack(self._weights(node.attribute))[:, None]
            case "take":
                return _take(node.attribute, inputs[0], node.width)
            case "sinkhorn":
                return _sinkhorn(node.attribute, inputs[0])
            case "pool":
                biases = (
                    bias.astype(np.float32).reshape(node.attribute.shape) for bias in self._weights(node.attribute)
                )
                return np.stack([sequences.pool(node.width, *lane) for lane in zip(*inputs, biases, strict=True)])
            case "vector":
                return np.stack([np.broadcast_to(vector, shape[1:]) for vector in self._weights(node.attribute)])
            case "embedding":
                return np.stack([table[inputs[0]] for table in self._weights(node.attribute)])
            case "linear":
                lanes = zip(inputs[0], self._weights(node.attribute), strict=True)
                return np.stack([_project(x, self._round(matrix), node.groups) for x, matrix in lanes])
            case "heads":
                return inputs[0].reshape(shape)
            case "sum":
                return inputs[0].sum(axis=-1, keepdims=True)
            case "max":
                return inputs[0].max(axis=-1, keepdims=True)
            case "rope":
                return sequences.rope(node.attribute, inputs[0])
            case "attention":
                attend = sequences.latent_attention if isinstance(node.attribute, Latent) else sequences.attention
                return np.stack([attend(node, *lane) for lane in zip(*inputs, strict=True)])
            case "lane_sum":
                kept = (inputs[0] if node.attribute.own else np.delete(inputs[0], n, 0) for n in range(self._lanes))
                return np.stack([lanes.sum(axis=0) for lanes in kept])
            case "lane_concat":
                return np.broadcast_to(np.concatenate(list(inputs[0]), axis=1), shape)
        return ELEMENTWISE[node.op](*inputs)
