"""An operator of the model's own whose elements need other elements, or earlier tokens. It is a gather."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

import numpy as np

from kogen.errors import ModelError
from kogen.ir.formula import Site, Term
from kogen.ir.geometry import FLOAT_BYTES, stored_bytes
from kogen.ir.graph import Node
from kogen.ir.library import Library
from kogen.ir.meaning import Interpreter
from kogen.ir.op import Surroundings
from kogen.ir.prefill import LANE_COLUMNS
from kogen.ir.schedule import Routine, Schedule
from kogen.ir.scope import Scope
from kogen.ir.state import HISTORY, History
from kogen.ir.terms import PREFILL_GATHERS, GatherTerm
from kogen.ir.values import Packed, Value
from kogen.ops.core.elementwise import times_one
from kogen.ops.core.gather import Gather
from kogen.ops.core.tensor import Parameter, Tensor, flat, make, plain, positive, refuse, weight_of
from kogen.ops.custom.definition import Custom, Definition, digest
from kogen.ops.projection.lowering import Fused


@dataclass(frozen=True)
class Table:
    """A weight of any shape, for an operator that `kg.row_op` defines."""

    node: Node


def table(weight: Parameter, *shape: int) -> Table:
    """The checkpoint's tensor of this shape. The device holds it in fp32."""
    sizes = tuple(positive(size, "each size of a table") for size in shape) or refuse("a table needs its shape")
    whole = weight_of(plain(weight, "table"), sizes, "table")
    return Table(make(TableLoad(), (), whole.rows, weight=whole).node)


@dataclass(frozen=True)
class TableLoad(Fused):
    name = "table"

    def meaning(self, node: Node, inputs: Sequence[Any], run: Interpreter) -> Any:
        return np.stack(run.weights(node)).reshape(run.model_lanes, *node.own_weight.shape)


def row_op(code: str, earlier: Collection[str] = ()) -> Callable[[Callable[..., Any]], Callable[..., Tensor]]:
    """Turns a NumPy function of whole sequences into an operator. `code` is the C++ for one element of one token.

    Positional parameters take tensors or `kg.table`s, and keyword-only ones take numbers. The result is as wide as the
    first tensor, unless there is a setting called `width`. The kernel keeps the inputs that `earlier` names for every
    position, so that the code can read earlier tokens.
    """

    def define(function: Callable[..., Any]) -> Callable[..., Tensor]:
        definition = Definition.of(function, code, reserved=("column", "position"))
        kept = (earlier,) if isinstance(earlier, str) else tuple(earlier)
        if "width" in definition.inputs:
            refuse(f"`width` is the width of the result of {definition.name}, so it must come after the `*`")
        if unknown := [name for name in kept if name not in definition.inputs]:
            refuse(f"earlier names {unknown[0]!r}, but the inputs are {', '.join(definition.inputs)}")

        @wraps(function)
        def apply(*arguments: Any, **keywords: Any) -> Tensor:
            return _apply(definition, kept, *definition.bind(arguments, keywords))

        return apply

    return define


def _apply(definition: Definition, kept: tuple[str, ...], inputs: Sequence[Any], settings: Any) -> Tensor:
    if weight := next((x for x in inputs if isinstance(x, Parameter)), None):
        refuse(f"{definition.name} needs the shape of {weight!r}; pass kg.table(weight, *shape)")
    nodes = tuple(x.node if isinstance(x, Table) else flat(x, definition.name) for x in inputs)
    tensors = _tensors(nodes) or refuse(f"{definition.name} takes at least one tensor")
    width = positive(getattr(settings, "width", tensors[0].width), "width")
    for name, node in zip(definition.inputs, nodes, strict=True):
        if name in kept and (node not in tensors or node.width != width):
            refuse(f"earlier names {name}, which must be a tensor as wide as the result: {width:,} elements")
    return make(CustomRow(definition, digest(definition.code), settings, kept), nodes, width)


def _tensors(inputs: Sequence[Node]) -> list[Node]:
    return [node for node in inputs if not isinstance(node.op, TableLoad)]


@dataclass(frozen=True)
class CustomRow(Custom, Gather):
    earlier: tuple[str, ...] = ()

    stored, principal = True, True

    def meaning(self, node: Node, inputs: Sequence[Any], run: Interpreter) -> Any:
        shape = (len(run.token_ids), node.width)
        return np.stack([self.definition.evaluate(lane, self.settings, shape) for lane in zip(*inputs, strict=True)])

    def misuse(self, node: Node, around: Surroundings) -> ModelError | None:
        if self.earlier and around.part != "layer":
            return ModelError(f"{node.where}: {self.name} reads earlier tokens, so it belongs inside kg.layers")
        return None

    def with_owner(self, node: Node) -> Node:
        """Prefill writes a region's result over the residual, of which this may still be reading other elements."""
        return times_one(node)

    def stored_inputs(self, node: Node) -> Sequence[Node]:
        return _tensors(node.inputs)

    def term(self, node: Node, scope: Scope) -> Term:
        operands = []
        for name, source in zip(self.definition.inputs, node.inputs, strict=True):
            if isinstance(source.op, TableLoad):
                operands.append(RowOperand(source.width, table=scope.pack_weight(source)))
            else:
                history = scope.history("block_of_column", FLOAT_BYTES * node.width) if name in self.earlier else None
                operands.append(RowOperand(source.width, value=scope.values[source], history=history))
        sources = tuple(operand.value for operand in operands if operand.value)
        identifier, library = self.library({**self.settings._asdict(), "width": node.width}, elementwise=False)
        return CustomRowTerm(node.width, sources, self.name, identifier, tuple(operands), library)


@dataclass(frozen=True)
class RowOperand:
    """A `table`, or a `value` that may have a `history`."""

    width: int
    table: Packed | None = None
    value: Value | None = None
    history: History | None = None


@dataclass(frozen=True)
class CustomRowTerm(GatherTerm):
    name: str
    identifier: str
    operands: tuple[RowOperand, ...]
    library: Library = field(compare=False)

    macro, template, sites = "row", "ops/custom/terms.j2", (Site.OUTPUT, Site.PREFILL_ROW)

    @property
    def kind(self) -> str:
        return self.name

    def text(self, arguments: Sequence[str]) -> str:
        names = (part.name for operand in self.operands for part in (operand.table, operand.value) if part)
        return f"{self.name}({', '.join(names)})"

    @property
    def states(self) -> Sequence[History]:
        return [operand.history for operand in self.operands if operand.history]

    @property
    def libraries(self) -> Sequence[Library]:
        return (Library(94, "ops/custom/table.j2"), Library(95, "ops/custom/row.j2"), self.library)

    @property
    def prefill_libraries(self) -> Sequence[Library]:
        own = (Library(94, "ops/custom/table.j2"), Library(95, "ops/custom/prefill_row.j2"), self.library)
        return (PREFILL_GATHERS, HISTORY, *own)

    @property
    def loads(self) -> int:
        return LANE_COLUMNS * len(self.operands)  # Each element has loads of its own.

    def weight_bytes(self, experts: float) -> float:
        return sum(stored_bytes(operand.table.first) for operand in self.operands if operand.table)

    def faults(self, routine: Routine, schedule: Schedule) -> Iterable[str]:
        for history in self.states:
            yield from history.faults(FLOAT_BYTES * self.width, len(routine.regions))
