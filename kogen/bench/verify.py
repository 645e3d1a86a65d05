"""Compares a kernel with its reference, and finds the first operator that differs."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import ml_dtypes
import numpy as np

from kogen.bench.accuracy import Accuracy, Array, judge, transformers_reference
from kogen.bench.choices import Agreement, shortfall
from kogen.bench.together import run_together
from kogen.bench.trace import Trace, trace
from kogen.dsl.graph import Graph, Node, Weight, ordered
from kogen.dsl.meaning import Interpreter, ReadWeight
from kogen.engine.jobs import Job
from kogen.engine.runner import Runner
from kogen.errors import CheckpointError
from kogen.extras import require_extra
from kogen.models.source import Model
from kogen.runtime.launcher import Sampling

# One task has too few roundings for the errors to average out as they do over a model, so it gets more room.
_TASK_RATIO = 3.0
_MASKED = -1e20  # A score below this only rules its candidate out.
_STORAGES = (np.float32, ml_dtypes.bfloat16)
_log = logging.getLogger("kogen")


@dataclass(frozen=True)
class Difference:
    """A stored value that is not what its operators mean, given the kernel's own inputs to them."""

    region: str
    task: str
    operator: str
    where: str
    error: float
    limit: float


@dataclass(frozen=True)
class Verdict:
    reference: str
    accuracy: Accuracy
    values_checked: int
    first_difference: Difference | None
    not_finite: list[str]  # The weights that hold a NaN or an infinity.
    prefill: Accuracy | None  # Of the logits of the second half of the tokens, after prefill has read the first.
    same_replies: bool | None  # From the batch kernel as from the kernel for one request.
    choices: Agreement | None = None  # With those of transformers.
    prefill_choices: Agreement | None = None

    @property
    def passed(self) -> bool:
        others = (self.prefill is None or self.prefill.passed) and self.same_replies is not False
        others &= not any(found and found.unexplained for found in (self.choices, self.prefill_choices))
        return self.accuracy.passed and self.first_difference is None and not self.not_finite and others


def verify(model: Model, runner: Runner, count: int) -> Verdict:
    """On `count` seeded random tokens. The logits meet transformers, or without it the DSL's NumPy meaning."""
    tokens = np.random.default_rng(0).integers(model.graph.vocabulary, size=count).tolist()
    traced = trace(model.graph, runner, tokens)
    logits = traced.logits
    read: ReadWeight = model.files.read if model.files else runner.memory.read_weight

    checks = list(_check_values(traced, *_interpreters(traced.graph, traced, tokens, read)))
    reference, expected, choices = _reference(model, traced, tokens, read)
    broken = [
        str(weight)
        for weight in model.graph.weights
        if not all(
            np.isfinite(read(one.on(lane))).all() for one in weight.each_expert for lane in range(weight.lanes or 1)
        )
    ]
    kernels, half, prefill, same, later_choices = runner.launches.kernels, count // 2, None, None, None
    if kernels.prefills:
        resumed, later = trace(model.graph, runner, tokens, prefilled=half), expected
        if resumed.choices:  # Prefill rounds otherwise, so it may settle a near-tie otherwise.
            checks += _check_prefill(resumed, tokens[:half], read)
            _, later, later_choices = _reference(model, resumed, tokens, read)
        prefill = judge(resumed.logits, *(part[half:] for part in later))
    if kernels.batch and np.isfinite(logits).all():
        same = _same_replies(runner, tokens)
    first, accuracy = (
        next((check for check in checks if not check.error <= check.limit), None),
        judge(logits, *expected),
    )
    return Verdict(reference, accuracy, len(checks), first, broken, prefill, same, choices, later_choices)


def _interpreters(graph: Graph, traced: Trace, tokens: list[int], read: ReadWeight) -> list[Interpreter]:
    """In fp32 and in bf16, with the kernels' choices."""
    made = (node for layer in graph.layers for node in layer.nodes if node.op in ("route", "select"))
    scored = (node for node in made if node.inputs[0].op != "hashed")
    forced = {node: one.numbers[: graph.lanes] for node, one in zip(scored, traced.choices, strict=True)}
    return [Interpreter(tokens, read, storage, graph.lanes, forced) for storage in _STORAGES]


def _reference(
    model: Model, traced: Trace, tokens: list[int], read: ReadWeight
) -> tuple[str, tuple[Array, Array], Agreement | None]:
    """Its name, its logits in fp32 and in bf16 with the kernels' choices, and how those agree with its own."""
    narrow = model.quantised or model.config.get("quantization_config")  # transformers would round them otherwise.
    if model.folder and model.graph.lanes == 1 and not narrow:
        try:
            require_extra("reference", "comparing with transformers", error=CheckpointError)
            found = transformers_reference(model.folder, tokens, traced.taken)
            return "transformers", (found.fp32, found.bf16), found.agreement if traced.choices else None
        except CheckpointError as error:
            _log.warning("%s", error)
    exact, rounded = _interpreters(model.graph, traced, tokens, read)
    return "NumPy meaning", (exact.logits(model.graph), rounded.logits(model.graph)), None


def _same_replies(runner: Runner, tokens: list[int]) -> bool:
    """Sampled ones, since those depend on more of the logits' bits.

    The requests end one after another, which leaves ever more rows to drafts. The last runs alone, and is greedy.
    """
    seats, half = runner.memory.seats, len(tokens) // 2

    def jobs() -> list[Job]:
        runner.forget()
        prompts = [tokens[n % half :][: 1 + (3 + 2 * n) % half] for n in range(seats + 1)]
        limits = (max(len(prompt) + 1, len(tokens) - n % seats) for n, prompt in enumerate(prompts))
        hows = (Sampling(float(n < seats), seed=n) for n in range(seats + 1))
        return [Job(*given, end_tokens=()) for given in zip(prompts, limits, hows, strict=True)]

    together = jobs()
    run_together(runner, together[:-1], drafts=True)
    run_together(runner, together[-1:], drafts=True)
    for job in (alone := jobs()):
        run_together(runner, [job])
    return [job.tokens for job in together] == [job.tokens for job in alone]


def _check_values(traced: Trace, exact: Interpreter, rounded: Interpreter) -> Iterator[Difference]:
    graph, known = traced.graph, dict[Node, Array]()
    for index, values in groupby(traced.values, lambda one: one.region):
        region, last = graph.regions[index], list(known.values())[-1:]
        known = {node: known[node] for earlier in graph.regions[:index] for _, node in earlier.sent if node in known}
        known |= {region.carry: last[0]} if region.carry else {}
        for one in values:
            node, title = one.node, f"layer {index - 1}" if region in graph.layers else one.routine
            if node.op in ("route", "select") and node.inputs[0].op != "hashed":
                yield _check_choice(title, one.task, node, one.numbers, known, (exact, rounded))
            own = slice(node.width // 2 * (node.op == "route"), None)  # A route's numbers would drown its weights.
            meant = (interpreter.evaluate(node, known)[..., own] for interpreter in (exact, rounded))
            accuracy, main = judge(one.values[..., own], *meant), _main_operator(node, known)
            name = f"{main.op} {main.attribute}" if isinstance(main.attribute, Weight) else main.op
            yield Difference(title, one.task, name, main.where, accuracy.error, _TASK_RATIO * accuracy.bf16_error)
            known[node] = one.values


def _check_prefill(traced: Trace, tokens: list[int], read: ReadWeight) -> Iterator[Difference]:
    both, known = [Interpreter(tokens, read, storage, traced.graph.lanes) for storage in _STORAGES], traced.prefilled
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
    return Difference(title, task, f"the choice of {node.op}", node.where, float(gap), float(limit))


def _main_operator(root: Node, known: dict[Node, Array]) -> Node:
    fused = [node for node in ordered([root], known.__contains__) if node not in known]
    return next((node for node in fused if node.op in ("attention", "linear", "embedding", "lane_sum")), root)
