"""`python -m benchmarks.logprobs`: what log-probabilities cost, and whether they are those of the kernel's logits."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import click
import numpy as np

import kogen
from benchmarks.lookup import MODEL
from kogen.cli import options

PROMPT, REPEATS = [1, 2, 3], 5
_TOLERANCE = 1e-4


def median_seconds(work: Callable[[], object]) -> float:
    seconds = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def largest_error(engine: kogen.Engine, reply: kogen.Reply) -> float:
    """Against a log-softmax in fp64, for each token and for the likeliest ones in order."""
    logits = engine.logits(PROMPT + reply.token_ids[:-1])[len(PROMPT) - 1 :].astype(np.float64)
    expected = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    errors = [
        np.subtract(
            np.array([one.logprob for one in (entry, *entry.top)], np.float64),
            [row[entry.token_id], *-np.sort(-row)[: len(entry.top)]],
        )
        for entry, row in zip(reply.logprobs or (), expected, strict=True)
    ]
    return float(np.abs(errors).max())


def measure(engine: kogen.Engine, tokens: int) -> dict[str, Any]:
    generate = partial(engine.generate, PROMPT, tokens, 0.8, seed=1, min_tokens=tokens)
    plain, reported = generate(), generate(logprobs=20)
    figures: dict[str, Any] = {"same_reply": plain.token_ids == reported.token_ids}
    figures["largest_error"] = largest_error(engine, reported)
    if engine.device != "simulator":
        seconds = {str(count): median_seconds(partial(generate, logprobs=count)) for count in (None, 0, 5, 20)}
        figures["tokens_per_s_by_logprobs"] = {count: tokens / taken for count, taken in seconds.items()}
        score = partial(engine.generate, plain.token_ids, 0, prompt_logprobs=1)
        figures["prompt_tokens_per_s"] = tokens / median_seconds(score)
    return figures


@click.command()
@click.argument("model", default=MODEL)
@click.option("--tokens", type=click.IntRange(1, 1000), default=256, show_default=True, help="Of each reply.")
@click.option("--batch", type=int, default=1, show_default=True, help="A batch kernel scores prompts in its rows.")
@options.device
def main(model: str, tokens: int, batch: int, device: str) -> None:
    """Sample with and without log-probabilities, print the figures as JSON, and fail if any is wrong."""
    try:
        with kogen.load(model, device=device, context=1024, batch=batch, prefill=False) as engine:
            figures = measure(engine, tokens)
            options.print_json({"model": model, "device": engine.device, "batch": batch, **figures})
    except kogen.KogenError as error:
        raise click.ClickException(str(error)) from None
    if not (figures["same_reply"] and figures["largest_error"] <= _TOLERANCE):
        raise click.ClickException("log-probabilities are wrong or changed the reply, which is a fault in kogen")


if __name__ == "__main__":
    main()
