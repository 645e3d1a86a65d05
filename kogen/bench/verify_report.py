"""The verdict of `kogen verify`, as text and as figures."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from kogen.bench.accuracy import ALLOWED_RATIO, Accuracy, Range
from kogen.bench.port import PORT_RATIO
from kogen.bench.verify import Verdict

_log = logging.getLogger("kogen")


def as_figures(verdict: Verdict) -> dict[str, Any]:
    if verdict.not_compared:  # Nobody reads all the figures of a check that has passed.
        _log.warning("nothing was compared with transformers: %s", verdict.not_compared)
    figures = asdict(verdict)
    figures["accuracy"]["limit"] = verdict.accuracy.limit
    if verdict.prefill:
        figures["prefill"]["limit"] = verdict.prefill.limit
    return figures


def as_lines(verdict: Verdict, device: str) -> Iterator[str]:
    yield from _logits(verdict, device)
    yield from _kernels(verdict)
    yield from _coverage(verdict)
    if verdict.not_compared:
        yield f"NOT compared with transformers: {verdict.not_compared}"
    if not verdict.passed:
        yield "FAIL"
    elif verdict.not_compared:
        yield "PASS for the kernel only: nothing has checked that the architecture is the right model"
    else:
        yield "PASS"


def _errors(found: Accuracy | Range, ratio: float = ALLOWED_RATIO) -> str:
    return f"error {found.error:.2e}, limit {found.limit:.2e} ({ratio} times the bf16 error, {found.bf16_error:.2e})"


def _logits(verdict: Verdict, device: str) -> Iterator[str]:
    worst, port = verdict.worst_range, verdict.port
    yield (
        f"logits of {verdict.tokens:,} tokens on the {device}, against {verdict.reference} in fp32: "
        f"{_errors(verdict.accuracy)}"
    )
    if worst.last - worst.first + 1 < verdict.tokens:
        yield f"  at worst, over positions {worst.first}-{worst.last}: {_errors(worst)}"
    if port:
        yield f"the architecture alone, on {port.tokens:,} tokens in NumPy, against transformers in fp32:"
        yield f"  at worst, over positions {port.worst.first}-{port.worst.last}: {_errors(port.worst, PORT_RATIO)}"
        if port.other_choices:
            yield f"  {port.other_choices:,} choices of experts or cache entries are not those of transformers"
        if not (port.worst.passed or verdict.not_finite):
            yield "so the architecture, as written in the DSL, is not the model that transformers runs"


def _kernels(verdict: Verdict) -> Iterator[str]:
    if first := verdict.first_difference:
        yield (
            f"first difference: {first.operator} in {first.region} (task {first.task}), written at {first.where}: "
            f"error {first.error:.2e}, limit {first.limit:.2e}"
        )
        if first.own_operators:
            yield f"  the value includes your own {', '.join(first.own_operators)}; compare the C++ with the NumPy"
    else:
        yield f"all {verdict.values_checked} stored values are what their operators mean"
    if choices := verdict.choices:
        yield (
            f"the references follow the kernel's {choices.choices:,} choices: {choices.near_ties} are near-ties that "
            f"fp32 decides otherwise, and {choices.unexplained} differ by more"
        )
    if verdict.not_finite:
        yield f"weights that are not finite: {', '.join(verdict.not_finite)}"
    if verdict.prefill:
        yield f"logits after prefill: {_errors(verdict.prefill)}"
    if choices := verdict.prefill_choices:
        yield f"choices with prefill: {choices.near_ties} are near-ties, and {choices.unexplained} differ by more"
    if verdict.same_replies is not None:
        yield f"the batch kernel gives {'the same' if verdict.same_replies else 'OTHER'} replies"


def _coverage(verdict: Verdict) -> Iterator[str]:
    for passed in verdict.reached:
        yield f"reached {passed.name} of {passed.value:,} ({passed.source})"
    for missed in verdict.unreached:
        how = " by the kernel, only by the architecture alone" if missed.port_checked else ""
        yield f"NOT reached{how}: {missed.name} of {missed.value:,.10g} ({missed.source})"
        yield f"  {missed.reason}; {missed.remedy}"
