"""Fused element-wise work, as a list of terms in which each term follows its arguments."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from kogen.dsl.graph import Node, ordered

_INFIX = {"add": ("+", 1), "sub": ("-", 1), "mul": ("*", 2), "div": ("/", 2)}
_ATOM = 3


@dataclass(frozen=True)
class Term:
    """An operator of the graph, or a leaf:

    `constant`; `dot`, the product with the task's nth matrix; `received`, a value read from its exchange; `kept`, a
    value read from its owner's copy; `vector`; `lookup`; `reduction`, the result of a sweep; `ranks`, a sum over ranks;
    `expert_vector` and `expert_weight`, of one chosen expert; `mixed_vector`, the weighted sum of the chosen experts';
    `scalar`; and each of the graph's gathers.
    """

    op: str
    arguments: tuple[int, ...] = ()
    attribute: Any = None


@dataclass(frozen=True)
class Formula:
    terms: tuple[Term, ...]
    results: tuple[int, ...]

    def attributes(self, op: str) -> list[Any]:
        return list(dict.fromkeys(term.attribute for term in self.terms if term.op == op))

    def spell(
        self, spell_term: Callable[[Term, list[str]], str], prefix: str = ""
    ) -> tuple[list[tuple[str, str]], list[str]]:
        """Named intermediate results, and the results. Arithmetic is infix; `spell_term` writes everything else."""
        uses = Counter([*self.results, *(argument for term in self.terms for argument in term.arguments)])
        named: list[tuple[str, str]] = []
        spelt: list[tuple[str, int]] = []
        for index, term in enumerate(self.terms):
            if term.op in _INFIX:
                sign, rank = _INFIX[term.op]
                (left, left_rank), (right, right_rank) = (spelt[argument] for argument in term.arguments)
                left = left if left_rank >= rank else f"({left})"
                text = f"{left} {sign} {right if right_rank > rank else f'({right})'}"
            else:
                text, rank = spell_term(term, [spelt[argument][0] for argument in term.arguments]), _ATOM
            if uses[index] > 1 and not text.isidentifier() and term.op != "constant":
                named.append((f"{prefix}t{len(named)}", text))
                text, rank = named[-1][0], _ATOM
            spelt.append((text, rank))
        return named, [spelt[result][0] for result in self.results]


class FormulaBuilder:
    """Copies graph nodes into terms. `leaf` gives the term of a node at which copying stops, or None."""

    def __init__(self, leaf: Callable[[Node], Term | None]) -> None:
        self._leaf = leaf
        self._terms: dict[Term, int] = {}
        self._index: dict[Node, int] = {}

    def term(self, term: Term) -> int:
        return self._terms.setdefault(term, len(self._terms))

    def bind(self, node: Node, index: int) -> None:
        self._index[node] = index

    def add(self, root: Node) -> int:
        for node in ordered([root], lambda node: node in self._index or self._leaf(node) is not None):
            if node not in self._index:
                term = self._leaf(node) or Term(node.op, tuple(self._index[x] for x in node.inputs), node.attribute)
                self._index[node] = self.term(term)
        return self._index[root]

    def finish(self, roots: Sequence[Node]) -> Formula:
        results = tuple(self.add(root) for root in roots)
        return Formula(tuple(self._terms), results)
