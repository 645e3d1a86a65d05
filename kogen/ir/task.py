"""The interface of a task: one step of a routine, which every block of the persistent kernel enters in turn.

Only the methods that make it faster, such as by running beside others, have defaults. So a new kind of task cannot
silently be taken for free, stateless or sound.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from kogen.ir.formula import Formula, Site, find_terms, terms_of
from kogen.ir.library import Library
from kogen.ir.state import State
from kogen.ir.terms import GatherTerm, Received
from kogen.ir.values import Exchange, Value

if TYPE_CHECKING:
    from kogen.ir.clock import Clock
    from kogen.ir.prefill import PrefillPhase
    from kogen.ir.prefill_scope import PrefillScope
    from kogen.ir.schedule import Grid, Routine, Schedule
    from kogen.ir.weight_stream import WeightStream

View = dict[str, Any]


@dataclass(frozen=True)
class Output:
    """A value whose elements the owners of the tiles from `first_tile` on compute.

    If the formula has a second result, that goes through the value's link in place of the first.
    """

    value: Value
    first_tile: int
    formula: Formula


class Reads(NamedTuple):
    """What the checker must know of a task's reads, beyond the terms of its formulas."""

    others: Sequence[Value]  # Awaited outside any formula.
    whole: Sequence[Value]  # Every block that takes part waits for all of these.
    seldom: Sequence[Value]  # Some steps do not wait for these.
    in_parts: bool  # Whether its result can be ready before some block has written its part of an input.


class Writes(NamedTuple):
    """`outputs` are those of its values that are sharded over the blocks in `tiles`. Their formulas are its last."""

    outputs: Sequence[Output]
    tiles: int
    exchanges: Sequence[Exchange]  # Through which its own blocks talk.


class SharedNeeds(NamedTuple):
    """Of a block's shared memory. Tasks take turns with it."""

    workspace_bytes: int
    dot_tiles: int
    reductions: int


class Description(NamedTuple):
    """For a schedule: the `facts` on the task's own line, and the lines below that."""

    template: str
    facts: str
    details: Sequence[str]


class HeadLayout(NamedTuple):
    """The KV heads of each block that has any, and the blocks that have a part of what those heads see."""

    kv_heads: int
    heads_of_blocks: Mapping[int, Collection[int]]
    attending: Collection[int]


class TaskCode(NamedTuple):
    """`template` has the macros `define`, `call` and, if the task starts `early` in its routine, `call_early`.

    Each takes `view`. `define` also takes `kernel`, the values of the kernel's libraries.
    """

    template: str
    view: View
    libraries: Sequence[Library]
    early: bool


@dataclass(frozen=True)
class Task(ABC):
    """With `own_blocks`, it is shared among those as if they were the grid, and the others pass it by."""

    name: str
    own_blocks: range | None = field(default=None, kw_only=True)
    runs_route: bool = field(default=False, kw_only=True)  # The task before it is the route, which runs within it.
    copies_in_flight: int | None = field(default=None, kw_only=True)  # Of its stages, if fewer than the stream's.

    stores_context: ClassVar[bool] = False  # It and the tasks before it run on the rows of a block's context.

    # What it reads, writes and keeps.

    @property
    @abstractmethod
    def values(self) -> Sequence[Value]:
        """Those that it stores."""

    @property
    @abstractmethod
    def formulas(self) -> Sequence[Formula]: ...

    @property
    @abstractmethod
    def reads(self) -> Reads: ...

    @property
    @abstractmethod
    def writes(self) -> Writes: ...

    @property
    @abstractmethod
    def states(self) -> Sequence[State]:
        """The parts of a request's cache that it writes, other than through a term or a value."""

    @property
    @abstractmethod
    def stream(self) -> WeightStream | None:
        """The matrices that the producer warps bring it."""

    @property
    @abstractmethod
    def router(self) -> Router | None:
        """Itself, if it chooses the layer's experts."""

    @property
    def cache_stage_bytes(self) -> int:
        """Of a stage, if the producer warps bring it its cache. Its template then says which stages, and from where."""
        return 0

    def with_cache_stream(self, schedule: Schedule) -> Task:
        """Itself with such stages, if it can take them from this ring."""
        return self

    # What it takes.

    @abstractmethod
    def shared_memory(self, grid: Grid) -> SharedNeeds: ...

    @abstractmethod
    def state_bytes_read(self, position: int, member: int) -> int:
        """By one request at `position`, in the `member`th layer of its routine."""

    @abstractmethod
    def cost(self, clock: Clock, position: int, member: int) -> None:
        """Advances the clock of the busiest block."""

    @abstractmethod
    def most_marks(self, grid: Grid) -> int:
        """That a block makes for a profile, each time that the task runs."""

    @abstractmethod
    def head_layout(self, schedule: Schedule, position: int) -> HeadLayout | None:
        """If it is attention."""

    # How it runs beside others.

    def own_grid(self, grid: Grid) -> Grid:
        return replace(grid, blocks=len(self.own_blocks)) if self.own_blocks else grid

    def blocks(self, schedule: Schedule) -> range:
        """Those that it may keep busy."""
        return self.own_blocks or range(schedule.grid.blocks)

    def on_blocks(self, blocks: range, schedule: Schedule) -> Task | None:
        """Itself with these as its `own_blocks`, if it can move there and needs no more shared memory for that."""
        return None

    def undelayed(self) -> Task:
        """Itself without a delay before its first poll, unless a knob gave it one."""
        return self

    def around_route(self, grid: Grid) -> Task:
        """Itself with `runs_route`, if it has work that need not wait for the route just before it."""
        return self

    def wait_shares(self, position: int, rows: int) -> Mapping[Value, float]:
        """The inputs that only a share of the steps wait for."""
        return {}

    # How it is tuned.

    @property
    @abstractmethod
    def knobs(self) -> Mapping[str, int | str | None]:
        """Its value for each knob that steers it, or None where it has the kernel's. `Scope.knobs_of` gives them."""

    @abstractmethod
    def partial_sums(self, position: int, grid: Grid) -> int:
        """The blocks over which a sum may be split up to `position`. Equal counts give equal bits."""

    # How it is checked, listed and rendered.

    @abstractmethod
    def faults(self, routine: Routine, schedule: Schedule) -> Iterable[str]:
        """For the checker. It must do its own arithmetic, and not call what planned the task."""

    @abstractmethod
    def describe(self, schedule: Schedule) -> Description: ...

    @abstractmethod
    def equations(self) -> list[str]:
        """What it computes, a line for each formula."""

    @abstractmethod
    def code(self, name: str, grid: Grid) -> TaskCode:
        """`name` is its own within the kernel."""

    # How it reads a prompt.

    @abstractmethod
    def prefill_obstacles(self) -> Iterable[str]:
        """What it has that its phases do not follow, in words. With any, prompts go through the decode kernel."""

    def only_rounds(self, value: Value) -> bool:
        """Whether its phases can take the value in rows of bf16, because they would only round it."""
        return False

    @abstractmethod
    def prefill(self, name: str, scope: PrefillScope, only_state: bool) -> Iterable[PrefillPhase]:
        """Its phases. With `only_state`, nothing will read its values."""


@dataclass(frozen=True)
class Router(Task):
    """Every block finds each row's `chosen` of `experts` for itself, and tells its producer warps.

    `value` is only traced: the experts' numbers, then their weights.
    """

    experts: int
    chosen: int
    value: Value

    def distinct(self, rows: int) -> float:
        """How many experts `rows` tokens take in all, if each is as likely as any other."""
        return self.experts * (1 - (1 - self.chosen / self.experts) ** rows) if rows > 1 else self.chosen


def awaited(task: Task) -> list[Value]:
    """All that it reads from exchanges."""
    values = [term.value for term in find_terms(task.formulas, Received)]
    values += (value for term in terms_of(task.formulas) for value in term.awaited)
    return list(dict.fromkeys([*values, *task.reads.others]))


def gathered(task: Task) -> list[Value]:
    """The values of which an element of its results may need any other."""
    return [value for term in terms_of(task.formulas) if isinstance(term, GatherTerm) for value in term.sources]


def own_states(task: Task) -> list[State]:
    """With those of its terms."""
    return [*task.states, *(state for term in terms_of(task.formulas) for state in term.states)]


def all_states(task: Task) -> list[State]:
    """With those of its values too."""
    return [*own_states(task), *(value.recall for value in task.values if value.recall)]


def unfit_terms(formulas: Iterable[Formula], site: Site) -> Iterator[str]:
    """In words, the terms that cannot be evaluated at `site`."""
    return (f"the operator `{term.kind}`" for term in terms_of(formulas) if not term.fits(site))


def field_values(task: Task) -> dict[str, Any]:
    """The arguments with which a subclass makes a variant of the task."""
    return {own.name: getattr(task, own.name) for own in fields(task)}
