"""The results as JSON, and as a Markdown table."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import Any

from benchmarks.rows import REPEATS, TOKENS, Row


def as_figures(rows: Sequence[Row], sides: Sequence[str]) -> dict[str, Any]:
    """Both sides' shares count kogen's bytes, against the median of the read rates that its rows measured."""
    measured = [figures for row in rows for figures in row.figures.values()]
    rates = [figures["read_gb_s"] for figures in measured if "read_gb_s" in figures]
    rate = statistics.median(rates) if rates else None

    def row_figures(row: Row) -> dict[str, Any]:
        own = row.figures.get("kogen", {})
        size = own.get("bytes_per_token")

        def speed(side: str) -> dict[str, Any]:
            if side not in row.figures:
                return {"error": row.errors.get(side, "interrupted")}
            us = row.figures[side]["us_per_token"]
            return {"us_per_token": us, "tokens_per_s": 1e6 / us, "share": size and rate and size / us / rate / 1e3}

        about = {"model": row.model, "position": row.position, "random_weights": own.get("random_weights")}
        return {**about, "bytes_per_token": size, **{side: speed(side) for side in sides}}

    return {
        "card": next((figures["card"] for figures in measured), None),
        "read_gb_s": rate,
        "torch": next((figures["torch"] for figures in measured if "torch" in figures), None),
        "tokens": TOKENS,
        "repeats": REPEATS,
        "rows": list(map(row_figures, rows)),
    }


def _cells(speed: dict[str, Any]) -> list[str]:
    if "error" in speed:
        return ["failed", "-", "-"]
    share = f"{speed['share']:.1%}" if speed["share"] else "-"
    return [f"{speed['us_per_token']:,.0f}", f"{speed['tokens_per_s']:,.0f}", share]


def as_markdown(rows: Sequence[Row], sides: Sequence[str]) -> str:
    figures, compared = as_figures(rows, sides), "baseline" in sides
    header = ["Arguments", "us a token", "tokens/s", "Share"]
    header += ["PyTorch, us a token", "PyTorch's share", "Speed-up"] * compared
    lines = [header, ["---"] * len(header)]
    for row, found in zip(rows, figures["rows"], strict=True):
        cells = [f"`{row}`" + " (real weights)" * (found["random_weights"] is False), *_cells(found["kogen"])]
        if compared:
            ours, theirs = (found[side].get("us_per_token") for side in ("kogen", "baseline"))
            cells += [*_cells(found["baseline"])[::2], f"{theirs / ours:.2f}x" if ours and theirs else "-"]
        lines.append(cells)
    caption = f"Measured on one {figures['card']}" if figures["card"] else "Nothing was measured"
    caption += f" that reads {figures['read_gb_s']:,.0f} GB/s" if figures["read_gb_s"] else ""
    caption += f", with PyTorch {figures['torch']}" if figures["torch"] else ""
    return "\n".join([f"{caption}:", "", *(f"| {' | '.join(cells)} |" for cells in lines)])
