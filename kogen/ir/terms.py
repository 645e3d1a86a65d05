"""The terms that move data, and that the scheduler and the checker therefore know."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal

from kogen.ir.formula import Site, Term
from kogen.ir.geometry import stored_bytes
from kogen.ir.library import Library
from kogen.ir.values import Link, Packed, Value
from kogen.target.schema import Costs

_TEMPLATE = "core/terms.j2"


@dataclass(frozen=True)
class Received(Term):
    """A value that is read from its exchange."""

    value: Value

    kind, template, sites, loads = "received", _TEMPLATE, frozenset(Site), 1

    def text(self, arguments: Sequence[str]) -> str:
        return self.value.name

    @property
    def awaited(self) -> Sequence[Value]:
        return (self.value,)


@dataclass(frozen=True)
class Kept(Term):
    """An element that the same block made, and that is read from its own copy without a wait."""

    value: Value

    kind, template, sites, loads = "kept", _TEMPLATE, (Site.OUTPUT, Site.PREFILL_ROW), 1

    def text(self, arguments: Sequence[str]) -> str:
        return self.value.name


@dataclass(frozen=True)
class AllReduced(Term):
    """An all-reduce: the sum, in the ranks' order, of the `width` elements that each sent `delay` regions earlier.

    An `optional` one is zero where that would be before the first layer.
    """

    link: Link
    width: int
    delay: int
    own: bool
    optional: bool = field(default=False, kw_only=True)

    kind, template = "ranks", _TEMPLATE
    sites: ClassVar[Collection[Site]] = (Site.OUTPUT, Site.PREFILL_ROW)
    # The blocks that poll an element: its owner, any whose work every block of the task then awaits, or just any.
    readers: ClassVar[Literal["owner", "awaited", "any"]] = "owner"

    def text(self, arguments: Sequence[str]) -> str:
        delay = f", -{self.delay}" if self.delay else ""
        return f"{'all' if self.own else 'other'}_ranks({self.link.name}{delay}{', or 0' if self.optional else ''})"

    def is_absent_in(self, region: int) -> bool:
        return self.optional and region <= self.delay


@dataclass(frozen=True)
class DelayedSum(AllReduced):
    """One with a delay, whose words have nearly always come before its task begins."""

    loads_ahead = True

    @property
    def ahead_type(self) -> str:
        return "RankParts<u32>"


@dataclass(frozen=True)
class VectorLoad(Term):
    """A weight with an element for each column."""

    packed: Packed

    kind, template, sites, loads = "vector", _TEMPLATE, frozenset(Site), 1
    loads_ahead = True

    def text(self, arguments: Sequence[str]) -> str:
        return self.packed.name

    def weight_bytes(self, experts: float) -> float:
        return stored_bytes(self.packed.first)


GATHERS = Library(20, "core/gathers.j2")
PREFILL_GATHERS = Library(9, "core/prefill/gathers.j2")


@dataclass(frozen=True)
class GatherTerm(Term):
    """An element of a vector of `width`, made from any elements of the `sources`, or from earlier tokens.

    Unless it has a state, prefill can take its code and libraries for the decode kernel as they are.
    """

    width: int
    sources: tuple[Value, ...]

    sites: ClassVar[Collection[Site]] = (Site.OUTPUT,)
    takes_staged: ClassVar[bool] = False  # Whether its macro can read a source that a map has put in shared memory.

    @property
    def awaited(self) -> Sequence[Value]:
        return self.sources

    @property
    def libraries(self) -> Sequence[Library]:
        return (GATHERS,)

    @property
    def by_element(self) -> bool:
        return not self.states

    @property
    def prefill_libraries(self) -> Sequence[Library]:
        own = (*self.libraries, *(library for state in self.states for library in state.libraries))
        return (replace(PREFILL_GATHERS, values={"decode_forms": True}), *(one for one in own if one != GATHERS))

    def cycles(self, costs: Costs) -> float:
        """What its arithmetic takes, once its inputs have come."""
        return 0
