"""Keeps `--weights lossless` from changing the order of a sum.

Split-K multiplies only 16-bit weights. So a matrix that it takes in the uncompressed model stays uncompressed.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from kogen.encodings.lossless import LOSSLESS
from kogen.ir.graph import Graph
from kogen.ir.knobs import Knobs
from kogen.ir.schedule import Ranks
from kogen.ir.weights import Weight
from kogen.models.compressing import uncompressed
from kogen.schedule.planner import plan
from kogen.target.schema import Target

_QUICK = Knobs(head_filter="none", task_order="written", task_blocks="all")


def spare_split_matrices(graph: Graph, target: Target, knobs: Knobs, ranks: Ranks) -> Graph:
    if knobs.split_k == 1 or not any(weight.encoding == LOSSLESS for weight in graph.weights):
        return graph
    deciding = replace(
        _QUICK, warps=knobs.warps, split_k=knobs.split_k, all_reduce=knobs.all_reduce, projections=knobs.projections
    )
    in_16_bits = plan(uncompressed(graph), target, "bf16", deciding, ranks=ranks)
    packed = (task.stream.weights for _, task in in_16_bits.tasks() if task.stream and task.stream.sliced)
    split = {_matrix(weight) for one in packed for copy in one.copies for part in copy for weight in part}
    return uncompressed(graph, lambda weight: _matrix(weight) in split) if split else graph


def _matrix(weight: Weight) -> Hashable:
    """The same before and after sharding."""
    return weight.names, weight.start, weight.pattern, weight.column_part
