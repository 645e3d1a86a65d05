"""The prefill kernel that makes heads and stores them side by side."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from kogen.ir.formula import Formula
from kogen.ir.prefill import Accesses, Buffer, PhaseCode, PrefillPhase, Split
from kogen.ir.prefill_scope import PrefillScope
from kogen.ir.task import Task
from kogen.ops.heads.formulas import HEADS, prefill_head_view


@dataclass(frozen=True)
class HeadSource:
    """The formula of each of `heads` heads of `width`."""

    name: str
    formula: Formula
    heads: int
    width: int

    @property
    def equation(self) -> str:
        return self.formula.equation(f"{self.name} = {{}}")


def plan_stored_heads(
    task: Task, name: str, sources: Sequence[HeadSource], buffers: Sequence[Buffer], scope: PrefillScope
) -> StoredHeads:
    split, reads = Split(scope.warps, groups=sum(source.heads for source in sources)), scope.reads(task.formulas)
    return StoredHeads(scope.names.new(name), split, reads, {}, task, tuple(sources), tuple(buffers))


@dataclass(frozen=True)
class StoredHeads(PrefillPhase):
    """A warp makes one head of one token. Each of the `sources` has one of the `buffers`."""

    sources: tuple[HeadSource, ...]
    buffers: tuple[Buffer, ...]

    def other_accesses(self) -> Accesses:
        return Accesses((), self.buffers)

    def faults(self, chunk: int) -> Iterable[str]:
        for source, buffer in zip(self.sources, self.buffers, strict=True):
            yield from self.size_faults(buffer, chunk, source.heads * source.width)

    def facts(self, lanes: int) -> Iterable[str]:
        return ["template=joining", "heads=" + ",".join(f"{source.heads}x{source.width}" for source in self.sources)]

    def equations(self) -> list[str]:
        return [source.equation for source in self.sources]

    def code(self, lanes: int) -> PhaseCode:
        bounds = pairwise(accumulate((source.heads for source in self.sources), initial=0))
        sources = [
            {"first": first, "end": end, "width": source.width, "buffer": buffer}
            | prefill_head_view("head", source.formula, self.reads, source.width)
            for source, buffer, (first, end) in zip(self.sources, self.buffers, bounds, strict=True)
        ]
        return PhaseCode("ops/heads/joining.j2", "prefill", {"name": self.name, "sources": sources}, [HEADS])
