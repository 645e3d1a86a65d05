"""`kogen plan`."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click

from kogen.cli import options
from kogen.cli.measuring import check_rounds
from kogen.compiler.spec import BuildSpec
from kogen.errors import KogenError
from kogen.io.digests import with_digest
from kogen.io.outputs import check_file, is_stdout, is_stream, write_file
from kogen.plan import picture, report, scaling_plot, scaling_report
from kogen.plan.chip import lay_out
from kogen.plan.forecast import forecast
from kogen.plan.scaling import scale


@click.command()
@click.argument("model")
@options.compiling
@options.emulated_link
@click.option(
    "--position", type=click.IntRange(min=0), default=128, show_default=True, help="The first position to predict."
)
@click.option("--tokens", type=click.IntRange(1, 4096), default=128, show_default=True, help="Positions to average.")
@options.several_rows
@options.acceptance_length
@options.context
@options.cache_tokens
@click.option("--scaling", is_flag=True, help="Compare 1, 2, 4 and 8 GPUs. With -o, plot that.")
@options.output("Also draw the blocks on the chip.", metavar="FILE.svg")
@options.force
@options.as_json
def plan(
    model: str,
    position: int,
    tokens: int,
    acceptance_length: float | None,
    context: int | None,
    cache_tokens: int | None,
    scaling: bool,
    output: Path | None,
    force: bool,
    as_json: bool,
    **parameters: Any,
) -> None:
    """Say whether a model fits, and predict its speed. It needs no GPU, no weights and no compiler.

    With --batch, --speculate or --draft it also predicts a step of the batch, and a round with drafts.
    """
    given = options.take_build_options(parameters)
    if scaling and given.keys() & {"tp", "shared_gpu", "emulated_link_us"}:
        raise KogenError("--scaling tries every number of GPUs; leave out --tp, --shared-gpu and --emulate-link")
    spec = BuildSpec.of(model, **given).with_target()
    if scaling and spec.batching.plan:
        raise KogenError("--scaling compares plain steps; leave out --batch, --speculate and --draft, or give --tp")
    check_rounds(spec, acceptance_length)
    if output:
        if output.suffix.lower() != ".svg" and not is_stream(output):
            raise KogenError(f"the picture is an SVG, so -o takes a name that ends in .svg, not {str(output)!r}")
        check_file(output, force)
    if scaling:
        scaled = scale(lambda each: forecast(replace(spec, parallel=each), position, tokens, context, cache_tokens))
        text, figures = scaling_report.as_text(scaled), scaling_report.as_figures(scaled)
        draw = partial(scaling_plot.draw, scaled)
    else:
        found = forecast(spec, position, tokens, context, cache_tokens, acceptance_length)
        chip = lay_out(found.schedule, found.positions[-1])
        text, figures = report.as_text(found, chip), report.as_figures(found, chip)
        draw = partial(picture.draw, found, chip)
    if output:
        write_file(output, with_digest(draw(), "markup"), force)
    if as_json:
        options.print_json({**figures, "picture": output and str(output)})
    else:
        click.echo(text, err=bool(output and is_stdout(output)))
