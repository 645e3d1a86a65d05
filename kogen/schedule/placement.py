"""Lays the work over the chip's dies and caches."""

from __future__ import annotations

from kogen.errors import ScheduleError
from kogen.schedule.geometry import (
    ALIGNMENT,
    ELEMENT_BYTES,
    LATENT_SPAN,
    MAX_ROWS,
    TALLY_BINS,
    TILE_ROWS,
    ceil_div,
    round_up,
)
from kogen.schedule.program import Grid, Placement
from kogen.target.schema import Target

_VALUE_SLICES = 4
_KEYS_OVER_HELD = 3
_MOST_SHARERS = 32  # Each hears from all the others, which takes longer than more of them would save.


def place(grid: Grid, target: Target, hosted: int = 1) -> Placement:
    """A rank that shares its GPU lies in few IODs, so its exchanges get no copies."""
    xcds, l2s = target.xcds, min(max(1, target.l2_count // hosted), grid.blocks)
    if not target.chiplets or target.iods == 1 or hosted > 1:
        return Placement(xcds, l2s, 1, ALIGNMENT, ALIGNMENT, ())
    # The lowest bits number the pieces. Those beyond the page are unknown until the kernel has timed its loads.
    page, lists = target.chiplets.page_bytes, [sorted(bits) for bits in target.chiplets.address_bits]
    flips = tuple(sum(1 << bit for bit in bits[1:] if 1 << bit < page) for bits in lists)
    return Placement(xcds, l2s, target.iods, 1 << lists[0][0], page, flips)


def split_attention(units: int, grid: Grid, placement: Placement, wanted: int | None) -> tuple[int, int]:
    """The units behind each L2, and the blocks that share each unit's positions."""
    units_per_l2, blocks = ceil_div(units, placement.l2s), grid.blocks // placement.l2s
    room = max(1, blocks // units_per_l2)
    if wanted and wanted > room:
        raise ScheduleError(
            f"attention_splits is {wanted}, but the {blocks} blocks of an L2 give each of its {units_per_l2} KV heads "
            f"at most {room}; lower attention_splits, or raise blocks (the simulator has 8 without --sim-full-grid)"
        )
    return units_per_l2, wanted or room


def slice_values(head_dim: int, splits: int, window: int | None, grid: Grid, wanted: int | None) -> int:
    """A block can only help with a span whose keys it has written itself, which rules out a window that moves.

    With several rows, spare blocks go to other rows, and a key that is rolled back must have had one writer.
    """
    cramped = head_dim > _KEYS_OVER_HELD * grid.held_fragments * TILE_ROWS  # Slices take a few more registers.
    counts = range(1, min(wanted or (1 if cramped else _VALUE_SLICES), splits) + 1)
    return 1 if window or grid.rows > 1 else max(n for n in counts if n == 1 or head_dim % (n * TILE_ROWS) == 0)


def attention_bytes(head_dim: int, unit_heads: int, tokens: int, grid: Grid) -> int:
    """In shared memory: each token's queries, the step's keys and values, and each warp's sums."""
    padded = round_up(head_dim, grid.lanes)
    values = padded * (1 if grid.rows == 1 else MAX_ROWS)
    heads = ((tokens * unit_heads + grid.rows) * (padded + grid.lanes) + values) * ELEMENT_BYTES
    return heads + tokens * grid.warps * unit_heads * (padded + TILE_ROWS + 2) * 4


def run_tokens(head_dim: int, unit_heads: int, grid: Grid, operand_stages: int) -> int:
    """A matrix instruction has rows for the query heads of several tokens. They get the room that an operand may."""
    counts, room = range(1, min(grid.rows, TILE_ROWS // unit_heads) + 1), operand_stages * grid.operand_stage_bytes
    return max(n for n in counts if n == 1 or attention_bytes(head_dim, unit_heads, n, grid) <= room)


def split_latent(units: int, most_seen: int | None, grid: Grid, wanted: int | None) -> int:
    """The blocks that share what a unit sees. All units read the same entries, so no L2 is any unit's own."""
    room = max(1, grid.blocks // units)
    if wanted and wanted > room:
        raise ScheduleError(
            f"attention_splits is {wanted}, but {grid.blocks} blocks give each of {units} groups of heads at most "
            f"{room}; lower attention_splits, or raise blocks (the simulator has 8 without --sim-full-grid)"
        )
    return wanted or min(room, _MOST_SHARERS, ceil_div(most_seen, LATENT_SPAN) if most_seen else room)


def count_scorers(grid: Grid) -> int:
    return min(grid.blocks, _MOST_SHARERS)


def latent_bytes(widths: tuple[int, ...], grid: Grid) -> int:
    """In shared memory: the queries, two spans' places and scores, and the sums."""
    queries = TILE_ROWS * (round_up(sum(widths), LATENT_SPAN) + grid.lanes) * ELEMENT_BYTES
    spans = 2 * LATENT_SPAN * (8 + 4 + 4 * TILE_ROWS)
    return queries + spans + TILE_ROWS * (round_up(widths[0], LATENT_SPAN) + TILE_ROWS + 2) * 4


def select_bytes(heads: int, head_dim: int, grid: Grid) -> int:
    """In shared memory: the queries and their weights, three tallies, and two counts for each warp."""
    queries = round_up(heads, TILE_ROWS) * ((round_up(head_dim, LATENT_SPAN) + grid.lanes) * ELEMENT_BYTES + 4)
    return queries + 4 * (3 * TALLY_BINS + 2 * grid.warps)
