"""What every source file starts from: the templates, and the prelude for a target."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cache
from types import CodeType
from typing import Any, Literal

import jinja2
import numpy as np
from jinja2.bccache import Bucket

from kogen.ir.geometry import PAGE_TOKENS, TILE_ROWS, ceil_div
from kogen.ir.task import View
from kogen.resources import TEMPLATES
from kogen.target.isa import MMA_COLUMNS, MMA_ROWS, Language, Strategy
from kogen.target.schema import Target

Prelude = Language | Literal["sim"]


class _CompiledTemplates(jinja2.BytecodeCache):
    """Keyed on a template's text. Jinja's own cache of templates would trust file times."""

    def __init__(self) -> None:
        self._code: dict[tuple[str, str], CodeType | None] = {}

    def load_bytecode(self, bucket: Bucket) -> None:
        bucket.code = self._code.get((bucket.key, bucket.checksum))

    def dump_bytecode(self, bucket: Bucket) -> None:
        self._code[bucket.key, bucket.checksum] = bucket.code


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
        cache_size=0,
        bytecode_cache=_CompiledTemplates(),
    )
    environment.filters |= {"camel": camel, "literal": literal, "named": named}
    environment.globals["macros_of"] = macros_of
    return environment


def literal(number: float) -> str:
    """The shortest spelling that gives the same 32-bit float."""
    return f"{np.float32(number)!s}f"


def camel(name: str) -> str:
    return "".join(part.capitalize() for part in name.split("_"))


def named(fields: Mapping[str, int]) -> str:
    """Arguments or a struct's fields, each after its name. C++17 has no designated initialisers."""
    return ", ".join(f"/*{name}=*/{value}" for name, value in fields.items())


def macros_of(template: str) -> Any:
    """The template's macros, as attributes."""
    return _environment().get_template(template).module


def fill(template: str, **values: Any) -> str:
    return re.sub(r"(?m)^ +#pragma", "#pragma", _environment().get_template(template).render(values))


def in_comment(text: str) -> str:
    """With nothing that could end a comment of one line, or continue it."""
    return re.sub(r"[^ -~]|\\", "?", text)


def prelude_view(prelude: Prelude, target: Target, strategy: Strategy, linked: bool = False) -> View:
    isa = target.isa
    row_bits, part_bits = isa.fragment.row_bits, isa.fragment.part_bits

    def moved(name: str, sources: Iterable[int], places: Iterable[int]) -> str:
        """An expression that takes each of the `sources` bits of `name` to its place."""
        masks: Counter[int] = Counter()
        for source, place in zip(sources, places, strict=True):
            masks[place - source] |= 1 << place
        shifts = {n: f" << {n}" if n > 0 else f" >> {-n}" if n else "" for n in masks}
        return " | ".join(f"({name}{shifts[n]} & {mask})" for n, mask in masks.items())

    rows, parts = range(len(row_bits)), range(len(part_bits))
    return {
        "isa": isa.simulated if prelude == "sim" else isa.on_card,
        "strategy": strategy,
        "linked": linked,
        "lanes": target.compute.lanes,
        "tile_rows": TILE_ROWS,
        "page_tokens": PAGE_TOKENS,
        "mma_tile_rows": MMA_ROWS,
        "mma_tile_columns": MMA_COLUMNS,
        "ticks_per_ms": ceil_div(target.compute.timer_mhz * 1000, 1024),
        "row_of_lane": moved("lane", row_bits, rows),
        "part_of_lane": moved("lane", part_bits, parts),
        "lane_of_place": f"{moved('row', rows, row_bits)} | {moved('part', parts, part_bits)}",
    }
