"""Compares a kernel with its reference, and finds the first operator that differs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import ml_dtypes
import numpy as np

from kogen.bench.accuracy import ALLOWED_RATIO, SHORTEST_RANGE, Accuracy, Array, Range, judge, worst_range
from kogen.bench.budget import Budget, kernel_budget, reference_budget
from kogen.bench.caps import Cap, merge_caps
from kogen.bench.choices import Agreement, shortfall
from kogen.bench.port import Port, Transformers, run_meaning
from kogen.bench.thresholds import KERNEL, Threshold, find_thresholds
from kogen.bench.together import run_together
from kogen.bench.trace import Trace, trace
from kogen.engine.jobs import Job
from kogen.engine.runner import Runner
from kogen.ir.graph import Graph, Node, ordered
from kogen.ir.meaning import Interpreter, ReadWeight
from kogen.models.source import Model
from kogen.runtime.launcher import Sampling
from kogen.schedule.prefill import DEFAULT_CHUNK
from kogen.schedule.prefill_chunk import chunk_for

# One task has too few roundings for the errors to average out as they do over a model, so it gets more room.
_TASK_RATIO = 3.0
_MASKED = -1e20  # A score below this only rules its candidate out.
_STORAGES = (np.float32, ml_dtypes.bfloat16)


@dataclass(frozen=True)
class Difference:
    """A stored value that is not what its operators mean, given the kernel's own inputs to them."""

    region: str
    task: str
    operator: str
    where: str
    error: float
    limit: float
    own_operators: Sequence[str] = ()  # Those of the model's file that are fused into the value.


@dataclass(frozen=True)
class Unreached:
    """A threshold or a cap that the check says nothing sure about."""

    name: str
    value: float
    source: str
    reason: str
    remedy: str
    tokens: int | None = None  # That would reach it.
    port_checked: bool = False  # The port was compared that far, and only the kernel was not.


@dataclass(frozen=True)
class Verdict:
    reference: str
    tokens: int
    accuracy: Accuracy
    worst_range: Range
    port: Port | None
    not_compared: str | None  # Why nothing was compared with transformers.
    reached: list[Threshold]
    unreached: list[Unreached]
    values_checked: int
    first_difference: Difference | None
    not_finite: list[str]  # The weights that hold a NaN or an infinity.
    prefill: Accuracy | None  # Of the logits of the last tokens, after prefill has read the others.
    same_replies: bool | None  # From the batch kernel as from the kernel for one request.
    choices: Agreement | None = None  # With those of transformers.
    prefill_choices: Agreement | None = None

    @property
    def passed(self) -> bool:
        judged = (self.accuracy, self.worst_range, self.port, self.prefill)
        return (
            all(one.passed for one in judged if one)
            and not any(found and found.unexplained for found in (self.choices, self.prefill_choices))
            and self.same_replies is not False
            and self.first_difference is None
            and not self.not_finite
        )


def verify(model: Model, runner: Runner, count: int | None = None) -> Verdict:
    """On `count` seeded random tokens, by default enough to pass every threshold that is within reach.

    The logits meet transformers, or without it the DSL's NumPy meaning.
    """
    graph, kernels = model.graph, runner.launches.kernels
    read: ReadWeight = model.files.read if model.files else runner.memory.read_weight
    transformers = Transformers(model)
    chunk = chunk_for(runner.resident.schedule, DEFAULT_CHUNK) if kernels.prefills else None
    thresholds = find_thresholds(graph, transformers.settings, runner.resident.schedule, chunk)
    if count is None:
        budget = kernel_budget(graph, runner)
        count = budget.spend(thresholds)
        port_count = max(count, reference_budget(graph, runner.memory.context).spend(thresholds))
    else:
        budget, port_count = Budget(count, f"--tokens is {count:,}"), count
    port_tokens = np.random.default_rng(0).integers(graph.vocabulary, size=port_count).tolist()
    tokens, starts = port_tokens[:count], [one.position for one in thresholds]

    traced = trace(graph, runner, tokens)
    checks = list(_check_values(traced, starts, *_interpreters(traced.graph, traced, tokens, read)))
    exact, rounded = _interpreters(graph, traced, tokens, read)
    meaning = run_meaning(graph, exact)
    reference = transformers.run(tokens, traced.taken) if transformers.same_weights else None
    expected = (reference.fp32, reference.bf16) if reference else (meaning.logits, rounded.logits(graph))
    known = (meaning, reference) if reference and port_count == count else None
    port, caps = transformers.check_port(port_tokens, starts, known)

    prefill, same, later_choices = None, None, None
    if kernels.prefills:
        prefilled = max(count // 2, count - SHORTEST_RANGE)
        resumed, later = trace(graph, runner, tokens, prefilled), expected
        if resumed.choices:  # Prefill rounds otherwise, so it may settle a near-tie otherwise.
            checks += _check_prefill(resumed, tokens[:prefilled], read)
            if reference and (again := transformers.run(tokens, resumed.taken)):
                later, later_choices = (again.fp32, again.bf16), again.agreement
            else:
                exact, rounded = _interpreters(graph, resumed, tokens, read)
                later = (exact.logits(graph), rounded.logits(graph))
        prefill = judge(resumed.logits, *(part[prefilled:] for part in later))
    if kernels.batch and np.isfinite(traced.logits).all():
        same = _same_replies(runner, tokens)

    unreached = [_too_far(one, budget, port) for one in thresholds if one.tokens > count]
    unreached += (_too_high(cap) for cap in merge_caps(caps + meaning.caps) if not cap.reached)
    return Verdict(
        reference="transformers" if reference else "NumPy meaning",
        tokens=count,
        accuracy=judge(traced.logits, *expected),
        worst_range=worst_range(traced.logits, *expected, ALLOWED_RATIO, starts),
        port=port,
        not_compared=None if reference or port else transformers.obstacle,
        reached=[one for one in thresholds if one.tokens <= count],
        unreached=unreached,
        values_checked=len(checks),
        first_difference=next((check for check in checks if not check.error <= check.limit), None),
        not_finite=_not_finite(graph, read),
        prefill=prefill,
        same_replies=same,
        choices=reference.agreement if reference and traced.choices else None,
        prefill_choices=later_choices,
    )


def _too_far(threshold: Threshold, budget: Budget, port: Port | None) -> Unreached:
    needed = threshold.tokens
    return Unreached(
        threshold.name,
        threshold.value,
        threshold.source,
        reason=f"it needs {needed:,} tokens, but {budget.reason}",
        remedy=f"run with --tokens {needed} and no --context",
        tokens=needed,
        port_checked=port is not None and port.tokens >= needed and threshold.source != KERNEL,
    )


def _too_high(cap: Cap) -> Unreached:
    reason = "the activations do not come near it, so a port without it passes too"
    remedy = "verify a copy of the model in which it is much lower"
    return Unreached("the soft cap or clamp", cap.value, cap.source, reason, remedy)


def _not_finite(graph: Graph, read: ReadWeight) -> list[str]:
    return [
        str(weight)
        for weight in graph.weights
        if not all(
            np.isfinite(read(one.on(lane))).all()
            for one in weight.each_expert
            for lane in range(weight.model_lanes or 1)
        )
    ]


def _interpreters(graph: Graph, traced: Trace, tokens: list[int], read: ReadWeight) -> list[Interpreter]:
    """In fp32 and in bf16, with the kernels' choices."""
    scored = (node for node in graph.nodes if node.op.choice(node))
    forced = {node: one.numbers[: graph.model_lanes] for node, one in zip(scored, traced.choices, strict=True)}
    return [Interpreter(tokens, read, storage, graph.model_lanes, forced) for storage in _STORAGES]


def _same_replies(runner: Runner, tokens: list[int]) -> bool:
    """Sampled ones, since those depend on more of the logits' bits.

    The requests end one after another, which leaves ever more rows to drafts. The last runs alone, and is greedy.
    """
    slots, half = runner.memory.slots, len(tokens) // 2

    def jobs() -> list[Job]:
        runner.forget()
        prompts = [tokens[n % half :][: 1 + (3 + 2 * n) % half] for n in range(slots + 1)]
        limits = (max(len(prompt) + 1, len(tokens) - n % slots) for n, prompt in enumerate(prompts))
        hows = (Sampling(float(n < slots), seed=n) for n in range(slots + 1))
        return [Job(*given, end_tokens=()) for given in zip(prompts, limits, hows, strict=True)]

    together = jobs()
    run_together(runner, together[:-1], drafts=True)
    run_together(runner, together[-1:], drafts=True)
    for job in (alone := jobs()):
        run_together(runner, [job])
    return [job.tokens for job in together] == [job.tokens for job in alone]


def _check_values(
    traced: Trace, starts: Sequence[int], exact: Interpreter, rounded: Interpreter
) -> Iterator[Difference]:
    graph, known = traced.graph, dict[Node, Array]()
    for index, values in groupby(traced.values, lambda one: one.region):
        region, last = graph.regions[index], list(known.values())[-1:]
        # A task that only sends a value does not trace it, so it is computed from those that were.
        known = {node: exact.evaluate(node, known) for earlier in graph.regions[:index] for _, node in earlier.sent}
        known |= {region.residual: last[0]} if region.residual else {}
        for one in values:
            node, title = one.node, f"layer {index - 1}" if region in graph.layers else one.routine
            if node.op.choice(node):
                yield _check_choice(title, one.task, node, one.numbers, known, (exact, rounded))
            own = slice(node.width // 2 if node.op.routes else 0, None)  # A route's numbers would drown its weights.
            meant = (interpreter.evaluate(node, known)[..., own] for interpreter in (exact, rounded))
            found, fp32, bf16 = (by_rank.swapaxes(0, 1) for by_rank in (one.values[..., own], *meant))
            worst, main = worst_range(found, fp32, bf16, _TASK_RATIO, starts), _main_operator(node, known)
            name = f"{main.op.name} {main.weight}" if main.weight else main.op.name
            own_operators = [f"{user.op.name} at {user.where}" for user in _fused(node, known) if user.op.users_own]
            yield Difference(title, one.task, name, main.where, worst.error, worst.limit, own_operators)
            known[node] = one.values


def _check_prefill(traced: Trace, tokens: list[int], read: ReadWeight) -> Iterator[Difference]:
    both = [Interpreter(tokens, read, storage, traced.graph.model_lanes) for storage in _STORAGES]
    known = traced.prefilled
    for one in traced.choices:
        if one.node in known:
            yield _check_choice(f"prefill's layer {one.region - 1}", one.task, one.node, known[one.node], known, both)


def _check_choice(
    title: str, task: str, node: Node, numbers: Array, known: dict[Node, Array], both: Sequence[Interpreter]
) -> Difference:
    scores, noisy = (interpreter.scores(node, known) for interpreter in both)
    gap, kept = shortfall(scores, numbers.astype(np.int64)).max(), scores > _MASKED
    noise = np.abs(scores[kept] - noisy[kept])
    limit = 2 * noise[noise < -_MASKED].max(initial=0)
    return Difference(title, task, f"the choice of {node.op.name}", node.where, float(gap), float(limit))


def _main_operator(root: Node, known: dict[Node, Array]) -> Node:
    return next((node for node in _fused(root, known) if node.op.principal), root)


def _fused(root: Node, known: dict[Node, Array]) -> list[Node]:
    return [node for node in ordered([root], known.__contains__) if node not in known]
