"""A forecast as one SVG file: the blocks on the chip, and a layer's predicted time."""

from __future__ import annotations

import colorsys
from collections.abc import Sequence

from kogen.ir.geometry import ceil_div
from kogen.pages.colours import KIND_COLOURS
from kogen.plan import report
from kogen.plan.chip import Block, Chip, Cluster, Side
from kogen.plan.forecast import Forecast
from kogen.plan.sheet import GAP, INNER, LETTER, MARGIN, Box, Sheet, Text
from kogen.schedule.cost import ACTIVITIES, TaskTime

_CELL_WIDTH, _CELL_HEIGHT, _LOAD_HEIGHT = 25, 38, 20
_BAR_HEIGHT = 30
_SHORTEST_NAME = 3
_GOLDEN = 0.618  # Of a turn: hues that far apart stay distinct for any number of heads.


def _head_colour(head: int, strong: bool) -> str:
    parts = colorsys.hls_to_rgb((0.08 + head * _GOLDEN) % 1, 0.72 if strong else 0.92, 0.75)
    return "#" + bytes(round(255 * part) for part in parts).hex()


def _draw_block(sheet: Sheet, block: Block, x: float, y: float, most: int, total: int, ranked: bool) -> None:
    width, load = _CELL_WIDTH - 3, _LOAD_HEIGHT * block.weight_bytes / most
    tip = f"block {block.index}: {report.size(block.weight_bytes)} a token, {block.weight_bytes / total:.2%} of all"
    sheet.boxes.append(Box("load", x, y + _LOAD_HEIGHT - load, width, load, KIND_COLOURS["streaming"]))
    if ranked:
        tip += f"; rank {block.rank}"
        style = "small light" if load > 0.45 * _LOAD_HEIGHT else "small"
        sheet.texts.append(Text(style, x + width / 2, y + _LOAD_HEIGHT - 5, f"r{block.rank}", "middle"))
    if heads := block.kv_heads:
        tip += f"; KV head {', '.join(map(str, heads))}"
        colour = _head_colour(heads[0], block.attends)
        style = "head attends" if block.attends else "head"
        sheet.boxes.append(Box(style, x, y + _LOAD_HEIGHT, width, _CELL_HEIGHT - 3 - _LOAD_HEIGHT, colour))
        label = f"{heads[0]}+" if len(heads) > 1 else str(heads[0])
        sheet.texts.append(Text("small", x + width / 2, y + _CELL_HEIGHT - 7, label, "middle"))
    sheet.boxes.append(Box("block", x, y, width, _CELL_HEIGHT - 3, tip=tip))


def _draw_cluster(
    sheet: Sheet, cluster: Cluster, frame: Box, columns: int, most: int, total: int, ranked: bool
) -> None:
    blocks = cluster.blocks
    sheet.boxes.append(frame)
    sheet.texts.append(Text("name", frame.x + GAP, frame.y + 16, cluster.name))
    span = f"blocks {blocks[0].index}-{blocks[-1].index}" if blocks else "no blocks"
    words = ", ".join(filter(None, (cluster.cache, span)))
    sheet.texts.append(Text("small", frame.x + frame.width - GAP, frame.y + 16, words, "end"))
    left = frame.x + (frame.width - columns * _CELL_WIDTH + 3) / 2
    for n in range(len(blocks) + cluster.idle_sms):
        x, y = left + n % columns * _CELL_WIDTH, frame.y + 24 + n // columns * _CELL_HEIGHT
        if n < len(blocks):
            _draw_block(sheet, blocks[n], x, y, most, total, ranked)
        else:
            sheet.boxes.append(Box("idle", x, y, _CELL_WIDTH - 3, _CELL_HEIGHT - 3, tip="no block"))


def _draw_sides(sheet: Sheet, sides: Sequence[Side], chip: Chip) -> None:
    """One row of sides. Clusters stand four abreast across the sheet, if there are that many."""
    loads = [block.weight_bytes for block in chip.blocks]
    ranked = any(block.rank for block in chip.blocks)
    clusters = [cluster for side in chip.sides for cluster in side.clusters]
    abreast, fullest = min(2, len(chip.sides)), max(len(side.clusters) for side in chip.sides)
    side_width, across = (INNER + GAP) / abreast - GAP, min(fullest, 4 // abreast)
    width, sms = (side_width - GAP) / across - GAP, max(len(c.blocks) + c.idle_sms for c in clusters)
    rows = ceil_div(sms, int((width - GAP) // _CELL_WIDTH))
    height = 28 + rows * _CELL_HEIGHT
    side_height = 26 + ceil_div(fullest, across) * (height + GAP)
    sheet.y += GAP
    for number, side in enumerate(sides):
        x = MARGIN + number * (side_width + GAP)
        sheet.boxes.append(Box("side", x, sheet.y, side_width, side_height))
        sheet.texts.append(Text("name", x + GAP, sheet.y + 18, side.name))
        sheet.texts.append(Text("note", x + side_width - GAP, sheet.y + 18, side.holds, "end"))
        for n, cluster in enumerate(side.clusters):
            left, top = x + GAP + n % across * (width + GAP), sheet.y + 26 + n // across * (height + GAP)
            frame = Box("cluster", left, top, width, height)
            _draw_cluster(sheet, cluster, frame, ceil_div(sms, rows), max(loads) or 1, sum(loads) or 1, ranked)
    sheet.y += side_height


def _draw_layer(sheet: Sheet, tasks: Sequence[TaskTime]) -> None:
    repeats, total = tasks[0].repeats, sum(sum(task.us.values()) for task in tasks)
    sheet.write("heading", f"Predicted time of one {tasks[0].routine}: {total / repeats:,.1f} us, {repeats} in a token")
    if beside := [task.task for task in tasks if task.beside_us]:
        sheet.write("note", f"Beside this critical path: {', '.join(beside)}.")
    x, top = float(MARGIN), sheet.y + 4
    for task in (task for task in tasks if not task.beside_us):
        start, us = x, sum(task.us.values()) / repeats
        for kind in sorted(ACTIVITIES, key=lambda kind: kind != "waiting"):  # A task waits for its input first.
            if width := INNER * task.us.get(kind, 0.0) / total:
                tip = f"{task.task}, {kind}: {task.us[kind] / repeats:,.2f} us, predicted"
                sheet.boxes.append(Box("time", x, top, width, _BAR_HEIGHT, KIND_COLOURS[kind], tip))
                x += width
        sheet.boxes.append(Box("task", start, top, x - start, _BAR_HEIGHT))
        room = int((x - start) / (0.85 * LETTER))
        name = task.task if len(task.task) <= room else task.task[: max(_SHORTEST_NAME, room - 2)] + ".."
        for line, words in enumerate((name, f"{us:,.1f} us"), 1):
            if len(words) <= room:
                sheet.texts.append(Text("small", (start + x) / 2, top + _BAR_HEIGHT + 14 * line, words, "middle"))
    sheet.y = top + _BAR_HEIGHT + 30


def draw(plan: Forecast, chip: Chip) -> str:
    sheet = Sheet()
    sheet.write("title", report.title(plan))
    for line in report.headlines(plan):
        sheet.write("line", line)
    sheet.write("heading", report.chip_title(plan))
    for first in range(0, len(chip.sides), 2):
        _draw_sides(sheet, chip.sides[first : first + 2], chip)
    most = report.size(max(block.weight_bytes for block in chip.blocks))
    sheet.legend(
        [
            ("load", KIND_COLOURS["streaming"], f"weights a token (full: {most})"),
            ("head attends", _head_colour(0, True), f"KV head, in use at position {plan.positions[-1]}"),
            ("head", _head_colour(0, False), "KV head, for other positions"),
            ("idle", "", "no block"),
        ]
    )
    if plan.schedule.ranks.hosted > 1:
        sheet.write("note", "r0, r1 and so on name a block's rank.")
    for note in chip.notes:
        sheet.write("note", note)
    if plan.prediction and (layers := plan.schedule.routines[1:-1]):
        for routine in layers:
            _draw_layer(sheet, [task for task in plan.prediction.tasks if task.routine == routine.name])
        sheet.legend([("time", colour, kind) for kind, colour in KIND_COLOURS.items() if kind != "sampling"])
    return sheet.render(report.title(plan))
