"""Options that several commands share."""

from __future__ import annotations

import functools
import json
import logging
import math
import os
import re
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any, cast

import click
from click.core import ParameterSource

from kogen.compiler.batching import FEW_DRAFTS, MANY_DRAFTS, SPECULATIONS
from kogen.compiler.folder_spec import find_build_folder, read_spec
from kogen.compiler.spec import BuildOptions, BuildSpec
from kogen.encodings import AT_LOAD
from kogen.engine.load_options import LoadOptions
from kogen.ir.geometry import MAX_ROWS
from kogen.runtime.cards import DEVICES
from kogen.runtime.simulator import Simulation

Command = Callable[..., None]
_log = logging.getLogger("kogen")


def _knobs(context: click.Context, parameter: click.Parameter, settings: tuple[str, ...]) -> dict[str, int | str]:
    knobs: dict[str, int | str] = {}
    for setting in settings:
        name, _, value = (part.strip() for part in setting.partition("="))
        if not value:
            raise click.BadParameter(f"expected KNOB=VALUE, not {setting!r}")
        knobs[name.replace("-", "_")] = int(value) if re.fullmatch(r"[-+]?[0-9]{1,18}", value) else value.lower()
    return knobs


def _path(text: str) -> Path:
    """A shell leaves the ~ of --output=~/x as it is."""
    return Path(os.path.expanduser(text))


def _all(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    return lambda command: functools.reduce(lambda wrapped, option: option(wrapped), reversed(options), command)


target = click.option(
    "--target", metavar="NAME|FILE", help="A bundled target or a descriptor. [the GPU present, else h200]"
)
arch = click.option("--arch", metavar="FILE.py", help="Your own architecture, written in the DSL.")
weights = click.option(
    "--weights",
    type=click.Choice(AT_LOAD, case_sensitive=False),
    help="Quantise or compress 16-bit weights at load. [as stored]",
)
context = click.option(
    "--context", type=int, help="The most tokens of prompt and reply. [the model's, as far as memory allows]"
)
cache_tokens = click.option(
    "--cache-tokens", type=int, help="The KV cache's size in tokens, for all requests. [4 contexts, if they fit]"
)
device = click.option(
    "--device",
    type=click.Choice(DEVICES, case_sensitive=False),
    default="auto",
    show_default=True,
    help="Where to run. auto takes a GPU, or else the simulator.",
)
tp = click.option("--tp", type=int, default=1, metavar="N", help="The GPUs to shard the model over: 1, 2, 4 or 8.")
compiling = _all(
    target,
    tp,
    click.option("--shared-gpu", is_flag=True, help="With --tp: run all ranks side by side on one GPU."),
    arch,
    weights,
    click.option(
        "--set",
        "knobs",
        multiple=True,
        metavar="[TASK.]KNOB=VALUE",
        callback=_knobs,
        help="Override a choice of the scheduler. Repeatable.",
    ),
    click.option(
        "--no-tuned",
        "tuned",
        is_flag=True,
        callback=lambda _, __, given: not given,
        help="Ignore the knobs that `kogen tune` found.",
    ),
)
emulated_link = click.option(
    "--emulate-link",
    "emulated_link_us",
    type=float,
    metavar="US",
    help="With --tp: run one GPU alone, and emulate a link with this latency in microseconds.",
)
_drafts = f"{FEW_DRAFTS}; {MANY_DRAFTS} for lookup, or for MTP or EAGLE-3 on a large dense model; DFlash's whole block"
batch = click.option("--batch", type=int, default=1, metavar="N", help=f"Requests that run together, up to {MAX_ROWS}.")
draft_tokens = click.option("--draft-tokens", type=int, metavar="N", help=f"The most drafts a step. [{_drafts}]")
several_rows = _all(
    batch,
    click.option(
        "--speculate",
        type=click.Choice(SPECULATIONS, case_sensitive=False),
        help="Decode speculatively, with drafts from the context or from the model's own MTP layer.",
    ),
    click.option(
        "--draft", metavar="PATH", help="Decode speculatively, with this EAGLE-3, DFlash, DSpark or smaller model."
    ),
    draft_tokens,
)
batching = _all(
    several_rows,
    click.option(
        "--prefill/--no-prefill",
        default=None,
        help="Read prompts with the prefill kernels. [on a GPU, for run, chat and serve]",
    ),
)
acceptance_length = click.option(
    "--acceptance-length",
    type=float,
    metavar="TOKENS",
    help="With drafts: project tokens/s as if a round made this many.",
)
force = click.option("--force", is_flag=True, help="Replace files that kogen did not write, or that were edited since.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")


def output(help: str, metavar: str = "PATH") -> Callable[[Command], Command]:
    return click.option("-o", "--output", type=_path, metavar=metavar, help=help)


def take_build_options(parameters: dict[str, Any]) -> BuildOptions:
    """Removes the build options from a command's parameters, and returns those that the user gave."""
    source = click.get_current_context().get_parameter_source
    taken = {name: parameters.pop(name) for name in BuildOptions.__annotations__ if name in parameters}
    given = {name: value for name, value in taken.items() if source(name) is not ParameterSource.DEFAULT}
    return cast(BuildOptions, given)


def loading(command: Command) -> Command:
    """Adds the options of `kogen.load`. The command gets `spec`, which has MODEL and every build option, and `load`."""

    @click.option("--model", "moved", metavar="MODEL", help="With a build folder: its model. [where it was built from]")
    @compiling
    @device
    @context
    @cache_tokens
    @click.option("--fixed-drafts", is_flag=True, help="Make all --draft-tokens in every round, even if fewer pay.")
    @click.option("--sim-full-grid", is_flag=True, help="Simulate all of the target's blocks, not 8.")
    @click.option("--sim-seed", type=int, default=0, help="Shuffle simulated threads and delay copies, by this seed.")
    @click.option("--sim-xcd-rotation", type=int, default=0, help="The XCD that gets the first block.")
    @click.option("--sim-iod-phase", type=int, default=0, help="Where the exchanges' pages lie among the IODs.")
    @click.option("--sim-uneven-dispatch", is_flag=True, help="Give some XCDs more blocks than others.")
    @functools.wraps(command)
    def wrapped(model: str, moved: str | None, device: str, context: int | None, **given: Any) -> None:
        simulation = Simulation(**{field.name: given.pop(f"sim_{field.name}") for field in fields(Simulation)})
        if folder := find_build_folder(model):
            spec = read_spec(folder, moved, take_build_options(given))
        elif moved is not None:
            raise click.UsageError(f"--model gives the model of a build folder, and {model} is none; leave it out")
        else:
            spec = BuildSpec.of(model, **take_build_options(given))
        own = {name: given.pop(name) for name in ("cache_tokens", "fixed_drafts")}
        load = LoadOptions(device, context, simulation, progress=True, **own)
        command(spec=spec, load=load, **given)

    return wrapped


def print_json(figures: Any) -> None:
    """NaN and infinity, which JSON lacks, become null."""

    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: clean(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [clean(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    click.echo(json.dumps(clean(figures), indent=2))
