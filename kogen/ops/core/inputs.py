"""What a region is given: the token's id, its position, and the residual stream."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn

import numpy as np

from kogen.ir.graph import Node
from kogen.ir.meaning import Interpreter
from kogen.ir.op import Given
from kogen.ir.weights import UNLISTED
from kogen.ops.core.elementwise import times_one
from kogen.ops.projection.lowering import Fused


@dataclass(frozen=True)
class Index(Fused):
    """The integer that each token brings. Only a lookup reads it."""

    of: Literal["tokens", "positions"] = field(metadata=UNLISTED)

    exact = True

    @property
    def name(self) -> str:
        return self.of

    @property
    def given(self) -> Given:
        return self.of

    def meaning(self, node: Node, inputs: Sequence[Any], run: Interpreter) -> Any:
        return run.token_ids if self.of == "tokens" else np.arange(len(run.token_ids))


@dataclass(frozen=True)
class Residual(Fused):
    """The result of the region before."""

    name, shardable = "residual", False

    @property
    def given(self) -> Given:
        return "residual"

    def meaning(self, node: Node, inputs: Sequence[Any], run: Interpreter) -> NoReturn:
        raise LookupError("the residual has no meaning of its own, and must be among the known nodes")

    def varies(self, node: Node, inputs_vary: bool) -> bool:
        return True

    def with_owner(self, node: Node) -> Node:
        return times_one(node)
