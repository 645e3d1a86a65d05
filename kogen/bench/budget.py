"""How many tokens `verify` reads when it is not told: enough for every threshold that time and memory allow.

Times are estimated from the model's size and not from a clock, so that a busy machine gives the same verdict.
"""

from __future__ import annotations

import math
import os
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kogen.bench.accuracy import SHORTEST_RANGE
from kogen.bench.thresholds import Threshold
from kogen.engine.runner import Runner
from kogen.errors import CheckpointError
from kogen.ir.graph import Graph
from kogen.ir.op import Kind

SIMULATOR_S = 60.0
REFERENCE_FLOPS = 1e13  # Of one pass on the CPU, which is about a minute.
_HOST_MEMORY_SHARE = 0.25  # The rest is for transformers' weights.
# The simulator's time on one core, fitted to two Llama shapes.
_SIMULATED_TASK_S, _SIMULATED_BYTE_S = 1.3e-4, 4e-9
_SOFTMAX_FLOPS = 400  # NumPy's passes over one score take about as long as this many in a matrix product.
_LOGIT_COPIES, _SCORE_COPIES = 8, 3


@dataclass(frozen=True)
class Budget:
    """The most tokens, and what stands in the way of more."""

    tokens: int
    reason: str

    def spend(self, thresholds: Sequence[Threshold]) -> int:
        """A threshold that is passed by too little to be sure still gets what there is."""
        wanted = [min(one.tokens, self.tokens) for one in thresholds if one.position < self.tokens]
        return max([min(SHORTEST_RANGE, self.tokens), *wanted])


def reference_budget(graph: Graph, context: int) -> Budget:
    """For transformers and the NumPy meaning, which need no kernel."""
    return _least(
        Budget(context, f"the context has {context:,}"),
        _within(context, "that takes too long on the CPU", _flops(graph), REFERENCE_FLOPS),
        _within(context, "that takes too much host memory", _host_bytes(graph, 0), _host_memory()),
    )


def kernel_budget(graph: Graph, runner: Runner) -> Budget:
    schedule, memory = runner.resident.schedule, runner.memory
    context, traced = memory.context, 4 * schedule.trace_floats
    host_bytes = _host_bytes(graph, traced * len(memory.ranks))
    device_bytes = schedule.ranks.hosted * (traced + 4 * schedule.own_logits)
    free = min(device.free_bytes() for device in memory.devices)
    budgets = [
        reference_budget(graph, context),
        _within(context, "that takes too much host memory", host_bytes, _host_memory()),
        _within(context, "that takes too much GPU memory", lambda tokens: tokens * device_bytes, free),
    ]
    if memory.device.prelude == "sim":
        seconds = _simulated_token_s(runner)
        budgets.append(_within(context, "that takes too long in the simulator", lambda n: n * seconds, SIMULATOR_S))
    return _least(*budgets)


def check_room_for_weights(graph: Graph, copies: int) -> None:
    """transformers holds all weights in fp32, and a host that runs out of memory kills the process."""
    sizes = {weight.names: math.prod(weight.shape) * (weight.experts or 1) for weight in graph.weights}
    needed, room = 4 * copies * sum(sizes.values()), (1 - _HOST_MEMORY_SHARE) * _physical_bytes()
    if needed > room:
        raise CheckpointError(
            f"it needs {needed / 1e9:,.1f} GB of host memory for the weights in fp32, and the limit here is "
            f"{room / 1e9:,.1f} GB; verify the architecture on a smaller model of the family, or with fewer layers"
        )


def _least(*budgets: Budget) -> Budget:
    return min(budgets, key=lambda budget: budget.tokens)


def _within(context: int, reason: str, cost: Callable[[int], float], most: float) -> Budget:
    """A few tokens are read whatever they cost."""
    return Budget(max(SHORTEST_RANGE, bisect_right(range(1, context + 1), most, key=cost)), reason)


def _flops(graph: Graph) -> Callable[[int], float]:
    a_token = a_pair = 0
    for node in graph.nodes:
        if node.op.kind.streams_weights:
            experts = node.inputs[-1].width // 2 if node.own_weight.experts else 1
            a_token += 2 * experts * node.width * node.own_weight.columns
        elif node.op.kind is Kind.TASK and node.inputs[0].heads:
            a_pair += node.inputs[0].heads * (4 * node.inputs[0].width + _SOFTMAX_FLOPS)
    return lambda tokens: graph.model_lanes * tokens * (a_token + tokens * a_pair)


def _host_bytes(graph: Graph, traced_bytes: int) -> Callable[[int], float]:
    heads = max((node.heads for region in graph.regions for node in region.nodes), default=0)
    a_token = traced_bytes + 4 * _LOGIT_COPIES * graph.vocabulary
    return lambda tokens: tokens * (a_token + 4 * _SCORE_COPIES * heads * tokens)


def _host_memory() -> float:
    return _HOST_MEMORY_SHARE * _physical_bytes()


def _physical_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _simulated_token_s(runner: Runner) -> float:
    """In all the runs that `verify` makes of it."""
    schedule, kernels = runner.resident.schedule, runner.launches.kernels
    tasks = sum(len(routine.regions) * len(routine.tasks) for routine in schedule.routines)
    step = _SIMULATED_TASK_S * tasks * schedule.grid.blocks * schedule.ranks.present
    step += _SIMULATED_BYTE_S * schedule.bytes_per_token(0) * len(runner.memory.devices)
    runs = 2 if kernels.prefills else 1
    if kernels.batch:  # Each request runs with the others, and again alone.
        runs += 2 * (runner.memory.slots + 1)
    return step * runs
