"""`python -m benchmarks.all_reduce`: the time of an all-reduce over 8 ranks, by the kernel's own code."""

from __future__ import annotations

import json
import tempfile
from functools import partial
from pathlib import Path

import click

import kogen
import kogen.dsl as kg
from benchmarks.turns import loaded_together
from kogen.bench.speed import time_replies
from kogen.checkpoint.config import Config
from kogen.cli import measuring, options
from kogen.compiler.spec import BuildSpec
from kogen.engine.load_options import LoadOptions
from kogen.engine.loading import open_runner
from kogen.engine.runner import Runner
from kogen.runtime.launcher import Sampling

RANKS, LAYERS, TOKENS, REPEATS = 8, 16, 64, 9
FEW, MANY = 1, 9  # Rounds a layer.


def forward(tokens: kg.Ids, w: kg.Parameter, c: Config) -> kg.Tensor:
    """Each round waits for the one before: its norm has every block read the whole of that sum."""
    lanes = kg.Lanes(RANKS)

    def layer(x: kg.Tensor, _: int) -> kg.Tensor:
        for _ in range(c.rounds):
            x = lanes.sum(kg.rms_norm(x, None, 1e-6))
        return x + kg.linear(kg.linear(x, lanes.own(w.narrow), 8), lanes.own(w.widen), c.values)

    x = kg.layers(layer, kg.embedding(tokens, w.table, 8 * RANKS, c.values), c.layers)
    return lanes.concat(kg.linear(x, lanes.own(w.head), 8))


def load(values: int, rounds: int, shared_gpu: bool) -> Runner:
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder) / "all-reduce.json"
        config.write_text(json.dumps({"values": values, "rounds": rounds, "layers": LAYERS}))
        spec = BuildSpec.of(config, arch=forward, tp=RANKS, shared_gpu=shared_gpu)
        return open_runner(spec, LoadOptions(context=TOKENS + 1))[1]


@click.command()
@click.option("--values", type=click.IntRange(1, 16384), default=3072, show_default=True)
@click.option("--shared-gpu/--eight-gpus", default=True, help="One GPU plays all ranks, or each has its own.")
def main(values: int, shared_gpu: bool) -> None:
    """Time two models that differ only in their rounds a layer, and print the difference as JSON.

    A round includes a norm of the sum, so the figure is an upper bound.
    """
    try:
        measuring.require_gpu(LoadOptions(), "this benchmark")
        with loaded_together(*(partial(load, values, rounds, shared_gpu) for rounds in (FEW, MANY))) as runners:
            card = runners[0].memory.device.name
            few, many = (time_replies(runner, 0, TOKENS, REPEATS, Sampling()).step_s for runner in runners)
    except kogen.KogenError as error:
        raise click.ClickException(str(error)) from None
    us = (many - few) / (LAYERS * (MANY - FEW)) * 1e6
    options.print_json({"card": card, "ranks": RANKS, "shared_gpu": shared_gpu, "values": values, "us_per_round": us})


if __name__ == "__main__":
    main()
