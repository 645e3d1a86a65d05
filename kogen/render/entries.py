"""The finished values for the tasks that read entries: latent attention and selection."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

from kogen.render.spelling import (
    address,
    camel,
    channel,
    exchange_constant,
    history_type,
    literal,
    row_start,
    statements,
    stores,
)
from kogen.render.tasks import LONGEST_WINDOW, View, head_leaf, head_loads, head_type
from kogen.schedule.formula import Formula
from kogen.schedule.listing import equations
from kogen.schedule.tasks import LatentAttention, Select
from kogen.schedule.values import Exchange

_PUTS = {"query": "put_query", "weights": "put_weight"}


def latent_view(task: LatentAttention, name: str, sinks: bool) -> View:
    """`sinks` says whether any task of the kernel has them."""
    summaries, chosen, unturn = task.summaries, task.chosen, task.unturn
    declarations = [
        _sizes(
            heads=task.heads, width=sum(task.widths), dim=task.widths[0], window=min(task.window or 0, LONGEST_WINDOW)
        ),
        _sizes(units=task.units, unit_heads=task.unit_heads, splits=task.splits),
        _sizes(every=summaries.every if summaries else 0, chosen=chosen.width if chosen else 0),
        _sizes(turned=unturn.head_dim if unturn else 0, rope_table=unturn.offset if unturn else 0),
        f"static constexpr float kScale = {literal(task.scale)};",
        f"using Entries = {history_type(task.entries)};",
        f"using Summaries = {history_type(summaries) if summaries else 'Entries'};",
    ]
    functions = dict(_maker(part, formulas, task.widths) for part, formulas in task.parts.items())
    if summaries:
        found = f"receive_group(b, {channel(chosen)}, {row_start(chosen)} + slot)" if chosen else "slot"
        functions["u32 chosen(Block& b, int row, int slot)"] = [f"return {found};"]
    if sinks:
        sink = f"{address(task.sinks, 'float')}[head]" if task.sinks else "-INFINITE"
        functions["float sink(const Block& b, int head)"] = [f"return {sink};"]
    functions["void store(Block& b, int row, int column, float result)"] = stores(task.value)
    functions["Channel partials(Block& b)"] = _wide_channel(task.partials)
    return _view(task, name, declarations, functions)


def select_view(task: Select, name: str) -> View:
    value, (query, weights, key) = task.value, task.formulas
    declarations = [
        _sizes(heads=task.heads, dim=task.head_dim, every=task.keys.every, chosen=value.width, scorers=task.scorers),
        f"using Keys = {history_type(task.keys)};",
        f"using Scores = {history_type(task.scores)};",
    ]
    made = (("query", query, task.head_dim), ("weights", weights, task.heads), ("key", key, task.head_dim))
    functions = dict(_maker(part, [formula], [width]) for part, formula, width in made)
    functions["void store(Block& b, int row, int slot, u32 group)"] = [
        f"publish_group({channel(value)}, {row_start(value)} + slot, group);",
        f"trace(b, {value.trace}, {value.width}, row, slot, group < kBrokenGroup ? float(group) : -1.0f);",
    ]
    functions["Channel tallies(Block& b)"] = _wide_channel(task.tallies)
    return _view(task, name, declarations, functions)


def _view(task: LatentAttention | Select, name: str, declarations: list[str], functions: dict[str, list[str]]) -> View:
    return {
        "kind": "entries",
        "name": name,
        "comment": equations(task),
        "declarations": declarations,
        "functions": functions,
    }


def _sizes(**sizes: int) -> str:
    return f"static constexpr int {', '.join(f'k{camel(name)} = {size}' for name, size in sizes.items())};"


def _wide_channel(exchange: Exchange | None) -> list[str]:
    return [f"return wide_channel(b, {exchange_constant(exchange)}, b.uses);" if exchange else "return {};"]


def _maker(name: str, formulas: Sequence[Formula], widths: Sequence[int]) -> tuple[str, list[str]]:
    """One warp makes all parts of a vector, after one wait for all that they need."""
    loads, awaited, ends, put = [], [], [], _PUTS.get(name, "put_entry")
    for number, (formula, width, first) in enumerate(
        zip(formulas, widths, accumulate(widths, initial=0), strict=False)
    ):
        head = f"part{number}"
        own, expected = head_loads(head, formula, f"index * {width}")
        shared, (result,) = statements(formula, partial(head_leaf, head), f"{head}_")
        loads += [f"const {head_type(str(width), formula)} {head}{{b}};", *own]
        awaited += expected
        ends += [*shared, f"put_part<{put}>(to, {first}, {head}, {result});"]
    ends += [f"put_padding<{put}, {sum(widths)}>(b, to);"] * (name != "weights")
    signature = f"void {name}(Block& b, int row, int index, {'float' if name == 'weights' else 'u16'}* to)"
    return signature, [*loads, f"await_heads(b, {', '.join(awaited)});", *ends]
