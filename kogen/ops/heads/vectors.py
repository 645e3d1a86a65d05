"""The prefill kernel that makes the queries and the cache rows of MLA and of the indexer."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from kogen.ir.formula import Formula
from kogen.ir.library import Library
from kogen.ir.prefill import Accesses, Buffer, PhaseCode, PrefillPhase, Split
from kogen.ir.prefill_scope import PrefillScope
from kogen.ir.state import History
from kogen.ir.task import Task, View
from kogen.ops.heads.cache_rows import CACHE_SPAN
from kogen.ops.heads.formulas import HEADS, prefill_head_view

VECTORS = Library(80, "ops/heads/prefill_vectors.j2", {"cache_span": CACHE_SPAN})


@dataclass(frozen=True)
class Vector:
    """Each of a token's `heads` has a formula for each of its parts, of `widths`.

    They go `to` a buffer, side by side, or to a row of the cache if the token is the last of its group.
    """

    name: str
    formulas: tuple[Formula, ...]
    widths: tuple[int, ...]
    heads: int
    to: Buffer | History


def plan_vectors(task: Task, name: str, vectors: Sequence[Vector], scope: PrefillScope) -> Vectors:
    split = Split(scope.warps, groups=sum(vector.heads for vector in vectors))
    reads = scope.reads([formula for vector in vectors for formula in vector.formulas])
    return Vectors(scope.names.new(f"{name}_vectors"), split, reads, {}, task, tuple(vectors))


@dataclass(frozen=True)
class Vectors(PrefillPhase):
    """A warp makes one head of one token."""

    vectors: tuple[Vector, ...]

    fills_state = True

    def other_accesses(self) -> Accesses:
        return Accesses((), [vector.to for vector in self.vectors if isinstance(vector.to, Buffer)])

    def faults(self, chunk: int) -> Iterable[str]:
        for vector in self.vectors:
            if isinstance(to := vector.to, Buffer):
                span = 1 if to.element == "f32" else CACHE_SPAN
                yield from self.size_faults(to, chunk, vector.heads * -(-sum(vector.widths) // span) * span)

    def facts(self, lanes: int) -> Iterable[str]:
        shapes = (f"{vector.heads}x{'+'.join(map(str, vector.widths))}" for vector in self.vectors)
        return ["template=vectors", f"heads={','.join(shapes)}"]

    def equations(self) -> list[str]:
        parts = ((vector.name, *part) for vector in self.vectors for part in enumerate(vector.formulas))
        return [formula.equation(f"{name}{number} = {{}}") for name, number, formula in parts]

    def code(self, lanes: int) -> PhaseCode:
        bounds = pairwise(accumulate((vector.heads for vector in self.vectors), initial=0))
        views = [self._view(vector, *own) for vector, own in zip(self.vectors, bounds, strict=True)]
        caches = [vector.to for vector in self.vectors if isinstance(vector.to, History)]
        libraries = [*(library for cache in caches for library in cache.libraries), HEADS, VECTORS]
        return PhaseCode("ops/heads/phases.j2", "vectors", {"name": self.name, "vectors": views}, libraries)

    def _view(self, vector: Vector, first: int, end: int) -> View:
        *starts, width = accumulate(vector.widths, initial=0)
        parts = [
            {"first": start, "width": own, **prefill_head_view("head", formula, self.reads, own)}
            for formula, start, own in zip(vector.formulas, starts, vector.widths, strict=True)
        ]
        cached = isinstance(vector.to, History)
        return {"first": first, "end": end, "width": width, "parts": parts, "to": vector.to, "cached": cached}
