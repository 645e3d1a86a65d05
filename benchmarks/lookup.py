"""`python -m benchmarks.lookup`: what drafts by lookup gain or lose on real text."""

from __future__ import annotations

import statistics
import time
from functools import partial
from pathlib import Path
from typing import Any

import click

import kogen
from benchmarks.turns import loaded_together
from kogen.cli import options

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = Path(__file__).parent / "prompts"
OPEN_TOKENS = 256  # A small model's open-ended reply goes on to repeat itself, which would flatter lookup.


def timed_reply(engine: kogen.Engine, text: str, tokens: int) -> tuple[kogen.Reply, float]:
    """The seconds leave out the prompt, which a request of one token has read before."""
    messages = [{"role": "user", "content": text}]
    engine.generate(messages, 1)
    start = time.perf_counter()
    reply = engine.generate(messages, tokens)
    return reply, time.perf_counter() - start


def compare(plain: kogen.Engine, lookup: kogen.Engine, text: str, tokens: int, repeats: int) -> dict[str, Any]:
    """By turns. The simulator's time means nothing, so there it runs once and gives no rates."""
    simulated = plain.device == "simulator"
    turns = [[timed_reply(engine, text, tokens) for engine in (plain, lookup)] for _ in range(simulated or repeats)]
    reply = turns[-1][1][0]
    if any(other != reply for turn in turns for other, _ in turn):
        raise click.ClickException("lookup changed the reply, which is a fault in kogen")
    count = len(reply.token_ids)
    figures: dict[str, Any] = {"tokens": count, "drafted": reply.drafted, "accepted": reply.accepted}
    figures |= {"acceptance": reply.acceptance, "tokens_per_step": count / (count - reply.accepted)}
    if not simulated:
        without, using = (
            count / statistics.median(seconds for _, seconds in side) for side in zip(*turns, strict=True)
        )
        figures |= {"plain_tokens_per_s": without, "lookup_tokens_per_s": using, "ratio": using / without}
    return {**figures, "reply": reply.text}


@click.command()
@click.argument("model", default=MODEL)
@click.option("--tokens", type=click.IntRange(min=1), default=512, show_default=True, help="The most in a reply.")
@click.option("--repeats", type=click.IntRange(min=1), default=9, show_default=True)
@click.option("--draft-tokens", type=int, help="As for `kogen run`.")
@options.device
def main(model: str, tokens: int, repeats: int, draft_tokens: int | None, device: str) -> None:
    """Answer each prompt in benchmarks/prompts greedily, with and without lookup, and print the figures as JSON.

    MODEL needs a tokenizer and a chat template, so it cannot have random weights.
    """
    try:
        load = partial(kogen.load, model, device=device)
        with loaded_together(load, partial(load, speculate="lookup", draft_tokens=draft_tokens)) as (plain, lookup):
            texts = {path.stem: path.read_text().strip() for path in sorted(PROMPTS.glob("*.txt"))}
            limits = {name: min(tokens, OPEN_TOKENS) if name == "open" else tokens for name in texts}
            figures = {name: compare(plain, lookup, text, limits[name], repeats) for name, text in texts.items()}
            options.print_json({"model": model, "device": plain.device, **figures})
    except kogen.KogenError as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()
