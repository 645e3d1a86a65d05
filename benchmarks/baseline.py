"""Compile MODEL in PyTorch, time it from POSITION as `kogen bench` would, and print the figures as JSON.

Given READY, it makes that file when it has compiled, and starts timing at a line on standard input.
"""

from __future__ import annotations

import json
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import click
import filelock
import torch
import torch._inductor.config
import torch._inductor.runtime.benchmarking

from benchmarks.decoder import Decoder
from benchmarks.rows import POSITION, REPEATS, TOKENS
from benchmarks.turns import await_turn
from kogen.errors import DeviceError, KogenError
from kogen.models.source import open_model

_WARM_UP_STEPS = 3


def tune_in_turns(lock: Path | None) -> None:
    """Inductor chooses among kernels by timing them. Other rows' trials at the same time would spoil its choice."""
    timer, turn = torch._inductor.runtime.benchmarking.benchmarker, filelock.FileLock(lock) if lock else None
    original = timer.benchmark_gpu

    def alone(*arguments: Any, **options: Any) -> Any:
        await_turn()
        with turn.acquire(poll_interval=0.005) if turn else nullcontext():
            return original(*arguments, **options)

    timer.benchmark_gpu = alone


def capture(decoder: Decoder, token: torch.Tensor, at: torch.Tensor) -> Callable[[], None]:
    """One step, compiled, as a CUDA graph."""
    torch._inductor.config.coordinate_descent_tuning = True  # Also turns products with one row into tuned reductions.
    step = torch.compile(decoder.step, fullgraph=True, dynamic=False)
    for _ in range(_WARM_UP_STEPS):
        step(token, at)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step(token, at)
    torch.cuda.synchronize()
    return lambda: graph.replay()


def us_per_token(replay: Callable[[], None], decoder: Decoder, at: torch.Tensor, position: int) -> float:
    """The median of whole replies, timed from the host, after one that is not timed."""
    last = decoder.layers[-1].values[:, :, position + TOKENS - 1]
    last.zero_()
    times = []
    for _ in range(REPEATS + 1):
        start = time.perf_counter()
        at.fill_(position)
        for _ in range(TOKENS):
            replay()
        reached = at.item()  # Waits for the card.
        times.append(time.perf_counter() - start)
    if reached != position + TOKENS or not last.any() or not last.isfinite().all():
        raise DeviceError("the replayed graph did not decode: it left no finite value for the reply's last position")
    return statistics.median(times[1:]) / TOKENS * 1e6


@click.command(help=__doc__)
@click.argument("model")
@click.argument("position", type=int, default=POSITION)
@click.argument("ready", type=click.Path(path_type=Path), required=False)
def main(model: str, position: int, ready: Path | None) -> None:
    try:
        if not torch.cuda.is_available():
            raise DeviceError(f"PyTorch {torch.__version__} finds no GPU; install a build for yours")
        torch.manual_seed(0)
        torch.set_grad_enabled(False)
        tune_in_turns(ready.with_name("tuning.lock") if ready else None)
        decoder = Decoder(open_model(model, None, weights=True), position + TOKENS, torch.bfloat16, "cuda")
        token, at = (torch.zeros(1, dtype=torch.long, device="cuda") for _ in range(2))
        replay = capture(decoder, token, at)
        await_turn()
        if ready:
            ready.touch()
        if not ready or sys.stdin.readline():
            us = us_per_token(replay, decoder, at, position)
            about = {"card": torch.cuda.get_device_name(), "torch": torch.__version__}
            print(json.dumps({**about, "us_per_token": us, "tokens_per_s": 1e6 / us}))
    except KogenError as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()
