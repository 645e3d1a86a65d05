"""`python -m benchmarks.inner_loops`: the cycles a stage that kogen derives for a loop, beside those that it takes.

Memory must not be the bound. Either a few blocks do all the work, or the task is so short that its stages are waiting.
"""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np

from kogen.cli import options
from kogen.compiler.pipeline import render
from kogen.compiler.result import Build
from kogen.compiler.spec import BuildSpec
from kogen.engine.load_options import LoadOptions
from kogen.engine.loading import open_runner
from kogen.profile.recording import Timeline, record
from kogen.render.abi import Phase
from kogen.runtime.launcher import Sampling
from kogen.toolchain.check import sass
from tools.costs import DENSE, EXPERTS, KNOBS

POSITION, TOKENS = 8, 16
_FEW_BLOCKS = {"blocks": 16, "copies_in_flight": 8}
_NVFP4 = {**DENSE, "quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}
_MLP = ("gate_up", "down_proj")


class Case(NamedTuple):
    config: Mapping[str, Any]
    weights: str | None
    knobs: Mapping[str, int]
    tasks: tuple[str, ...]


# With few blocks, the producer warps would be the bound of 16-bit weights and of experts.
CASES = {
    "16-bit": Case(DENSE, None, {}, ("o_proj",)),
    "fp8": Case(DENSE, "fp8", _FEW_BLOCKS, _MLP),
    "lossless": Case(DENSE, "lossless", _FEW_BLOCKS, _MLP),
    "int4": Case(DENSE, "int4", _FEW_BLOCKS, _MLP),
    "nvfp4": Case(_NVFP4, None, _FEW_BLOCKS, _MLP),
    "mxfp4": Case(EXPERTS, None, {}, _MLP),
}


def derived_cycles(built: Build, task: str) -> int:
    """Of the loop that the line tables put in the task's function. Only NVIDIA's listings have those."""
    function = re.search(rf"^DEVICE void layer_{task}\(.*?^}}", built.source, re.M | re.S)
    assert function is not None
    first, last = (built.source.count("\n", 0, end) + 1 for end in function.span())
    own = {one.offset for one in sass.parse(built.listing) if any(first <= line <= last for line in one.lines)}
    return next(loop.cycles for loop in built.inner_loops if loop.offset in own)


def measured_cycles(timeline: Timeline, name: str) -> int:
    """All of the task's products and waits for stages, over its stages, as the mean of all blocks."""
    schedule, spans = timeline.schedule, timeline.spans
    layers = schedule.routines[1]
    number, stream = next((number, task.stream) for number, task in enumerate(layers.tasks) if task.name == name)
    assert stream is not None
    own = spans[np.isin(spans["region"], layers.regions) & (spans["task"] == number)]
    own = own[np.isin(own["phase"], (Phase.MULTIPLY, Phase.STREAM))]
    stages = stream.step_bytes(schedule.grid.lanes) / schedule.grid.encoded_stage_bytes(stream.encoding)
    us = float((own["end"] - own["start"]).sum()) / (timeline.steps * len(layers.regions) * stages)
    return round(us * schedule.target.compute.clock_mhz)


def compare(case: Case) -> dict[str, dict[str, int]]:
    """Both figures are those of the kernel with the marks of `kogen profile`."""
    with tempfile.TemporaryDirectory(prefix="kogen-") as folder:
        (model := Path(folder, "model.json")).write_text(json.dumps({**case.config, "num_hidden_layers": 2}))
        spec = BuildSpec.of(model, weights=case.weights, knobs={**KNOBS, **case.knobs}, tuned=False)
        spec = replace(spec.with_target(), profile=True)
        built, (_, runner, _) = render(spec).compile(), open_runner(spec, LoadOptions(device="cuda", context=512))
        with closing(runner):
            timeline = record(runner, POSITION, TOKENS, Sampling())
    return {
        task: {"derived_cycles": derived_cycles(built, task), "measured_cycles": measured_cycles(timeline, task)}
        for task in case.tasks
    }


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(CASES)))
def main(names: tuple[str, ...]) -> None:
    """Needs an NVIDIA GPU."""
    options.print_json({name: compare(CASES[name]) for name in names or CASES})


if __name__ == "__main__":
    main()
