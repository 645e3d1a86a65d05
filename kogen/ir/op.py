"""The interface of an operator: its traits, its NumPy meaning, its sharding rule and its lowering."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kogen.errors import ModelError, ScheduleError
from kogen.ir.formula import Term
from kogen.ir.graph import Node
from kogen.ir.weights import Share

if TYPE_CHECKING:
    from kogen.ir.meaning import Interpreter
    from kogen.ir.scope import Cut, Scope
    from kogen.ir.task import Task

Array = NDArray[np.float32]
Given = Literal["tokens", "positions", "residual", "recalled"]


class Kind(Enum):
    """Where an operator can be computed, which decides what the fusion pass does with it."""

    POINTWISE = auto()  # Wherever its inputs are at hand: it needs the same element of each, or the same head.
    ROW = auto()  # By each reader of a whole row, after the exchange.
    PRODUCT = auto()  # By the block that streams the weights of an element.
    GATHER = auto()  # By the block that owns an element, from any elements of stored inputs.
    ALL_REDUCE = auto()  # By the block that owns an element, from the same element in other ranks.
    TASK = auto()  # By a task of its own.

    @property
    def owned(self) -> bool:
        """Whether only the block that owns an element has it."""
        return self in (Kind.PRODUCT, Kind.GATHER, Kind.ALL_REDUCE)

    @property
    def streams_weights(self) -> bool:
        return self is Kind.PRODUCT

    @property
    def reads_other_elements(self) -> bool:
        return self not in (Kind.POINTWISE, Kind.ALL_REDUCE)


class HeadShape(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int


class Choice(NamedTuple):
    """A choice among `experts`, or among positions if that is 0. `chooser` is the node that makes it.

    `scores` takes a function that evaluates a node, and gives what the choice goes by.
    """

    chooser: Node
    experts: int
    scores: Callable[[Callable[[Node], Array]], Array]


class Onset(NamedTuple):
    """A setting that first changes a result after `value` times `tokens_each` tokens."""

    name: str
    value: int
    tokens_each: int = 1


# The names of onsets that a checkpoint's settings may also give.
WINDOW, COMPRESSION, INDEXER = "the window", "the compression ratio", "the indexer's top-k"
ORIGINAL_CONTEXT = "RoPE's original context"


TANH_BENDS = 0.5  # From here on, tanh is 8% or more from a straight line, so a soft cap counts as reached.


class Bound(NamedTuple):
    """A clamp or a soft cap at `value`, and whether any element `reached` it."""

    value: float
    reached: bool


@dataclass(frozen=True)
class Surroundings:
    """What an operator may need to know of its region, to say whether it belongs there."""

    part: Literal["prologue", "layer", "epilogue"]
    result: Node
    users: Mapping[Node, Sequence[Node]]
    routes: Sequence[Node]
    outside_routes: Collection[Node]  # The nodes that reach the result other than through a route.

    def outside_layers(self, node: Node, operator: str) -> ModelError | None:
        """The error for an operator that only a layer can have."""
        return None if self.part == "layer" else ModelError(f"{node.where}: {operator} belongs inside kg.layers")


@dataclass(frozen=True)
class Op(ABC):
    """An operator with its settings, which are the fields of a frozen dataclass. The schedule lists them all.

    The defaults are those of work on single elements.
    """

    kind: ClassVar[Kind] = Kind.POINTWISE
    elementwise: ClassVar[bool] = False  # It also commutes with cutting its inputs, and works on an expert's tensors.
    leaf: ClassVar[bool] = False  # Its term takes no arguments, whatever inputs its node has.
    stored: ClassVar[bool] = False  # It costs too much to be computed twice, so its result is always stored.
    shardable: ClassVar[bool] = True  # Otherwise every rank computes all of it.
    falls_away_in_shards: ClassVar[bool] = False  # Ranks that share its axis do without it.
    gathers_shards: ClassVar[bool] = False  # It reads a whole row, and `shard` can gather that from the ranks.
    joins_lanes: ClassVar[bool] = False  # Its result is every lane's input, end to end.
    routes: ClassVar[bool] = False  # Its result is the numbers of a token's experts, and then their weights.
    exact: ClassVar[bool] = False  # Its result has whole numbers, which no storage type rounds.
    principal: ClassVar[bool] = False  # `kogen verify` names a task's wrong value after it.
    users_own: ClassVar[bool] = False  # A model's file defines it, so `kogen verify` names it wherever it is fused.

    @property
    @abstractmethod
    def name(self) -> str:
        """As messages and schedules spell it."""

    @property
    def given(self) -> Given | None:
        """What it stands for, if its value comes from outside its region."""
        return None

    @property
    def literal(self) -> float | None:
        """Its value, if it is a constant."""
        return None

    @property
    def adds(self) -> bool:
        """Whether its result is the sum of its two inputs."""
        return False

    # What it means.

    @abstractmethod
    def meaning(self, node: Node, inputs: Sequence[Any], run: Interpreter) -> Any:
        """Its result in NumPy, for a whole sequence. Values are [lanes, tokens, ...]."""

    def misuse(self, node: Node, around: Surroundings) -> ModelError | None:
        """The error for a node that does not belong where it is."""
        return None

    def choice(self, node: Node) -> Choice | None:
        """If its result is a choice by scores, which a rounding may settle either way."""
        return None

    def onsets(self, node: Node) -> Iterable[Onset]:
        """The settings that only a long enough sequence tests."""
        return ()

    @property
    def short_context(self) -> int | None:
        """If a longer context than this changes its result at every position, the early ones too."""
        return None

    def bounds(self, node: Node, values: Mapping[Node, Array]) -> Iterable[Bound]:
        """The settings that only large enough values test."""
        return ()

    def sensitive_inputs(self, node: Node) -> Sequence[Node]:
        """Those that rate or choose. The matrices that make them are not quantised unasked."""
        return ()

    def input_by_group(self, node: Node, groups: str) -> Node:
        """For a matrix that is held `by_group`: its input in that order. The tensor `groups` has each column's."""
        raise ScheduleError(f"{node.where}: {self.name} cannot take a matrix with act-order")

    def head_shape(self, node: Node) -> HeadShape | None:
        """If it is attention."""
        return None

    # How it is sharded.

    def axis_inputs(self, node: Node) -> Sequence[Node]:
        """The inputs of which a rank needs only the share that it has of the result."""
        return node.inputs

    def reads_parts(self, node: Node) -> bool:
        """Whether a block reads only some heads, groups or elements of its input. No share may cut through those."""
        return False

    def varies(self, node: Node, inputs_vary: bool) -> bool:
        """Whether its value may differ between a model's lanes."""
        return inputs_vary or bool(node.weight and node.weight.varies)

    def shard(self, node: Node, share: Share | None, input_share: Share | None, port: int) -> Node:
        """What each rank computes in its place. `node` already has each rank's inputs.

        A share counts heads if the node has them, and otherwise elements. `port` is free for an all-reduce.
        """
        if not share:
            return node
        if node.heads:
            return replace(node, heads=share.size)
        return replace(node, width=share.size, weight=node.weight and replace(node.weight, row_share=share))

    def shard_and_gather(self, node: Node, share: Share, port: int) -> Node:
        """For a product that every rank needs whole: the same result, of which each rank computes only a share."""
        return node

    # How it is fused and lowered.

    def with_owner(self, node: Node) -> Node:
        """An equal node of which one block makes each element, as the result of a region or a message needs."""
        return node

    def common_form(self) -> Op:
        """Without the settings in which layers may differ and still share their code."""
        return self

    def stored_inputs(self, node: Node) -> Sequence[Node]:
        """The nodes that it reads from exchanges, and that earlier tasks must therefore store."""
        return ()

    def polls_links(self, node: Node) -> bool:
        """Whether its term can take a stored input that is an all-reduce from the link, so that none need store it."""
        return False

    def swept_inputs(self, node: Node) -> Sequence[Node]:
        """The nodes that every block of its task computes for itself, over the whole row."""
        return ()

    def term(self, node: Node, scope: Scope) -> Term:
        """What stands for it in a formula."""
        raise ScheduleError(f"{node.where}: {self.name} cannot be fused into a formula")

    @abstractmethod
    def lower(self, cuts: Sequence[Cut], scope: Scope) -> Task:
        """The task that stores the `cuts`, of which the first is a node of this operator."""
