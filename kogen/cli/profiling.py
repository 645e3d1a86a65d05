"""`kogen profile`."""

from __future__ import annotations

from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from kogen.cli import options
from kogen.cli.measuring import PREFILL_PROMPT, check_rounds, fit_context, require_gpu
from kogen.cli.sampling import note_if_greedy, sampling
from kogen.compiler.spec import BuildSpec
from kogen.engine.load_options import LoadOptions
from kogen.engine.loading import open_runner
from kogen.engine.prompt_reading import SHORTEST_PREFILL
from kogen.errors import RequestError
from kogen.io.outputs import check_files
from kogen.io.terminal import printable
from kogen.profile import measurement, phases, report
from kogen.profile.files import PAGE, TRACE, write_profile

_PARENT = Path("profiles")


@click.command()
@click.argument("model")
@click.option(
    "--position", type=click.IntRange(min=0), default=128, show_default=True, help="The first position to record."
)
@click.option("--tokens", type=click.IntRange(1, 64), default=2, show_default=True, help="Tokens to record.")
@click.option("--prompt", type=click.IntRange(min=1), help=f"With --prefill: the prompt's length. [{PREFILL_PROMPT}]")
@options.emulated_link
@sampling
@options.output("The folder to write. [profiles/MODEL-TARGET]")
@options.force
@options.as_json
@options.batching
@options.loading
def profile(
    spec: BuildSpec,
    position: int,
    tokens: int,
    prompt: int | None,
    output: Path | None,
    force: bool,
    as_json: bool,
    load: LoadOptions,
    sampling: dict[str, Any],
) -> None:
    """Show where a token's time goes on the GPU, and write a Perfetto trace and an HTML timeline.

    With --batch, --speculate or --draft, it shows a whole round with all of those rows. With --prefill, it times each
    phase of reading a prompt instead, and writes no files.
    """
    batching = spec.batching
    if prompt and not batching.prefill:
        raise RequestError("--prompt is the length of the prompt that --prefill profiles; add --prefill")
    if batching.prefill and output:
        raise RequestError("a profile of prefill is only printed; leave out -o, and use --json to keep it")
    if batching.prefill and prompt and prompt <= SHORTEST_PREFILL:
        raise RequestError(f"prefill reads only prompts of over {SHORTEST_PREFILL} tokens, not of {prompt}")
    require_gpu(load, "profile")
    if batching.prefill:
        _profile_prompt(spec, load, prompt or PREFILL_PROMPT, as_json)
        return
    note_if_greedy(sampling)
    load = fit_context(load, measurement.context_needed(position, tokens, check_rounds(spec, None)))
    folder = output or _PARENT / spec.folder_name
    check_files(folder, {TRACE: None, PAGE: None}, force)
    found = measurement.measure(spec, load, position, tokens, sampling)
    if not as_json:
        click.echo(report.as_text(found))
    write_profile(found, folder, force)
    if as_json:
        options.print_json({**report.as_figures(found), "trace": str(folder / TRACE), "timeline": str(folder / PAGE)})
    else:
        click.echo("\n" + printable(f"Open {folder / PAGE} in a browser, or {folder / TRACE} in Perfetto."))


def _profile_prompt(spec: BuildSpec, load: LoadOptions, tokens: int, as_json: bool) -> None:
    opened, runner, _ = open_runner(spec, fit_context(load, tokens + 1))
    with closing(runner):
        found = phases.profile_prompt(runner, tokens)
    if as_json:
        options.print_json({"model": opened.name, **asdict(found)})
    else:
        click.echo(phases.as_text(opened.name, found))
