"""The one printer from a formula to C++. Each term's own template spells it."""

from __future__ import annotations

from collections import defaultdict
from functools import cache
from typing import Any, NamedTuple

from kogen.errors import ScheduleError
from kogen.ir.formula import Formula, Infix, Site, Step, Term
from kogen.render.sources import macros_of


class Printed(NamedTuple):
    """C++ for a formula.

    `before` are statements that its terms need ahead of it, `shared` the name and the expression of each term that is
    used twice, and `results` an expression for each result.
    """

    before: list[str]
    shared: list[tuple[str, str]]
    results: list[str]


def print_formula(formula: Formula, site: Site, prefix: str = "", **at: Any) -> Printed:
    """Shared terms get names that start with `prefix`.

    A term's macro takes the term, its arguments, and `at`. That has what the site gives, and in `alike` all terms of
    the formula that have the same macro.
    """
    macros = cache(macros_of)
    alike: dict[str, list[Term]] = defaultdict(list)
    for term in formula.terms:
        if not term.fits(site):
            raise ScheduleError(f"the operator `{term.kind}` cannot be computed at the site `{site}`")
        if site in term.sites and not isinstance(term, Infix):
            alike[term.macro].append(term)

    def spell(term: Term, arguments: list[str]) -> str:
        if site not in term.sites:
            decoded = print_formula(Formula((Step(term),), (0,)), Site.OUTPUT)
            return str(macros("core/terms.j2").by_element(term, decoded, at))
        own = macros(term.template)
        macro = getattr(own, f"{term.macro}_in_{site}", None) or getattr(own, term.macro)
        return str(macro(term, arguments, {**at, "alike": alike[term.macro]}))

    before: list[str] = []
    for name, terms in alike.items():
        if macro := getattr(macros(terms[0].template), f"before_{name}_in_{site}", None):
            before += macro(terms, at).splitlines()
    return Printed(before, *formula.spell(spell, prefix))
