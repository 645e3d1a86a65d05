"""`python -m benchmarks.serving`: what HTTP costs, and whether the server holds up under mixed load."""

from __future__ import annotations

from typing import Any

import click

import kogen
from benchmarks.rows import POSITION, REPEATS, TOKENS
from benchmarks.serving.agents import take_turns
from benchmarks.serving.client import started
from benchmarks.serving.schema import under_a_schema
from benchmarks.serving.soak import soak
from benchmarks.serving.speed import against_bench, ceiling
from kogen.cli import options
from kogen.models.source import open_model

_count = click.IntRange(min=1)


@click.command(context_settings={"show_default": True})
@click.argument("model", default="llama-3.2-1b")
@click.option(
    "--part",
    "parts",
    type=click.Choice(["speed", "schema", "soak", "ceiling", "agents"]),
    multiple=True,
    default=["speed", "soak"],
)
@click.option("--position", type=click.IntRange(min=0), default=POSITION, help="The first one timed.")
@click.option("--tokens", type=_count, multiple=True, default=[TOKENS, 1024], help="The lengths of timed replies.")
@click.option("--repeats", type=_count, default=REPEATS)
@click.option("--requests", type=_count, default=2000, help="Of the soak.")
@click.option("--clients", type=click.IntRange(1, 32), default=16, help="Of the soak.")
@click.option("--soak-tokens", type=_count, default=128, help="The most in a reply of the soak.")
@click.option("--batch", type=_count, default=8, help="Of the soak and the ceiling.")
@click.option("--seed", type=int, default=0)
@options.device
def main(
    model: str,
    parts: tuple[str, ...],
    position: int,
    tokens: tuple[int, ...],
    repeats: int,
    requests: int,
    clients: int,
    soak_tokens: int,
    batch: int,
    seed: int,
    device: str,
) -> None:
    """Start `kogen serve MODEL` on loopback, measure it, and print the figures as JSON. A wrong reply exits with 1.

    `speed` compares one streamed request with `kogen bench`. `schema` compares a chat under a JSON schema with a free
    one. `soak` sends mixed requests from many clients. `ceiling` puts a stand-in in the kernel's place, with no GPU.
    `agents` counts the prompt tokens that are read for four agents with one system prompt, under default settings.
    """
    figures: dict[str, Any] = {"model": model}
    try:
        if "speed" in parts:
            figures["speed"] = against_bench(model, device, position, tokens, repeats)
        if "schema" in parts:
            figures["schema"] = under_a_schema(model, device, max(tokens), repeats)
        if "ceiling" in parts:
            figures["ceiling"] = ceiling(model, position, tokens, repeats, batch)
        if "agents" in parts:
            with started("kogen", "serve", model, "--port=0", f"--device={device}") as (_, port):
                figures["agents"] = take_turns(port)
        if "soak" in parts:
            vocabulary = open_model(model, None, weights=False).graph.vocabulary
            with started("kogen", "serve", model, "--port=0", f"--device={device}", f"--batch={batch}") as (_, port):
                figures["soak"] = soak(port, requests, clients, vocabulary, soak_tokens, seed)
    except kogen.KogenError as error:
        raise click.ClickException(str(error)) from None
    finally:
        options.print_json(figures)
    if wrong := figures.get("soak", {}).get("wrong"):
        raise click.ClickException(f"{wrong} replies were wrong")


if __name__ == "__main__":
    main()
