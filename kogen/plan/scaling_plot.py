"""Speed against the number of GPUs as one SVG file. The figures stand under the axis, where none can meet another."""

from __future__ import annotations

import math

from kogen.ir.geometry import ceil_div
from kogen.pages.colours import KIND_COLOURS
from kogen.plan import scaling_report
from kogen.plan.report import counted
from kogen.plan.scaling import SCHEMES, Scaling, Scheme
from kogen.plan.sheet import GAP, LINE, MARGIN, WIDTH, Box, Curve, Sheet, Text

_LEFT, _RIGHT, _HEIGHT = MARGIN + 130, WIDTH - MARGIN, 340
_MOST_STEPS = 6
_COLOURS: dict[Scheme, str] = {"TP": KIND_COLOURS["waiting"], "DTP": KIND_COLOURS["streaming"]}
_RADII: dict[Scheme, float] = {"TP": 6.5, "DTP": 4}  # Both show where they coincide.


def _ticks(most: float) -> range:
    """From 0 to at least `most`, in round steps."""
    power = 10 ** max(0, math.floor(math.log10(most / _MOST_STEPS)))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power * _MOST_STEPS >= most)
    return range(0, step * ceil_div(math.ceil(most), step) + 1, step)


def _draw_curves(sheet: Sheet, scaling: Scaling, columns: list[float]) -> None:
    placed = [(x, point) for x, point in zip(columns, scaling.points, strict=True) if point.predictions]
    if not placed:
        return
    ticks = _ticks(max(point.tokens_per_s(scheme) for _, point in placed for scheme in SCHEMES))
    sheet.legend([("time", _COLOURS[scheme], scaling_report.label(scaling, scheme)) for scheme in SCHEMES])
    sheet.y += 2 * GAP + _HEIGHT
    for tick in ticks:
        y = sheet.y - _HEIGHT * tick / ticks[-1]
        sheet.boxes.append(Box("rule" if tick else "axis", _LEFT, y - 0.5, _RIGHT - _LEFT, 1))
        sheet.texts.append(Text("note", _LEFT - GAP, y + 4, f"{tick:,}", "end"))
    for scheme in SCHEMES:
        points = tuple((x, sheet.y - _HEIGHT * point.tokens_per_s(scheme) / ticks[-1]) for x, point in placed)
        style = "curve" if scheme == scaling.as_written else "curve changed"
        sheet.curves.append(Curve(style, points, _COLOURS[scheme], _RADII[scheme]))


def _draw_row(sheet: Sheet, style: str, name: str, columns: list[float], cells: list[str]) -> None:
    sheet.y += LINE + 2
    sheet.texts.append(Text("name", MARGIN, sheet.y, name))
    sheet.texts += [Text(style, x, sheet.y, cell, "middle") for x, cell in zip(columns, cells, strict=True)]


def draw(scaling: Scaling) -> str:
    sheet, points = Sheet(), scaling.points
    columns = [_LEFT + (n + 0.5) * (_RIGHT - _LEFT) / len(points) for n in range(len(points))]
    sheet.write("title", scaling_report.title(scaling))
    sheet.write("heading", "Predicted tokens/s")
    _draw_curves(sheet, scaling, columns)
    _draw_row(sheet, "name", "", columns, [counted(point.gpus) for point in points])
    for scheme in SCHEMES:
        speeds = [scaling_report.speed(point, scheme) for point in points]
        _draw_row(sheet, "line", scaling_report.label(scaling, scheme), columns, speeds)
    _draw_row(sheet, "note", "per GPU", columns, list(map(scaling_report.needs, points)))
    _draw_row(sheet, "note", "fit", columns, list(map(scaling_report.verdict, points)))
    sheet.y += 2 * GAP
    for note in scaling_report.notes(scaling):
        sheet.write("note", note)
    return sheet.render(f"{scaling_report.title(scaling)}, predicted tokens/s")
