"""The formula of one head, and the finished values that templates/ops/heads/head.j2 lays out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from kogen.errors import ScheduleError
from kogen.ir.formula import Formula, Site
from kogen.ir.graph import Node
from kogen.ir.library import Library
from kogen.ir.prefill import Buffers
from kogen.ir.scope import Scope
from kogen.ir.task import View, unfit_terms
from kogen.ir.terms import Received, VectorLoad
from kogen.ops.rope.op import Rotation
from kogen.render.formulas import print_formula

HEADS = Library(50, "ops/heads/library.j2")
MARKS_FOR_A_HEAD = 16
_QUAD_WIDTH = 256  # A multiple of this gives every lane of any warp whole quads.


def head_formula(root: Node, scope: Scope) -> Formula:
    formula = scope.builder().finish([root])
    if len({term.rope.pairs for term in formula.find(Rotation)}) > 1:
        raise ScheduleError(f"{root.where}: one tensor is rotated both in halves and in adjacent pairs; choose one")
    if len({term.rope.first for term in formula.find(Rotation) if term.rope.pairs == "halves"}) > 1:
        raise ScheduleError(f"{root.where}: one tensor is rotated in the halves of parts of two lengths; choose one")
    return formula


def head_view(name: str, formula: Formula, prefix: str, index: str = "index") -> View:
    """For the decode kernel's Head called `name`, whose number is `index`. Shared terms start with `prefix`."""
    return {
        "name": name,
        "index": index,
        **_pairing(formula),
        "vectors": [term.packed for term in formula.find(VectorLoad)],
        "received": [term.value for term in formula.find(Received)],
        "formula": print_formula(formula, Site.HEAD, prefix, head=name, index=index),
    }


def takes_quads(view: View, width: int) -> bool:
    """Whether a lane can poll four neighbouring elements of this head at a time."""
    return not view["halves"] and width % _QUAD_WIDTH == 0


def prefill_head_view(name: str, formula: Formula, reads: Buffers, head_dim: int | None) -> View:
    """With a `head_dim` it is one head of a row, and otherwise the whole row."""
    printed = print_formula(formula, Site.PREFILL_HEAD, head=name, reads=reads, head_dim=head_dim)
    return {**_pairing(formula), "formula": printed}


def head_obstacles(formulas: Sequence[Formula]) -> Iterator[str]:
    """What prefill cannot do with a head."""
    return unfit_terms(formulas, Site.PREFILL_HEAD)


def _pairing(formula: Formula) -> View:
    """Whether a lane's pairs are in `halves`, and whether that holds only for the first `halved` elements."""
    rope = next((term.rope for term in formula.find(Rotation) if term.rope.pairs == "halves"), None)
    return {"halves": bool(rope), "halved": rope and rope.first}
