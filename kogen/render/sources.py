"""What every source file starts from: the templates, and the prelude for a target."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from functools import cache
from typing import Any, Literal

import jinja2

from kogen.render.tasks import View
from kogen.resources import TEMPLATES
from kogen.schedule.geometry import LANE_BITS, TILE_ROWS, ceil_div
from kogen.target.schema import Strategy, Target

Prelude = Literal["cuda", "hip", "sim"]


@cache
def _environment() -> jinja2.Environment:
    # Without a template cache, which would trust file times.
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
        cache_size=0,
    )


def fill(template: str, **values: Any) -> str:
    return re.sub(r"(?m)^ +#pragma", "#pragma", _environment().get_template(template).render(values))


def in_comment(text: str) -> str:
    """With nothing that could end a comment of one line, or continue it."""
    return re.sub(r"[^ -~]|\\", "?", text)


def prelude_view(prelude: Prelude, target: Target, strategy: Strategy, linked: bool = False) -> View:
    row_bits, part_bits = LANE_BITS[target.compute.lanes]

    def moved(name: str, sources: Iterable[int], places: Iterable[int]) -> str:
        """An expression that takes each of the `sources` bits of `name` to its place."""
        masks: Counter[int] = Counter()
        for source, place in zip(sources, places, strict=True):
            masks[place - source] |= 1 << place
        shifts = {n: f" << {n}" if n > 0 else f" >> {-n}" if n else "" for n in masks}
        return " | ".join(f"({name}{shifts[n]} & {mask})" for n, mask in masks.items())

    rows, parts = range(len(row_bits)), range(len(part_bits))
    return {
        "prelude": prelude,
        "vendor": target.vendor,
        "strategy": strategy,
        "linked": linked,
        "lanes": target.compute.lanes,
        "tile_rows": TILE_ROWS,
        "ticks_per_ms": ceil_div(target.compute.timer_mhz * 1000, 1024),
        "row_of_lane": moved("lane", row_bits, rows),
        "part_of_lane": moved("lane", part_bits, parts),
        "lane_of_place": f"{moved('row', rows, row_bits)} | {moved('part', parts, part_bits)}",
    }
