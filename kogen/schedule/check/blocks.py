"""The checker's rules for a task on blocks of its own.

The other blocks pass it by, as they do a task with fewer tiles than the grid has blocks. So the rules of pacing hold
as they are, if whatever counts on a share of every block stays on all of them.
"""

from __future__ import annotations

from collections.abc import Iterator

from kogen.ir.formula import terms_of
from kogen.ir.schedule import Grid
from kogen.ir.task import Task
from kogen.ir.terms import AllReduced, Kept


def block_faults(task: Task, grid: Grid) -> Iterator[str]:
    blocks, stream = task.own_blocks, task.stream
    if stream and stream.blocks != blocks:
        yield "its weights are streamed to other blocks than those that wait for them"
    if blocks is None:
        return
    if not (0 <= blocks.start < blocks.stop <= grid.blocks and blocks.step == 1):
        yield f"its blocks are not a range of the grid's {grid.blocks}, so some tiles are never written"
    if task.router or (stream and stream.route):
        yield "the blocks that pass it by would miss a route, or overwrite one that their producer warps read"
    elif not task.writes.outputs:
        yield "it has no tiles to share among blocks of its own"
    if any(value.role != "local" for value in task.values):
        yield "a block with no tile of the result can fall behind, and read a buffer that has been reused"
    terms = terms_of(task.formulas)
    if any(value.kept is not None for value in task.values) or any(isinstance(term, Kept) for term in terms):
        yield "an owner's copy is written by one block and read by another"
    if any(value.link for value in task.values) or any(isinstance(term, AllReduced) for term in terms):
        yield "it uses a link for elements that its blocks do not own"
