"""The convolution in a projection's formula, and its prefill kernel."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from kogen.ir.formula import Site
from kogen.ir.geometry import FLOAT_BYTES, MAX_ROWS, ceil_div, stored_bytes
from kogen.ir.library import Library
from kogen.ir.prefill import PREFILL_THREADS, Accesses, Buffer, PhaseCode, PrefillPhase, Split
from kogen.ir.prefill_scope import PrefillScope
from kogen.ir.schedule import Routine, Schedule
from kogen.ir.state import Recurrent, State
from kogen.ir.task import Output, Task
from kogen.ir.values import Packed, Value
from kogen.ops.projection.terms import Trailing

_TEMPLATE = "ops/convolution/terms.j2"
_WINDOW = Library(24, "ops/convolution/window.j2")
_THREAD_TOKENS = 16


@dataclass(frozen=True)
class ConvolutionTerm(Trailing):
    """The thread of a column carries its window from row to row."""

    width: int
    taps: int
    filters: Packed
    bias: Packed | None
    state: Recurrent

    kind, template, sites = "convolution", _TEMPLATE, (Site.OUTPUT, Site.PREFILL_ROW)
    carries = True

    def text(self, arguments: Sequence[str]) -> str:
        return f"convolution({', '.join(arguments)}; {self.taps} taps of {self.filters.name})"

    @property
    def states(self) -> Sequence[State]:
        return (self.state,)

    @property
    def libraries(self) -> Sequence[Library]:
        return (_WINDOW, Library(25, "ops/convolution/library.j2"))

    def weight_bytes(self, experts: float) -> float:
        return stored_bytes(self.filters.first)

    def faults(self, routine: Routine, schedule: Schedule) -> Iterable[str]:
        kept = MAX_ROWS + (1 + self.state.snapshots) * (self.taps - 1)
        yield from self.state.faults(FLOAT_BYTES * kept * self.width, routine)

    @classmethod
    def phase(cls, task: Task, name: str, inputs: Sequence[tuple[Output, Buffer]], scope: PrefillScope) -> PrefillPhase:
        parts = tuple(Part(output.formula.find(cls)[0], output.value, buffer) for output, buffer in inputs)
        split = Split(_THREAD_TOKENS, groups=sum(part.groups for part in parts))
        writes = scope.buffers_of(part.value for part in parts)
        return Convolutions(scope.names.new(f"{name}_filters"), split, {}, writes, task, parts)


class Part(NamedTuple):
    term: ConvolutionTerm
    value: Value
    source: Buffer

    @property
    def groups(self) -> int:
        """Of as many columns as a block has threads."""
        return ceil_div(self.term.width, PREFILL_THREADS)


@dataclass(frozen=True)
class Convolutions(PrefillPhase):
    """All those of one task. A thread has one column of a few tokens."""

    parts: tuple[Part, ...]

    fills_state = True

    def other_accesses(self) -> Accesses:
        return Accesses([part.source for part in self.parts], ())

    def faults(self, chunk: int) -> Iterable[str]:
        for part in self.parts:
            yield from self.size_faults(part.source, chunk, part.term.width)

    def facts(self, lanes: int) -> Iterable[str]:
        return ["template=convolutions", f"thread_tokens={self.split.tokens}"]

    def equations(self) -> list[str]:
        return [f"{part.value.name} = {part.term.text([part.source.name])}" for part in self.parts]

    def code(self, lanes: int) -> PhaseCode:
        bounds = pairwise(accumulate((part.groups for part in self.parts), initial=0))
        convolutions = [
            {"term": term, "source": source, "result": self.writes[value], "first_group": first, "end_group": end}
            for (term, value, source), (first, end) in zip(self.parts, bounds, strict=True)
        ]
        own = Library(25, "ops/convolution/prefill_convolution.j2")
        view = {"name": self.name, "split": self.split, "convolutions": convolutions}
        return PhaseCode(_TEMPLATE, "convolutions", view, [*self.parts[0].term.state.libraries, _WINDOW, own])
