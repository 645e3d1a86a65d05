"""How the blocks of a unit share its spans. It mirrors templates/ops/attention/share.j2."""

from __future__ import annotations

from kogen.ir.geometry import PAGE_TOKENS, TILE_ROWS, ceil_div
from kogen.ir.schedule import Grid


def turn_spans(grid: Grid) -> int:
    """The spans that a block reads at a time. They lie in at most two pages."""
    return min(grid.warps, PAGE_TOKENS // grid.lanes)


def turn_stages(stage_spans: int, grid: Grid) -> int:
    """The most stages of the ring that a turn lies in."""
    return turn_spans(grid) // stage_spans + (stage_spans > 1)


def most_spans(window: int, grid: Grid) -> int:
    """That a window can touch."""
    return ceil_div(window - 1, grid.lanes) + 1


def unit_pairs(head_dim: int, unit_heads: int, grid: Grid) -> int:
    """In a block's part of the sums: one for each lane that has a head, in each tile of dimensions."""
    return ceil_div(head_dim, TILE_ROWS) * unit_heads * grid.lanes // TILE_ROWS


def share_spans(spans: int, splits: int, sharers: int, grid: Grid) -> tuple[int, int]:
    """The blocks that share `spans`, and the most that one of them has."""
    turn = turn_spans(grid)
    if spans <= turn:
        return 1, spans
    if spans > splits * turn:
        return splits, ceil_div(spans, splits)
    each = 2
    while each < turn and spans > min(sharers, splits) * each:
        each *= 2
    return ceil_div(spans, each), each
