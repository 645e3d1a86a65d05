"""The operator."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kogen.errors import ModelError
from kogen.ir.geometry import SET_ROWS
from kogen.ir.graph import Node
from kogen.ir.meaning import Interpreter
from kogen.ir.op import INDEXER, Array, Choice, Onset, Surroundings
from kogen.ir.scope import Cut, Scope
from kogen.ir.task import Task
from kogen.ops.core.tensor import Tensor, flat, headed, make, positive, refuse
from kogen.ops.heads.attending import MOST_SHARERS, Attending
from kogen.ops.heads.cache_rows import cache_rows, whole_groups
from kogen.ops.heads.formulas import head_formula
from kogen.ops.heads.op import OnHeads, heads
from kogen.ops.heads.sharing import provide, share
from kogen.ops.indexer.phases import TALLY_BINS, TALLY_ROUNDS
from kogen.ops.indexer.task import IndexerTask

MAX_INDEXER_SIZE, MAX_CHOSEN = 256, 1 << 16


def select(q: Tensor, weights: Tensor, key: Tensor, every: int, count: int, shared_as: str | None = None) -> Tensor:
    """The `count` best of the whole groups of `every` tokens so far, the first among equals, for `latent_attention`.

    A group has the `key` of its last token. Its score is the sum over the heads of `weights * relu(q . key)`.
    Later layers may give `shared_as` to their `latent_attention` as `chosen`.
    """
    query, own, shares = headed(q, "select"), headed(key, "select"), flat(weights, "select")
    if (own.heads, own.width, shares.width) != (1, query.width, query.heads):
        refuse(f"select by {query.shape} takes a weight a head and one key, not {shares.shape} and {own.shape}")
    if max(query.heads, query.width) > MAX_INDEXER_SIZE or positive(count, "count") > MAX_CHOSEN:
        refuse(f"select takes up to {MAX_INDEXER_SIZE} heads of {MAX_INDEXER_SIZE}, and chooses up to {MAX_CHOSEN:,}")
    op = Indexer(int(count), positive(every, "every"), shared_as)
    return share(make(op, (query, heads(weights, query.heads).node, own), int(count)), shared_as)


@dataclass(frozen=True)
class Indexer(OnHeads):
    """Its result has the numbers of the groups, lowest first, and then -1 while there are too few."""

    count: int
    every: int
    shared_as: str | None = None

    name, shardable, exact = "select", False, True

    def meaning(self, node: Node, inputs: Sequence[Any], run: Interpreter) -> Any:
        chosen = run.forced[node] if node in run.forced else self._choose(inputs)
        if self.shared_as:
            run.shared[self.shared_as] = chosen
        return chosen

    def _choose(self, inputs: Sequence[Array]) -> Array:
        scores = np.pad(self._scores(*inputs), ((0, 0), (0, 0), (0, self.count)), constant_values=-np.inf)
        best = np.sort(np.argsort(-scores, axis=-1, kind="stable")[..., : self.count], axis=-1)
        return np.where(np.take_along_axis(scores, best, axis=-1) == -np.inf, -1, best).astype(np.float32)

    def _scores(self, q: Array, weights: Array, key: Array) -> Array:
        """[lanes, tokens, groups + 1]. Those that are not whole, as the last never is, have minus infinity."""
        keys = key[:, self.every - 1 :: self.every, 0]
        scores = np.einsum("lth,lthg->ltg", weights[:, :, 0], np.maximum(q @ keys.swapaxes(1, 2)[:, None], 0))
        scores = np.where(whole_groups(q.shape[1], self.every), scores, np.float32("-inf"))
        return np.pad(scores, ((0, 0), (0, 0), (0, 1)), constant_values=-np.inf)

    def misuse(self, node: Node, around: Surroundings) -> ModelError | None:
        others = [user for user in around.users[node] if not isinstance(user.op, Attending)]
        if others or node is around.result:
            where = others[0].where if others else node.where
            return ModelError(f"{where}: the result of kg.select serves only as `chosen` in kg.latent_attention")
        return None

    def choice(self, node: Node) -> Choice:
        return Choice(node, 0, lambda evaluate: self._scores(*map(evaluate, node.inputs)))

    def onsets(self, node: Node) -> Iterable[Onset]:
        return [Onset(INDEXER, self.count, self.every)]

    def sensitive_inputs(self, node: Node) -> Sequence[Node]:
        _, weights, _ = node.inputs
        return (weights,)

    def axis_inputs(self, node: Node) -> Sequence[Node]:
        return ()

    def lower(self, cuts: Sequence[Cut], scope: Scope) -> Task:
        node, scorers = cuts[0].node, min(scope.grid.blocks, MOST_SHARERS)
        query = node.inputs[0]
        task = IndexerTask(
            name=scope.task_names.new("select"),
            heads=query.heads,
            head_dim=query.width,
            sources=tuple(head_formula(source, scope) for source in node.inputs),
            value=scope.store(node, "chosen"),
            scorers=scorers,
            tallies=scope.private_exchange("tallies", scope.grid.rows * TALLY_ROUNDS * scorers * TALLY_BINS * 2),
            keys=cache_rows(query.width, scope, self.every),
            scores=scope.scratch(4 * SET_ROWS, self.every),
        )
        return provide(task, self.shared_as, scope)
