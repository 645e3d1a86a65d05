"""What every candidate of a sweep is made to do: the positions at which it is checked, and those that are timed."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import groupby

from kogen.errors import RequestError
from kogen.ir.graph import Graph, nearest_matrices
from kogen.ir.knobs import KnobSettings
from kogen.ir.schedule import Schedule

_MOST_TOKENS, _FEWEST_TOKENS = 128, 32
_LONGEST_REPLY_S = 0.12
_WINDOW = 8
_SPAN_WARPS = (4, 8, 16)


@dataclass(frozen=True)
class Workload:
    """A timed reply decodes `tokens` from `position`. Logits are checked over `windows`, which are in order.

    The default and every candidate have the `fixed` knobs: those of single tasks, and those that a kernel with several
    rows shares with the one for a single request. `routers` names the matrices that rate experts.
    """

    default: Schedule
    position: int
    tokens: int
    windows: tuple[range, ...]
    fixed: KnobSettings = field(default_factory=dict, hash=False)
    routers: frozenset[tuple[str, ...]] = frozenset()

    @property
    def context(self) -> int:
        return max(self.position + self.tokens, self.windows[-1].stop) + 1


def plan_workload(graph: Graph, default: Schedule, position: int) -> Workload:
    """Replies are those of `kogen bench`, cut short for a large model.

    The windows hold the first positions, the first timed ones, and the next edge of an attention span of each size.
    """
    tokens, least_s = _MOST_TOKENS, default.bytes_per_token(position) / default.target.memory.read_bytes_per_s
    while tokens > _FEWEST_TOKENS and tokens * least_s > _LONGEST_REPLY_S:
        tokens //= 2
    checked = {*range(_WINDOW), *range(position, position + 2 * _WINDOW)}
    for span in (warps * default.grid.lanes for warps in _SPAN_WARPS):
        edge = (position // span + 1) * span
        checked.update(range(edge - _WINDOW // 2, edge + _WINDOW // 2))
    if table := graph.table_rows("positions"):
        tokens, checked = min(tokens, table - 1 - position), {place for place in checked if place < table - 1}
        if tokens < 1:
            raise RequestError(f"position is {position:,}, but the model has learned {table:,} positions; lower it")
    runs = ([place for _, place in run] for _, run in groupby(enumerate(sorted(checked)), lambda at: at[1] - at[0]))
    windows = tuple(range(run[0], run[-1] + 1) for run in runs)
    routers = nearest_matrices(source for route in graph.routes for source in route.op.sensitive_inputs(route))
    return Workload(default, position, tokens, windows, routers=routers)
