"""`python -m benchmarks.drafter.measure`: what a trained drafter gains on held-out prompts, and a failing one loses."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import click

import kogen
from benchmarks.drafter.prompts import HELD_OUT
from benchmarks.lookup import MODEL, OPEN_TOKENS, timed_reply
from benchmarks.turns import loaded_together
from kogen.cli import options
from kogen.engine.drafting import Drafting
from kogen.runtime.batch import DraftMode

RUN = 4  # A token counts as repeated if it ends so many that have come before in its reply.
Timed = tuple[kogen.Reply, float]
Way = tuple[kogen.Engine, Drafting | None]


def repeated_share(ids: Sequence[int]) -> float:
    runs = [tuple(ids[n : n + RUN]) for n in range(len(ids) - RUN + 1)]
    return (len(runs) - len(set(runs))) / len(ids)


def summary(replies: Sequence[Timed], plain: Sequence[Timed], simulated: bool) -> dict[str, Any]:
    """The simulator's time means nothing, so it gives no rates."""
    tokens = sum(len(reply.token_ids) for reply, _ in replies)
    drafted, accepted = sum(reply.drafted for reply, _ in replies), sum(reply.accepted for reply, _ in replies)
    figures = {"drafted": drafted, "accepted": accepted, "acceptance": accepted / drafted if drafted else None}
    figures["tokens_per_round"] = tokens / (tokens - accepted)
    if not simulated:
        seconds, without = ([seconds for _, seconds in side] for side in (replies, plain))
        ratios = [a / b for a, b in zip(without, seconds, strict=True)]
        figures |= {"tokens_per_s": tokens / sum(seconds), "ratio": sum(without) / sum(seconds)}
        figures |= {"median_ratio": statistics.median(ratios), "least_ratio": min(ratios)}
    return figures


def answer(way: Way, prompt: str, tokens: int) -> Timed:
    """The ways share an engine, and none may gain by what another has left in its cache."""
    engine, drafting = way
    engine._runner.forget()
    engine._runner.launches.drafting = drafting
    if drafting and drafting.mode is DraftMode.FAILING:
        drafting.failed = 0  # It would otherwise learn from earlier replies not to try.
    return timed_reply(engine, prompt, tokens)


def compare(ways: dict[str, Way], prompts: Sequence[str], tokens: int) -> dict[str, Any]:
    """Each prompt is answered in every way by turns, after one that is not timed."""
    for way in ways.values():
        answer(way, "Hello.", min(tokens, 16))
    turns = [{name: answer(way, prompt, tokens) for name, way in ways.items()} for prompt in prompts]
    if any(reply != turn["plain"][0] for turn in turns for reply, _ in turn.values()):
        raise click.ClickException("drafts changed a reply, which is a fault in kogen")
    replies, simulated = [turn["plain"][0].token_ids for turn in turns], ways["plain"][0].device == "simulator"
    fresher = sorted(range(len(replies)), key=lambda n: repeated_share(replies[n]))[: max(1, len(replies) // 2)]

    def over(chosen: Sequence[int]) -> dict[str, Any]:
        own = {name: [turns[n][name] for n in chosen] for name in ways}
        count = sum(len(replies[n]) for n in chosen)
        return {
            "tokens": count,
            "distinct_tokens": len({token for n in chosen for token in replies[n]}),
            "repeated_share": sum(repeated_share(replies[n]) * len(replies[n]) for n in chosen) / count,
            **{name: summary(own[name], own["plain"], simulated) for name in ways},
        }

    return {"all": over(range(len(replies))), "less_repetitive_half": over(fresher), "replies": replies}


@click.command()
@click.argument("drafter")
@click.option("--model", default=MODEL, show_default=True)
@click.option("--tokens", type=click.IntRange(min=1), default=OPEN_TOKENS, show_default=True, help="The most a reply.")
@click.option("--prompts", type=click.IntRange(1, len(HELD_OUT)), default=len(HELD_OUT), show_default=True)
@click.option("--draft-tokens", type=click.IntRange(min=1), default=3, show_default=True, help="In a fixed round.")
@options.device
def main(drafter: str, model: str, tokens: int, prompts: int, draft_tokens: int, device: str) -> None:
    """Answer the held-out prompts greedily, and print the figures as JSON for `benchmarks.drafter.reference`.

    `plain` has no drafter. `default` is `--draft DRAFTER`, and `failing` the same with made-up drafts and no lookup.
    `fixed` makes all drafts in every round and takes none from lookup, so its acceptance is the drafter's own.
    """
    try:
        load = partial(kogen.load, model, device=device)
        with loaded_together(partial(load, draft=drafter), load) as (engine, plain):
            default = engine._runner.launches.drafting
            assert default
            fixed = replace(default, mode=DraftMode.FIXED, drafts=min(draft_tokens, default.drafts))
            own = {"default": default, "fixed": fixed, "failing": replace(default, mode=DraftMode.FAILING)}
            ways: dict[str, Way] = {"plain": (plain, None), **{name: (engine, way) for name, way in own.items()}}
            figures = compare(ways, list(HELD_OUT.values())[:prompts], tokens)
            options.print_json({"device": plain.device, "draft_tokens": fixed.drafts, **figures})
    except kogen.KogenError as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()
