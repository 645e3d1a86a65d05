"""How formulas and the places of values are written in C++."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kogen.schedule.formula import Formula, Term
from kogen.schedule.geometry import QUAD, round_up
from kogen.schedule.memory import vector_bytes
from kogen.schedule.values import Exchange, History, Link, Packed, RankSum, Value


@dataclass(frozen=True)
class Function:
    name: str
    parameters: str
    body: str


FUNCTIONS = {
    function.name: function
    for function in (
        Function("neg", "float x", "-x"),
        Function("abs", "float x", "fabsf(x)"),
        Function("exp", "float x", "fast_exp2(x * kLog2E)"),
        Function("log", "float x", "logf(x)"),
        Function("sqrt", "float x", "sqrtf(x)"),
        Function("rsqrt", "float x", "fast_rsqrt(x)"),
        Function("tanh", "float x", "tanhf(x)"),
        Function("erf", "float x", "erff(x)"),
        Function("sigmoid", "float x", "1.0f / (1.0f + fast_exp2(-x * kLog2E))"),
        Function("maximum", "float x, float y", "x > y || x != x ? x : y"),
        Function("minimum", "float x, float y", "x < y || x != x ? x : y"),
        Function("greater", "float x, float y", "x > y ? 1.0f : 0.0f"),
        Function("where", "float condition, float x, float y", "condition != 0.0f ? x : y"),
    )
}


def literal(number: float) -> str:
    """The shortest spelling that gives the same 32-bit float."""
    return f"{np.float32(number)!s}f"


def camel(name: str) -> str:
    return "".join(part.capitalize() for part in name.split("_"))


def exchange_constant(exchange: Exchange) -> str:
    return f"{exchange.name.upper()}_EXCHANGE"


def link_constant(link: Link) -> str:
    return f"{link.name.upper()}_LINK"


def rank_sum(one: RankSum) -> str:
    """Of element (row, column)."""
    found = f"round_of(b, {link_constant(one.link)}{f', {one.delay}' * bool(one.delay)})"
    return f"sum_ranks<{str(one.own).lower()}>(b, {found}, row * {one.width} + column)"


def channel(value: Value) -> str:
    assert value.exchange is not None
    if value.role == "local":
        return f"channel(b, {exchange_constant(value.exchange)}, b.uses)"
    return f"{value.exchange.name}{value.role.removeprefix('carry')}(b)"


def row_start(value: Value) -> str:
    return f"row * {round_up(value.width, QUAD)}"


def address(packed: Packed, element: str) -> str:
    return f"b.weights<{element}>({packed.base}, {packed.stride})"


def history_type(history: History) -> str:
    return f"History<{history.offset}, {history.page_bytes * (history.layers > 1)}, {history.row_bytes}>"


def expert_pitch(vectors: Packed) -> int:
    """The floats from one expert's to the next."""
    return vector_bytes(vectors.first) // 4


def choice(term: Term, arguments: list[str]) -> str | None:
    """A call on the Router named `router`, if the term is a choice."""
    item = term.attribute
    match term.op:
        case "top_k":
            return f"router.top_k<{item.count}>({arguments[0]})"
        case "top_groups":
            return f"router.top_groups<{item.groups}, {item.count}, {item.best}>({arguments[0]})"
        case "hashed":
            return f"router.hashed<{item.table.first.shape[1]}>({address(item.table, 'float')}, b.{item.ids}(row))"
    return None


def stores(value: Value) -> list[str]:
    """Statements that put `result`, element (row, column) of `value`, wherever the schedule wants it."""
    if value.slots:
        index = f"(row * {value.slots} + own.slot) * {round_up(value.width, QUAD)} + column"
        traced = f"trace(b, {value.trace}, {value.size}, row, own.slot * {value.width} + column, result);"
        return [f"publish({channel(value)}, {index}, result);", traced]
    lines = []
    if value.link:
        lines.append(f"send(b, round_of(b, {link_constant(value.link)}), row * {value.width} + column, result);")
    if value.exchange:
        lines.append(f"publish({channel(value)}, {row_start(value)} + column, result);")
    if value.kept is not None:
        lines.append(f"element.kept(b, {value.kept}, mine, column) = result;")
    if value.recall:
        lines.append(f"if (b.region == kLayers) remember<{history_type(value.recall)}>(b, row, column, result);")
    if value.role == "logits":
        lines.append("if (row < b.rows) store_own(b.logits(row) + column, result);")
    return [*lines, f"trace(b, {value.trace}, {value.width}, row, column, result);"]


def statements(
    formula: Formula, leaf: Callable[[Term, list[str]], str], prefix: str = ""
) -> tuple[list[str], list[str]]:
    """Declarations of the shared terms, and an expression for each result. `leaf` spells what depends on the place."""

    def spell(term: Term, arguments: list[str]) -> str:
        if term.op == "constant":
            return literal(term.attribute)
        if term.op == "scalar":
            return f"{address(term.attribute, 'float')}[0]"
        return f"op::{term.op}({', '.join(arguments)})" if term.op in FUNCTIONS else leaf(term, arguments)

    named, results = formula.spell(spell, prefix)
    return [f"const auto {name} = {text};" for name, text in named], results
