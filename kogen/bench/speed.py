"""Times decoding, and states it as a share of the rate at which the same card reads memory."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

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
    """A step of one request that makes and checks drafts. `tokens` counts them and the token before.

    The last two are for drafts that need no model: the distinct experts that the kernel counted in a layer, if it has
    any, and the share of the read rate at which the step reads its bytes.
    """

    tokens: int
    us_per_step: float
    plain_steps: float
    experts_a_step: float | None
    share: float | None


@dataclass(frozen=True)
class Timed:
    """`replies` are the last that were timed, with their prompts."""

    step_s: float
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
    runner: Runner, position: int, tokens: int, repeats: int, sampling: Sampling, batch: int = 1, drafts: bool = False
) -> Timed:
    """The median of whole replies that decode `tokens` positions from `position`, timed from the host.

    The untimed first reply fills the KV cache below `position`, so each timed one is a launch that only decodes.
    """
    prompts, jobs = [_prompt(runner, position + 1, seed) for seed in range(batch)], list[Job]()

    def reply() -> None:
        jobs[:] = (Job(list(prompt), len(prompt) + tokens, sampling, end_tokens=()) for prompt in prompts)
        run_together(runner, jobs, drafts)

    seconds = _median_s(reply, repeats)
    return Timed(seconds / sum(not made.accepted for made in jobs[0].made), [job.tokens for job in jobs])


def time_reading(runner: Runner, tokens: int, repeats: int) -> Reading:
    """Until the first token of the reply, from an empty cache."""
    prompt = _prompt(runner, tokens, 0)

    def read() -> None:
        runner.forget()
        run_together(runner, [Job(list(prompt), tokens + 1, Sampling(), end_tokens=())])

    seconds = _median_s(read, repeats)
    return Reading(tokens, seconds, tokens / seconds)


def _read_by_checking(runner: Runner, positions: range) -> tuple[float | None, float | None]:
    """The experts of a layer, and the bytes, that a step of the last launch read."""
    kernel = runner.launches.kernels.batch
    if kernel is None or kernel.schedule.draft:
        return None, None
    schedule = kernel.schedule
    experts = kernel.experts_a_route() if schedule.routes else None
    taken = {routine.name: experts for routine in schedule.routines if experts}
    return experts, statistics.mean(schedule.bytes_per_token(n, 1, taken) for n in positions)


def measure(runner: Runner, position: int, tokens: int, repeats: int, sampling: Sampling, prompt: int = 0) -> Speed:
    """Of all the kernels that `runner` has. `prompt` is the length of one to read."""
    schedule, device = runner.resident.schedule, runner.resident.device
    batch, drafting = runner.memory.slots, runner.launches.drafting
    timed = partial(time_replies, runner, position, tokens, repeats, sampling)
    single = timed()
    together = timed(batch) if batch > 1 else single
    alone, seconds = single.step_s, together.step_s
    choices = replay(runner, together.replies, position) if schedule.routes else {}
    rate, positions = read_rate(device, schedule.target), range(position, position + tokens)
    draft_step = None
    if drafting:
        checking = timed(drafts=True).step_s
        experts, checked = _read_by_checking(runner, positions)
        share = checked and checked / checking / rate
        draft_step = DraftStep(1 + drafting.drafts, checking * 1e6, checking / alone, experts, share)
    reading = time_reading(runner, prompt, repeats) if prompt else None
    taken = distinct(choices)
    filtered = runner.resident.filters(sampling)
    size = round(statistics.mean(schedule.bytes_per_token(n, batch, taken, filtered) for n in positions))
    timing = (seconds * 1e6, 1 / seconds, size, rate / 1e9, size / seconds / rate)
    several = (batch, batch / seconds, 1 / alone, draft_step, reading)
    routing = summarise(schedule, choices) if choices else None
    return Speed(device.name, position, tokens, repeats, *timing, *several, routing)
