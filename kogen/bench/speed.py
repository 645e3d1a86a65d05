"""Times decoding, and states it as a share of the rate at which the same card reads memory."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from kogen.bench.rounds import Projection, accepted_for, bytes_read, project, whole_rounds
from kogen.bench.routing import RoutingStatistics, distinct, replay, summarise
from kogen.bench.together import run_together
from kogen.engine.jobs import Job
from kogen.engine.runner import Runner
from kogen.ir.geometry import TILE_ROWS, tile_bytes
from kogen.render import abi
from kogen.render.support import SUPPORT_THREADS, render_support
from kogen.runtime.device import Device
from kogen.runtime.launcher import Sampling
from kogen.target.schema import Target

_READ_BYTES = 16 << 30  # Hundreds of times any cache, and long enough to hide a launch.
_READ_COLUMNS = 4096
_READ_BLOCKS_PER_SM = (1, 2, 4)
_BYTES_PER_THREAD_TURN = 8 * 16
_READS_TIMED_TOGETHER = 4
_WAIT_S = 60.0


@dataclass(frozen=True)
class DraftStep:
    """A round of one request. `tokens` counts its drafts and the token before, of which it keeps `assumed_tokens`.

    `plain_us` is a step of the model with no drafter. `experts_a_step` are the distinct ones that the kernel counted in
    a layer of the model, and `share` is that of the read rate at which the round reads its bytes.
    """

    tokens: int
    assumed_tokens: int
    us_per_step: float
    plain_us: float
    plain_steps: float
    experts_a_step: float | None
    share: float
    projected: Projection | None

    def against(self, plain_us: float) -> DraftStep:
        projected = self.projected and project(self.projected.acceptance_length, self.us_per_step, plain_us)
        return replace(self, plain_us=plain_us, plain_steps=self.us_per_step / plain_us, projected=projected)


@dataclass(frozen=True)
class Timed:
    """`replies` are the last that were timed, with their prompts."""

    step_s: float
    steps: int
    replies: list[list[int]]


@dataclass(frozen=True)
class Reading:
    tokens: int
    first_token_s: float
    tokens_per_s: float


@dataclass(frozen=True)
class Speed:
    """Times and rates are those of each request in the batch, without drafts. `bytes_per_token` are a whole step's."""

    card: str
    position: int
    tokens: int
    repeats: int
    us_per_token: float
    tokens_per_s: float
    bytes_per_token: int
    read_gb_s: float
    share: float
    batch: int
    total_tokens_per_s: float
    alone_tokens_per_s: float
    draft_step: DraftStep | None
    prompt: Reading | None
    routing: RoutingStatistics | None


def _median_s(run: Callable[[], object], repeats: int) -> float:
    """Of the runs after a first that is not timed."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def read_rate(device: Device, target: Target) -> float:
    """Bytes a second of a kernel that only reads random data, at the best of a few grid sizes."""
    binary = device.compile(render_support(device.prelude, target), target.architecture)
    fill, read = (device.load(binary, name, SUPPORT_THREADS) for name in ("fill_random", "read_plain"))
    stride = tile_bytes(_READ_COLUMNS, target.compute.lanes)
    size = min(_READ_BYTES, device.free_bytes() // 2) // stride * stride
    address = device.allocate(size)

    def rate(blocks: int) -> float:
        turn = blocks * SUPPORT_THREADS * _BYTES_PER_THREAD_TURN
        whole = size // turn * turn

        def run() -> None:
            for _ in range(_READS_TIMED_TOGETHER):
                read.launch(abi.READ.native(address, address, whole // 16), blocks)
            device.wait(_WAIT_S)

        return _READS_TIMED_TOGETHER * whole / _median_s(run, 5)

    try:
        rows = size // stride * TILE_ROWS
        matrix = {"rows": rows, "last_row": rows - 1, "columns": _READ_COLUMNS, "drawn_columns": _READ_COLUMNS}
        fill.launch(abi.FILL.native(to=address, tile_stride=stride, bound=1.0, **matrix), 4 * device.sms)
        return max(rate(per_sm * device.sms) for per_sm in _READ_BLOCKS_PER_SM)
    finally:
        device.free(address)


def _prompt(runner: Runner, length: int, seed: int) -> list[int]:
    return list(np.random.default_rng(seed).integers(runner.resident.schedule.vocabulary, size=length).tolist())


def time_replies(
    runner: Runner,
    position: int,
    tokens: int,
    repeats: int,
    sampling: Sampling,
    batch: int = 1,
    accepted: int | None = None,
) -> Timed:
    """The median of whole replies that decode `tokens` positions from `position`, timed from the host.

    The untimed first reply fills the KV cache below `position`, so each timed one is a launch that only decodes.
    With `accepted`, a step is a round with all drafts, which pretends to accept so many.
    """
    prompts, jobs = [_prompt(runner, position + 1, seed) for seed in range(batch)], list[Job]()

    def reply() -> None:
        jobs[:] = (Job(list(prompt), len(prompt) + tokens, sampling, end_tokens=()) for prompt in prompts)
        run_together(runner, jobs, accepted is not None, accepted)

    seconds = _median_s(reply, repeats)
    steps = sum(not made.accepted for made in jobs[0].made)
    return Timed(seconds / steps, steps, [job.tokens for job in jobs])


def further_step_us(timed: Callable[..., Timed], tokens: int, drafts: int = 0, accepted: int | None = None) -> float:
    """What each step after the first adds to a reply, if that is long enough to show it.

    This leaves out the launch, which would weigh more on a few rounds than on the plain steps of as many tokens.
    `timed` is `time_replies` with all but its `tokens` and `accepted`.
    """
    lengths = (1 + drafts, whole_rounds(tokens, drafts, accepted or 0))
    one, many = (timed(tokens=length, accepted=accepted) for length in lengths)
    added = many.step_s * many.steps - one.step_s
    return 1e6 * (added / (many.steps - 1) if added > 0 and many.steps > 1 else many.step_s)


def time_reading(runner: Runner, tokens: int, repeats: int) -> Reading:
    """Until the first token of the reply, from an empty cache."""
    prompt = _prompt(runner, tokens, 0)

    def read() -> None:
        runner.forget()
        run_together(runner, [Job(list(prompt), tokens + 1, Sampling(), end_tokens=())])

    seconds = _median_s(read, repeats)
    return Reading(tokens, seconds, tokens / seconds)


def measure(
    runner: Runner,
    position: int,
    tokens: int,
    repeats: int,
    sampling: Sampling,
    prompt: int = 0,
    acceptance_length: float | None = None,
) -> Speed:
    """Of all the kernels that `runner` has. `prompt` is the length of one to read."""
    schedule, device = runner.resident.schedule, runner.resident.device
    batch, drafting = runner.memory.slots, runner.launches.drafting
    accepted = accepted_for(acceptance_length, drafting.drafts if drafting else 0)
    timed = partial(time_replies, runner, position, repeats=repeats, sampling=sampling)
    single = timed(tokens)
    together = timed(tokens, batch=batch) if batch > 1 else single
    alone, seconds = single.step_s, together.step_s
    choices = replay(runner, together.replies, position) if schedule.routes else {}
    rate, positions = read_rate(device, schedule.target), range(position, position + tokens)
    draft_step = None
    if drafting:
        drafts = drafting.drafts
        plain_us, us = further_step_us(timed, tokens), further_step_us(timed, tokens, drafts, accepted)
        experts, read = bytes_read(runner, positions, drafts)
        share, projected = read / us * 1e6 / rate, project(acceptance_length, us, plain_us)
        draft_step = DraftStep(1 + drafts, 1 + accepted, us, plain_us, us / plain_us, experts, share, projected)
    reading = time_reading(runner, prompt, repeats) if prompt else None
    taken = distinct(choices)
    filtered = runner.resident.filters(sampling)
    size = round(statistics.mean(schedule.bytes_per_token(n, batch, taken, filtered) for n in positions))
    return Speed(
        card=device.name,
        position=position,
        tokens=tokens,
        repeats=repeats,
        us_per_token=seconds * 1e6,
        tokens_per_s=1 / seconds,
        bytes_per_token=size,
        read_gb_s=rate / 1e9,
        share=size / seconds / rate,
        batch=batch,
        total_tokens_per_s=batch / seconds,
        alone_tokens_per_s=1 / alone,
        draft_step=draft_step,
        prompt=reading,
        routing=summarise(schedule, choices) if choices else None,
    )
