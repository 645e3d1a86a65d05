"""The operator, and how it cuts its state into units."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kogen.errors import ScheduleError
from kogen.ir.geometry import ALIGNMENT, FLOAT_BYTES, MAX_ROWS, ceil_div
from kogen.ir.graph import Node
from kogen.ir.meaning import Interpreter
from kogen.ir.op import Array
from kogen.ir.scope import Cut, Scope
from kogen.ir.state import SnapshotPlace
from kogen.ir.task import Task
from kogen.ops.core.tensor import Tensor, headed, make, node_of, refuse
from kogen.ops.heads.formulas import head_formula
from kogen.ops.heads.joining import ByWarps
from kogen.ops.heads.storing import HeadSource
from kogen.ops.recurrence.task import PARTS, RecurrenceTask
from kogen.ops.rope.op import Rotation

MAX_HEAD = 512
_MATRIX_REGISTERS = 32  # Of a lane. More would leave the warps of most models fewer units than there are warps.


def recurrence(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, strength: Tensor, delta: bool = True, skip: Tensor | None = None
) -> Tensor:
    """A gated linear recurrence, with the heads joined again. Each head of `v` has a matrix S, which starts at zero.

    For each token, S = exp(log_decay) * S + outer(k, strength * v), and the result is q @ S + skip * v. With the
    `delta` rule, what the decayed S already recalls for k is first taken from v.

    Consecutive heads of `v` share a head of `q` and `k`. The others have one number for each head of `v`, but
    `log_decay` may also have one for each element of a key.
    """
    query, key, value = (headed(x, "recurrence") for x in (q, k, v))
    if query.shape != key.shape or value.heads % key.heads:
        refuse(
            f"recurrence of q {query.shape}, k {key.shape} and v {value.shape}: q and k must be alike, and v needs a "
            "multiple of their heads"
        )
    if max(key.width, value.width) > MAX_HEAD:
        refuse(f"recurrence takes heads of up to {MAX_HEAD} elements, not {max(key.width, value.width):,}")
    given = {"log_decay": log_decay, "strength": strength} | ({} if skip is None else {"skip": skip})
    gates = {name: node_of(x, "recurrence") for name, x in given.items()}
    for name, gate in gates.items():
        if gate.heads != value.heads or gate.width not in (0, 1, key.width if name == "log_decay" else 1):
            refuse(f"{name} is {gate.shape}, but needs a number for each of {value.heads} heads; call kg.heads(x, 1)")
    return make(Recurrence(bool(delta)), (query, key, value, *gates.values()), value.heads * value.width)


@dataclass(frozen=True)
class Recurrence(ByWarps):
    """Its inputs are those of `PARTS`, perhaps without the last."""

    delta: bool

    name, principal = "recurrence", True

    def meaning(self, node: Node, inputs: Sequence[Any], run: Interpreter) -> Any:
        return np.stack([self._recur(*lane) for lane in zip(*inputs, strict=True)])

    def _recur(
        self, q: Array, k: Array, v: Array, log_decay: Array, strength: Array, skip: Array | None = None
    ) -> Array:
        count, heads, width = v.shape
        q, k = (np.repeat(x, heads // k.shape[1], axis=1) for x in (q, k))
        state, results = np.zeros((heads, k.shape[2], width), np.float32), np.empty_like(v)
        for token in range(count):
            state *= np.exp(log_decay[token])[..., None]
            recalled = np.einsum("hk,hkv->hv", k[token], state) if self.delta else 0
            state += k[token][..., None] * (strength[token] * (v[token] - recalled))[:, None]
            results[token] = np.einsum("hk,hkv->hv", q[token], state)
        return (results if skip is None else results + skip * v).reshape(count, -1)

    def sensitive_inputs(self, node: Node) -> Sequence[Node]:
        """An error in a gate lasts as long as the state, and the gates' matrices are small."""
        return node.inputs[3:]

    def lower(self, cuts: Sequence[Cut], scope: Scope) -> Task:
        node, lanes = cuts[0].node, scope.grid.lanes
        sources = tuple(
            HeadSource(name, head_formula(x, scope), x.heads, x.width or 1)
            for name, x in zip(PARTS, node.inputs, strict=False)
        )
        query, key, value, decay = sources[:4]
        if any(term.rope.pairs == "halves" for x in (query, key, decay) for term in x.formula.find(Rotation)):
            raise ScheduleError(f"{node.where}: a recurrence's queries and keys can be rotated only in adjacent pairs")

        lane_rows = 2 * ceil_div(key.width, 2 * lanes)
        columns = 1 << (_MATRIX_REGISTERS // lane_rows).bit_length() - 1
        matrix, entry = columns * lane_rows, lane_rows * (2 if decay.width > 1 else 1) + 1
        unit_bytes = ALIGNMENT + FLOAT_BYTES * lanes * ((1 + scope.snapshots) * matrix + MAX_ROWS * entry)
        snapshot_bytes = FLOAT_BYTES * lanes * matrix
        place = SnapshotPlace(unit_bytes, unit_bytes - scope.snapshots * snapshot_bytes, snapshot_bytes)
        layer_bytes = value.heads * ceil_div(value.width, columns) * unit_bytes
        state = scope.recurrent("matrices logged f32", "unit", layer_bytes, place)
        name, result = scope.task_names.new(self.name), scope.store(node, "recalled")
        return RecurrenceTask(name, sources, result, self.delta, columns, unit_bytes, state)
