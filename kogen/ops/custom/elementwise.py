"""An operator of the model's own that works on single elements. It is fused as `kg.exp` is."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

import numpy as np

from kogen.ir.formula import Site, Term
from kogen.ir.graph import Node
from kogen.ir.library import Library
from kogen.ir.meaning import Interpreter
from kogen.ir.scope import Scope
from kogen.ops.core.tensor import Tensor, broadcast
from kogen.ops.custom.definition import Custom, Definition, digest


def elementwise_op(code: str) -> Callable[[Callable[..., Any]], Callable[..., Tensor]]:
    """Turns a NumPy function into an operator. `code` is the body of a C++ function that does the same for one element.

    Positional parameters take tensors, weights or numbers, and are floats in C++. Keyword-only ones take numbers, and
    are constants there.
    """

    def define(function: Callable[..., Any]) -> Callable[..., Tensor]:
        definition = Definition.of(function, code, reserved=())

        @wraps(function)
        def apply(*arguments: Any, **keywords: Any) -> Tensor:
            operands, settings = definition.bind(arguments, keywords)
            return broadcast(CustomElementwise(definition, digest(definition.code), settings), *operands)

        return apply

    return define


@dataclass(frozen=True)
class CustomElementwise(Custom):
    elementwise, users_own = True, True

    def meaning(self, node: Node, inputs: Sequence[Any], run: Interpreter) -> Any:
        arrays = np.broadcast_arrays(*inputs)
        return self.definition.evaluate(arrays, self.settings, arrays[0].shape)

    def term(self, node: Node, scope: Scope) -> Term:
        return CustomCall(self.name, *self.library(self.settings._asdict(), elementwise=True))


@dataclass(frozen=True)
class CustomCall(Term):
    name: str
    identifier: str
    library: Library = field(compare=False)

    macro, template, sites = "call", "ops/custom/terms.j2", frozenset(Site)

    @property
    def kind(self) -> str:
        return self.name

    @property
    def libraries(self) -> Sequence[Library]:
        return (self.library,)

    @property
    def prefill_libraries(self) -> Sequence[Library]:
        return (self.library,)
