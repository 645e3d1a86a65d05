"""`python -m benchmarks.head_filter`: whether the head filter changes any token, what it gains, and what survives."""

from __future__ import annotations

import statistics
import time
from collections.abc import Sequence
from functools import partial
from itertools import count
from typing import Any

import click

import kogen
from benchmarks.lookup import MODEL
from benchmarks.turns import loaded_together
from kogen.cli import options

SETTINGS: dict[str, dict[str, Any]] = {
    "greedy": {},
    "sampled": {"temperature": 0.8},
    "top-k, top-p and a penalty": {"temperature": 0.7, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1},
    "min-p": {"temperature": 1.0, "min_p": 0.05},
    "top-p alone": {"temperature": 0.8, "top_p": 0.9},
}
TASKS = ("Write a story about", "Explain", "Write a Python program about", "List ten facts about", "Write a poem on")
TOPICS = ("the sea", "prime numbers", "a lost dog", "volcanoes", "the Roman army", "baking bread", "chess", "the moon")
REPLY_TOKENS = 128
_COUNTED_EVERY = 64  # Steps, for one whose survivors are counted.


def prompt_of(number: int, has_text: bool) -> Any:
    if not has_text:
        return [number % 50, number // 50]
    text = f"{TASKS[number % len(TASKS)]} {TOPICS[number % len(TOPICS)]}, in {100 + 10 * number} words."
    return [{"role": "user", "content": text}]


def survivors_of(engines: Sequence[kogen.Engine], tokens: list[int], settings: dict[str, Any], seed: int) -> int:
    """In the step after `tokens`. Any other row keeps a lower bound, so they are the logits on which both agree."""
    for engine in engines:
        engine.generate(tokens, 1, seed=seed, **settings)
    logits, bounds = (engine._runner.resident.last_logits() for engine in engines)
    return int((logits == bounds).sum())


def compare(full: kogen.Engine, filtered: kogen.Engine, settings: dict[str, Any], tokens: int, has_text: bool) -> Any:
    """The engines answer the same prompts by turns, until each has made `tokens`. A rate is the median reply's."""
    made, changed, rates, survivors = 0, 0, (list[float](), list[float]()), list[int]()
    for number in count():
        prompt, length = full._prompts.encode(prompt_of(number, has_text)), min(REPLY_TOKENS, tokens - made)
        sides = []
        for side, engine in enumerate((full, filtered)):
            engine.generate(prompt, 1)  # So that the timed request only decodes.
            start = time.perf_counter()
            sides.append(engine.generate(prompt, length, seed=number, **settings).token_ids)
            rates[side].append(len(sides[side]) / (time.perf_counter() - start))
        changed += sides[0] != sides[1]
        # From the reply's end backwards, the KV cache has all but the last token, so each count takes one step.
        for known in range(len(sides[0]) - 1, -1, -_COUNTED_EVERY):
            survivors.append(survivors_of((full, filtered), prompt + sides[0][:known], settings, number))
        if (made := made + len(sides[0])) >= tokens:
            break

    figures: dict[str, Any] = {"tokens": made, "changed_replies": changed}
    figures["survivors"] = {"mean": statistics.fmean(survivors), "median": statistics.median(survivors)}
    figures["survivors"] |= {"most": max(survivors), "steps": len(survivors)}
    if full.device != "simulator":
        without, using = map(statistics.median, rates)
        figures |= {"full_tokens_per_s": without, "filtered_tokens_per_s": using, "ratio": using / without}
    return figures


@click.command()
@click.argument("model", default=MODEL)
@click.option("--tokens", type=click.IntRange(min=1), default=4096, show_default=True, help="For each way to sample.")
@options.device
def main(model: str, tokens: int, device: str) -> None:
    """Decode with and without the head filter, print the figures as JSON, and fail if any token differs."""

    def load(choice: str) -> kogen.Engine:
        return kogen.load(model, device=device, context=1024, prefill=False, knobs={"head_filter": choice})

    try:
        with loaded_together(partial(load, "none"), partial(load, "int8")) as (full, filtered):
            has_text = full._model.files is not None and full._tokenizer is not None
            figures = {name: compare(full, filtered, settings, tokens, has_text) for name, settings in SETTINGS.items()}
        options.print_json({"model": model, "device": full.device, **figures})
    except kogen.KogenError as error:
        raise click.ClickException(str(error)) from None
    if any(own["changed_replies"] for own in figures.values()):
        raise click.ClickException("the head filter changed a reply, which is a fault in kogen")


if __name__ == "__main__":
    main()
