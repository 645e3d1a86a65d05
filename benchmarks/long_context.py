"""`python -m benchmarks.long_context MODEL`: the rate at which decoding reads a long KV cache."""

from __future__ import annotations

from contextlib import closing
from dataclasses import replace
from statistics import fmean

import click

from kogen.bench.speed import time_replies
from kogen.cli import options
from kogen.cli.measuring import fit_context, require_gpu
from kogen.compiler.spec import BuildSpec
from kogen.engine.load_options import LoadOptions
from kogen.engine.loading import open_runner
from kogen.errors import KogenError
from kogen.runtime.launcher import Sampling

SHORT = 128
_count = click.IntRange(min=1)


def measure(spec: BuildSpec, load: LoadOptions, positions: list[int], tokens: int, repeats: int) -> dict[str, object]:
    """Each position's rate is the bytes that a token reads beyond those of the first, over the time that they add."""
    spec = replace(spec, batching=replace(spec.batching, prefill=True))
    opened, runner, _ = open_runner(spec, fit_context(load, max(positions) + tokens + 1))
    with closing(runner):
        schedule, rows = runner.resident.schedule, list[dict[str, float]]()
        for position in positions:
            us = time_replies(runner, position, tokens, repeats, Sampling()).step_s * 1e6
            size = round(fmean(schedule.bytes_per_token(own) for own in range(position, position + tokens)))
            row = {"position": position, "us_per_token": us, "bytes_per_token": size}
            if rows:
                row["extra_gb_s"] = (size - rows[0]["bytes_per_token"]) / (us - rows[0]["us_per_token"]) / 1e3
            rows.append(row)
        return {"model": opened.name, "card": runner.resident.device.name, "positions": rows}


@click.command()
@click.argument("model")
@click.option("--position", type=click.IntRange(min=SHORT + 1), multiple=True, default=[32768], show_default=True)
@click.option("--tokens", type=_count, default=128, show_default=True, help="Tokens in each reply.")
@click.option("--repeats", type=_count, default=5, show_default=True, help="Replies to take the median of.")
@options.loading
def main(spec: BuildSpec, load: LoadOptions, position: tuple[int, ...], tokens: int, repeats: int) -> None:
    """Time decoding at position 128 and at each --position, and print the figures as JSON."""
    try:
        require_gpu(load, "this benchmark")
        options.print_json(measure(spec, load, [SHORT, *sorted(set(position))], tokens, repeats))
    except KogenError as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()
