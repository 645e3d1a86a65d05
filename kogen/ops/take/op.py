"""Elements from other places of a vector."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from typing import Any

import numpy as np

from kogen.ir.formula import Site, Term
from kogen.ir.graph import Node
from kogen.ir.library import Library
from kogen.ir.meaning import Interpreter
from kogen.ir.schedule import Routine, Schedule
from kogen.ir.scope import Scope
from kogen.ir.terms import AllReduced, GatherTerm
from kogen.ops.core.gather import Gather
from kogen.ops.core.tensor import Tensor, flat, make, natural, positive, refuse


def take(x: Tensor, width: int, first: int = 0, span: int | None = None, repeat: int = 1) -> Tensor:
    """`width` elements, of which the nth is `x[first + n // repeat % span]`. By default the span is not repeated."""
    source, width, repeat = flat(x, "take"), positive(width, "width"), positive(repeat, "repeat")
    span = -(-width // repeat) if span is None else positive(span, "span")
    if natural(first, "first") + span > source.width:
        refuse(f"take reads elements {first} to {first + span - 1}, but the tensor has {source.width}")
    return make(Take(int(first), span, repeat, 0, width), (source,), width)


def concat(*parts: Tensor) -> Tensor:
    """The vectors, end to end."""
    sources = [flat(part, "concat") for part in parts] or refuse("concat takes at least one tensor")
    *starts, width = accumulate((source.width for source in sources), initial=0)
    placed = (make(Take(0, x.width, 1, at, x.width), (x,), width) for x, at in zip(sources, starts, strict=True))
    return reduce(Tensor.__add__, placed)


@dataclass(frozen=True)
class Take(Gather):
    """From element `at` on, `count` of them have the source's `first + n // repeat % span`. The others are zero."""

    first: int
    span: int
    repeat: int
    at: int
    count: int

    name = "take"

    @property
    def wraps(self) -> bool:
        return self.repeat * self.span < self.count

    @property
    def place(self) -> str:
        """Of the nth element, as a schedule spells it."""
        place = f"{self.first}+" if self.first else ""
        place += f"(n-{self.at})" if self.at else "n"
        place += f"/{self.repeat}" if self.repeat > 1 else ""
        place += f"%{self.span}" if self.wraps else ""
        return place if self.span > 1 else str(self.first)

    def meaning(self, node: Node, inputs: Sequence[Any], run: Interpreter) -> Any:
        taken = np.zeros((*inputs[0].shape[:-1], node.width), np.float32)
        places = self.first + np.arange(self.count) // self.repeat % self.span
        taken[..., self.at : self.at + self.count] = inputs[0][..., places]
        return taken

    def polls_links(self, node: Node) -> bool:
        return self.count == node.width

    def term(self, node: Node, scope: Scope) -> Term:
        (source,) = node.inputs
        if (message := source.message) and source not in scope.values:
            return TakenSum(scope.context.links[message.source], source.width, message.delay, message.own, self)
        return TakeTerm(node.width, self.sources(node, scope), self)


@dataclass(frozen=True)
class TakeTerm(GatherTerm):
    take: Take

    takes_staged = True
    kind, template, sites, loads = "take", "ops/take/terms.j2", (Site.OUTPUT, Site.PREFILL_ROW), 1

    @property
    def prefill_libraries(self) -> Sequence[Library]:
        return (Library(23, "ops/take/prefill_take.j2"),)

    @property
    def padded(self) -> bool:
        """Whether some of its elements are zero."""
        return self.take.count < self.width

    def text(self, arguments: Sequence[str]) -> str:
        return f"{self.sources[0].name}[{self.take.place}]"

    def faults(self, routine: Routine, schedule: Schedule) -> Iterable[str]:
        if self.take.first + self.take.span > self.sources[0].width:
            yield f"it waits for elements past the end of {self.sources[0].name}, which nothing writes"


@dataclass(frozen=True)
class TakenSum(AllReduced):
    """Elements of an all-reduce, which their readers take from the link."""

    take: Take

    macro, template, sites, readers = "taken_ranks", "ops/take/terms.j2", (Site.OUTPUT,), "any"

    def text(self, arguments: Sequence[str]) -> str:
        return f"{super().text(arguments)}[{self.take.place}]"

    def faults(self, routine: Routine, schedule: Schedule) -> Iterable[str]:
        if self.take.first + self.take.span > self.width:
            yield f"it waits for elements past the end of {self.link.name}, which no rank sends"
