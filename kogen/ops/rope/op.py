"""Rotary position embedding, which a warp applies to a head."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from kogen.ir.formula import Site, Term
from kogen.ir.graph import Node
from kogen.ir.library import Library
from kogen.ir.meaning import Interpreter
from kogen.ir.op import ORIGINAL_CONTEXT, Array, Onset
from kogen.ir.scope import Scope
from kogen.ir.values import RopeTable
from kogen.ops.core.tensor import Tensor, headed, make, refuse
from kogen.ops.projection.lowering import Fused
from kogen.ops.rope.settings import Rope

_LEADING = Library(49, "ops/rope/leading.j2", {"leading_rope": True})


def rope(x: Tensor, settings: Rope) -> Tensor:
    """Rotate pairs of each head's elements by angles that grow with the position."""
    source = headed(x, "rope")
    if not isinstance(settings, Rope):
        refuse(f"rope takes a kg.Rope, not {settings!r}")
    if why := settings.misfit(source.width):
        refuse(why)
    return make(Rotate(settings), (source,), source.width, source.heads)


def rotated(settings: Rope, x: Array, sign: int = 1) -> Array:
    """`x` is [..., tokens, heads, width]."""
    width = settings.first or x.shape[-1]
    first = width - (settings.last or width)
    table = settings.table(width - first, x.shape[-3])[:, None]
    cos, sin = table[..., 0], sign * table[..., 1]
    low, high = slice(0, width // 2, 1), slice(width // 2, width, 1)
    if settings.pairs == "adjacent":
        low, high = slice(first, width, 2), slice(first + 1, width, 2)
    turned = x.copy()
    turned[..., low] = x[..., low] * cos - x[..., high] * sin
    turned[..., high] = x[..., high] * cos + x[..., low] * sin
    return turned


def table_of(settings: Rope, head_dim: int, scope: Scope) -> RopeTable:
    return scope.memory.rope_table(settings, settings.rotated_width(head_dim))


@dataclass(frozen=True)
class Rotate(Fused):
    rope: Rope

    name = "rope"

    def meaning(self, node: Node, inputs: Sequence[Any], run: Interpreter) -> Any:
        return rotated(self.rope, inputs[0])

    def onsets(self, node: Node) -> Iterable[Onset]:
        return [Onset(ORIGINAL_CONTEXT, self.rope.original_context)] if self.rope.original_context else []

    @property
    def short_context(self) -> int | None:
        return self.rope.short_context

    def term(self, node: Node, scope: Scope) -> Term:
        return Rotation(self.rope, table_of(self.rope, node.width, scope))


@dataclass(frozen=True)
class Rotation(Term):
    rope: Rope
    table: RopeTable

    kind, template, sites = "rope", "ops/rope/terms.j2", (Site.HEAD, Site.PREFILL_HEAD)

    def text(self, arguments: Sequence[str]) -> str:
        return f"rope({arguments[0]}; {self.rope})"

    @property
    def libraries(self) -> Sequence[Library]:
        return (_LEADING,) if self.rope.first else ()

    @property
    def prefill_libraries(self) -> Sequence[Library]:
        return self.libraries
