"""Times each phase of prefill on a GPU."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass

from kogen.bench.speed import time_reading
from kogen.engine.runner import Runner
from kogen.ir.geometry import TILE_ROWS
from kogen.ir.prefill import PrefillPhase
from kogen.runtime.gpu import GpuDevice

_REPEATS = 3


@dataclass(frozen=True)
class PhaseTime:
    """Over a whole prompt. Only a product with weights has `tflops`."""

    name: str
    launches: int
    total_us: float
    tflops: float | None


@dataclass(frozen=True)
class PromptProfile:
    """`prompt_us` is the time to the first token when no phase is timed."""

    card: str
    tokens: int
    prompt_us: float
    phases: tuple[PhaseTime, ...]


def _operations(phase: PrefillPhase, tokens: int) -> int:
    if not (phase.multiplies and (stream := phase.task.stream)):
        return 0
    rows = tokens * (stream.route.chosen if stream.route else 1)
    return 2 * rows * stream.tiles * TILE_ROWS * stream.matrices * stream.columns


def profile_prompt(runner: Runner, tokens: int) -> PromptProfile:
    """By events between the launches of the first GPU, as the median of a few readings."""
    prefiller, device = runner.launches.kernels.prefills[0], runner.resident.device
    assert isinstance(device, GpuDevice)
    plain = time_reading(runner, tokens, _REPEATS)
    with prefiller.timing(device) as launched:
        time_reading(runner, tokens, _REPEATS - 1)
    each = len(launched) // _REPEATS
    seconds: dict[str, float] = defaultdict(float)
    operations: Counter[str] = Counter()
    for number, launch in enumerate(launched[:each]):
        seconds[launch.phase.name] += statistics.median(again.seconds for again in launched[number::each])
        operations[launch.phase.name] += _operations(launch.phase, launch.tokens)
    counts = Counter(launch.phase.name for launch in launched[:each])
    phases = (
        PhaseTime(name, counts[name], s * 1e6, operations[name] / s / 1e12 or None) for name, s in seconds.items()
    )
    return PromptProfile(device.name, tokens, plain.first_token_s * 1e6, tuple(phases))


def as_text(model: str, found: PromptProfile) -> str:
    whole = sum(phase.total_us for phase in found.phases)
    width = max((len(phase.name) for phase in found.phases), default=len("phase"))
    lines = [
        f"{model} on {found.card}: a prompt of {found.tokens:,} tokens takes {found.prompt_us / 1e3:,.2f} ms to the "
        f"first token, {found.tokens / found.prompt_us * 1e6:,.0f} tokens/s",
        f"  {'phase':<{width}}  launches    us each   ms in all   share  TFLOP/s",
    ]
    for phase in found.phases:
        rate = f"{phase.tflops:,.0f}" if phase.tflops else "-"
        lines.append(
            f"  {phase.name:<{width}}  {phase.launches:>8}  {phase.total_us / phase.launches:>9,.1f}  "
            f"{phase.total_us / 1e3:>10,.2f}  {phase.total_us / whole:>6.1%}  {rate:>7}"
        )
    return "\n".join([*lines, f"  all phases take {whole / 1e3:,.2f} ms, with the events that time them"])
