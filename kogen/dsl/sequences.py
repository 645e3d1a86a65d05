"""What the operators that look at positions mean, in NumPy. Arrays are [tokens, ...], after any axis of lanes."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kogen.dsl.graph import Latent, Node, Selection

Array = NDArray[np.float32]


def rope(settings: Any, x: Array, sign: int = 1) -> Array:
    """`x` is [..., tokens, heads, width]."""
    width = x.shape[-1]
    first = width - (settings.last or width)
    table = settings.table(width - first, x.shape[-3])[:, None]
    cos, sin = table[..., 0], sign * table[..., 1]
    low, high = slice(0, width // 2, 1), slice(width // 2, width, 1)
    if settings.pairs == "adjacent":
        low, high = slice(first, width, 2), slice(first + 1, width, 2)
    turned = x.copy()
    turned[..., low] = x[..., low] * cos - x[..., high] * sin
    turned[..., high] = x[..., high] * cos + x[..., low] * sin
    return turned


def _recent(count: int, window: int | None) -> NDArray[np.bool_]:
    age = np.arange(count)[:, None] - np.arange(count)
    return (age >= 0) & (age < (window or count))


def _whole_groups(count: int, every: int) -> NDArray[np.bool_]:
    return np.arange(count // every) < (np.arange(count)[:, None] + 1) // every


def _attend(scores: NDArray[Any], seen: NDArray[np.bool_], values: Array, sink: Array | None) -> Array:
    scores = np.where(seen, scores, -np.inf)
    scores = scores if sink is None else np.hstack([scores, sink])
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    return np.asarray(weights[:, : len(values)] / weights.sum(axis=1, keepdims=True) @ values)


def attention(node: Node, q: Array, k: Array, v: Array, sinks: Array | None = None) -> Array:
    count, heads, _ = q.shape
    seen, joined = _recent(count, node.attribute.window), np.empty_like(q)
    for head in range(heads):
        shared, sink = head // (heads // k.shape[1]), None if sinks is None else sinks[:, head]
        joined[:, head] = _attend(q[:, head] @ k[:, shared].T * node.attribute.scale, seen, v[:, shared], sink)
    return joined.reshape(count, -1)


def latent_attention(node: Node, *inputs: Array) -> Array:
    settings: Latent = node.attribute
    given = dict(zip(node.inputs, inputs, strict=True))
    q, entries, summaries, chosen, sinks = (
        np.concatenate([given[part] for part in parts], axis=-1) if parts else None
        for parts in settings.sort(node.inputs)
    )
    assert q is not None and entries is not None
    count, keys = len(q), entries[:, 0]
    seen = _recent(count, settings.window)
    if summaries is not None:
        groups = _whole_groups(count, settings.every)
        if chosen is not None:
            groups &= (chosen[..., None] == np.arange(groups.shape[1])).any(axis=1)
        seen, keys = np.hstack([seen, groups]), np.vstack([keys, summaries[settings.every - 1 :: settings.every, 0]])
    values = keys[:, : node.inputs[0].width]
    heads = (
        _attend(q[:, head] @ keys.T * settings.scale, seen, values, None if sinks is None else sinks[:, head])
        for head in range(q.shape[1])
    )
    joined = np.stack(list(heads), axis=1)
    return (rope(settings.unturn, joined, -1) if settings.unturn else joined).reshape(count, -1)


def group_scores(settings: Selection, q: Array, weights: Array, key: Array) -> Array:
    """[lanes, tokens, groups + 1]. Those that are not whole, as the last never is, have minus infinity."""
    keys = key[:, settings.every - 1 :: settings.every, 0]
    scores = np.einsum("lth,lthg->ltg", weights[:, :, 0], np.maximum(q @ keys.swapaxes(1, 2)[:, None], 0))
    scores = np.where(_whole_groups(q.shape[1], settings.every), scores, np.float32("-inf"))
    return np.pad(scores, ((0, 0), (0, 0), (0, 1)), constant_values=-np.inf)


def select(settings: Selection, scores: Array) -> Array:
    """The numbers of the groups, lowest first, and then -1 while there are too few."""
    scores = np.pad(scores, ((0, 0), (0, 0), (0, settings.count)), constant_values=-np.inf)
    best = np.sort(np.argsort(-scores, axis=-1, kind="stable")[..., : settings.count], axis=-1)
    return np.where(np.take_along_axis(scores, best, axis=-1) == -np.inf, -1, best).astype(np.float32)


def pool(width: int, values: Array, gates: Array, bias: Array) -> Array:
    every, pooled = len(bias), np.zeros((len(values), width), np.float32)
    gates = gates + bias[np.arange(len(gates)) % every]
    for end in range(every, len(values) + 1, every):
        parts: list[Any] = [np.s_[end - every : end, -width:]]
        parts += [np.s_[end - 2 * every : end - every, :width]] * (width < values.shape[1] and end > every)
        own, scores = (np.concatenate([x[part] for part in parts]) for x in (values, gates))
        weights = np.exp(scores - scores.max(axis=0))
        pooled[end - 1] = (own * weights).sum(axis=0) / weights.sum(axis=0)
    return pooled
