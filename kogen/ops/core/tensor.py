"""The values that a model's author handles: activations, names of weights, and ids."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterator
from dataclasses import replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, NoReturn

import numpy as np

from kogen.errors import ModelError
from kogen.ir.graph import MAX_COUNT, MAX_HEADS, MAX_WIDTH, Message, Node
from kogen.ir.op import Op
from kogen.ir.weights import EXPERT, Role, Weight
from kogen.ops.core.elementwise import Elementwise, Number
from kogen.ops.core.inputs import Index
from kogen.ops.core.vectors import Vector

_DSL = tuple(str(Path(__file__).parents[2] / package) + os.sep for package in ("dsl", "ops", "ir"))
LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


def caller(*skipped: str) -> str:
    """`file:line` of the nearest frame outside the DSL, dataclass constructors and the `skipped` files."""
    frame = inspect.currentframe()
    while frame and (frame.f_code.co_filename.startswith((*_DSL, "<string>", *skipped))):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "?"


def refuse(message: str) -> NoReturn:
    raise ModelError(f"{caller()}: {message}")


def positive(value: Any, what: str) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        refuse(f"{what} must be a positive integer, not {value!r}")
    return natural(value, what)


def natural(value: Any, what: str) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 0:
        refuse(f"{what} must be an integer from 0, not {value!r}")
    if int(value) > MAX_COUNT:
        refuse(f"{what} is above the limit of {MAX_COUNT:,}")
    return int(value)


def make(
    op: Op,
    inputs: tuple[Node, ...],
    width: int,
    heads: int = 0,
    weight: Weight | None = None,
    message: Message | None = None,
) -> Tensor:
    """A new node, placed at the line of the model that asks for it."""
    if heads > MAX_HEADS:
        refuse(f"{op.name} gives {heads:,} heads, and the limit is {MAX_HEADS:,}")
    if (elements := width * (heads or 1)) > MAX_WIDTH:
        refuse(f"{op.name} gives {elements:,} elements a token, and the limit is {MAX_WIDTH:,}")
    choices, of_expert = max((source.choices for source in inputs), default=0), bool(weight and weight.experts)
    if choices and not (op.elementwise or of_expert):
        refuse(
            f"{op.name} cannot take an expert's tensor; an expert has element-wise work and kg.linear with its own "
            "weights"
        )
    if choices and op.elementwise and any(not x.choices and x.op.literal is None for x in inputs):
        refuse("an expert's tensor meets only that expert's tensors and weights, and numbers")
    if of_expert:
        choices = inputs[-1].width // 2
    return Tensor(Node(op, inputs, width, heads, weight, message, caller(), choices))


class Expert:
    """Any of a token's experts. It indexes weights: `w.experts[expert].up_proj.weight`, or `w.stacked[expert]`."""

    def __init__(self, route: Node) -> None:
        self.route = route


class Parameter:
    """The name of a checkpoint tensor, spelt as a path: `w.model.layers[3].mlp.up_proj.weight`."""

    def __init__(self, *names: str, model_lanes: int = 0, route: Node | None = None) -> None:
        self._names, self._model_lanes, self._route = names or ("",), model_lanes, route

    def __getattr__(self, part: str) -> Parameter:
        if part.startswith("__"):
            raise AttributeError(part)
        return self[part]

    def __getitem__(self, part: int | str | Expert) -> Parameter:
        route = self._route
        if isinstance(part, Expert):
            if route or self._model_lanes:
                refuse("a weight is indexed by one expert, and cannot be a lane's own as well")
            route, part = part.route, EXPERT
        if not isinstance(part, Integral | str):
            refuse(f"index a weight's name with a number or a string, not {part!r}; kg.split cuts a result")
        names = (f"{name}.{part}" if name else str(part) for name in self._names)
        return Parameter(*names, model_lanes=self._model_lanes, route=route)

    def __iter__(self) -> Iterator[Parameter]:
        refuse("weights have no known count; loop with kg.layers and index them by the layer's number")

    def __repr__(self) -> str:
        return f"Parameter({self._names[0]})"


def names_of(parameter: Any) -> tuple[str, ...]:
    if not isinstance(parameter, Parameter):
        refuse(f"expected a weight such as w.mlp.up_proj.weight, not {parameter!r}")
    return parameter._names


def weight_of(parameter: Parameter, shape: tuple[int, ...], role: Role, transposed: bool = False) -> Weight:
    weight = Weight(names_of(parameter), shape, role, 0, 0, transposed, parameter._model_lanes)
    weight = replace(weight, stop=weight.all_rows)
    if not parameter._route:
        return weight
    names = tuple(name.removesuffix(f".{EXPERT}") for name in weight.names)
    return replace(weight, names=names, experts=parameter._route.inputs[0].width)


def route_of(parameter: Parameter) -> tuple[Node, ...]:
    """The further inputs of a node that has this weight."""
    return (parameter._route,) if parameter._route else ()


def plain(parameter: Parameter, operator: str) -> Parameter:
    if isinstance(parameter, Parameter) and parameter._route:
        refuse(f"{operator} cannot take an expert's weight")
    return parameter


class Ids:
    """The integer that each token brings: its id or its position. `kg.embedding` and `kg.hashed` take it."""

    def __init__(self, kind: Literal["tokens", "positions"]) -> None:
        self.node = Node(Index(kind), (), 0)


class Tensor:
    """An activation: one vector a token, possibly split into heads. Arithmetic on it is element-wise."""

    __array_ufunc__ = None  # NumPy scalars defer to the reflected operators below.

    def __init__(self, node: Node) -> None:
        self.node = node

    @property
    def width(self) -> int:
        """The length of the last axis."""
        return self.node.width or 1

    def __add__(self, other: Operand) -> Tensor:
        return elementwise("add", self, other)

    def __radd__(self, other: Operand) -> Tensor:
        return elementwise("add", other, self)

    def __sub__(self, other: Operand) -> Tensor:
        return elementwise("sub", self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return elementwise("sub", other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return elementwise("mul", self, other)

    def __rmul__(self, other: Operand) -> Tensor:
        return elementwise("mul", other, self)

    def __truediv__(self, other: Operand) -> Tensor:
        return elementwise("div", self, other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return elementwise("div", other, self)

    def __neg__(self) -> Tensor:
        return elementwise("neg", self)

    def __abs__(self) -> Tensor:
        return elementwise("abs", self)

    def __gt__(self, other: Operand) -> Tensor:
        return elementwise("greater", self, other)

    def __lt__(self, other: Operand) -> Tensor:
        return elementwise("greater", other, self)

    def __pow__(self, exponent: int) -> Tensor:
        if positive(exponent, "an exponent (for others use kg.sqrt, kg.rsqrt, kg.exp and kg.log)") == 1:
            return self
        root = self ** (exponent // 2)
        return root * root * self if exponent % 2 else root * root

    def __eq__(self, other: object) -> NoReturn:
        refuse("tensors compare with < and > only")

    def __bool__(self) -> NoReturn:
        refuse("a tensor has no value while the model is traced; choose between values with kg.where")

    def __repr__(self) -> str:
        return f"Tensor({self.node.shape})"


Operand = Tensor | Parameter | float


def node_of(x: Any, operator: str) -> Node:
    if not isinstance(x, Tensor):
        refuse(f"{operator} takes a tensor, not {x!r}")
    return x.node


def flat(x: Any, operator: str) -> Node:
    node = node_of(x, operator)
    if node.heads or not node.width:
        refuse(f"{operator} takes one vector a token, not {node.shape}; kg.attention and kg.join_heads join heads")
    return node


def headed(x: Any, operator: str) -> Node:
    node = node_of(x, operator)
    if not node.heads or not node.width:
        refuse(f"{operator} takes a tensor split into heads, not {node.shape}; call kg.heads first")
    return node


def vector_node(parameter: Parameter, like: Node, role: Literal["gain", "bias"]) -> Node:
    names = names_of(parameter)
    if not like.width:
        refuse(f"{names[0]} meets one number a row, so its length is unknown; use kg.vector(weight, like=tensor)")
    return make(Vector(), route_of(parameter), like.width, like.heads, weight_of(parameter, (like.width,), role)).node


def elementwise(function: str, *operands: Operand) -> Tensor:
    return broadcast(Elementwise(function), *operands)


def broadcast(op: Op, *operands: Operand) -> Tensor:
    """Apply `op` to each element. Numbers and reductions broadcast; a weight is a vector as long as the last axis."""
    tensors = [operand.node for operand in operands if isinstance(operand, Tensor)]
    if not tensors:
        refuse(f"{op.name} needs at least one tensor; kg.vector turns a weight into one")
    widest = max(tensors, key=lambda node: node.width)
    for node in tensors:
        if node.heads != widest.heads or node.width not in (0, widest.width):
            refuse(f"{op.name} of shapes {' and '.join(tensor.shape for tensor in tensors)}: they must be equal")
    inputs = []
    for operand in operands:
        if isinstance(operand, Tensor):
            inputs.append(operand.node)
        elif isinstance(operand, Parameter):
            inputs.append(vector_node(operand, widest, "gain" if op == Elementwise("mul") else "bias"))
        elif isinstance(operand, Real) and abs(float(operand)) <= LARGEST_FLOAT32:
            inputs.append(make(Number(float(operand)), (), 0).node)
        else:
            refuse(f"{op.name} takes tensors, weights and finite 32-bit numbers, not {operand!r}")
    return make(op, tuple(inputs), widest.width, widest.heads)
