"""`kogen profile`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from kogen.cli import options
from kogen.cli.measuring import fit_context, require_gpu
from kogen.files import check_writable
from kogen.planned import folder_name
from kogen.profile import measurement, report
from kogen.profile.files import PAGE, TRACE, write_profile
from kogen.terminal import printable

_PARENT = Path("profiles")


@click.command()
@click.argument("model")
@click.option("--position", type=click.IntRange(min=0), default=128, show_default=True, help="The first one recorded.")
@click.option("--tokens", type=click.IntRange(1, 64), default=2, show_default=True, help="Tokens to record.")
@options.emulated_link
@options.sampling
@options.output("The folder to write. [profiles/MODEL-TARGET]")
@options.as_json
@options.loading
def profile(
    model: str, position: int, tokens: int, output: Path | None, as_json: bool, load: dict[str, Any], **how: Any
) -> None:
    """Show where a token's time goes on the GPU, and write a Perfetto trace and an HTML timeline."""
    require_gpu(load, "profile")
    load["emulated_link_us"] = how.pop("emulated_link_us")
    options.check_sampling(**how)
    fit_context(load, measurement.context_needed(position, tokens))
    for name in (TRACE, PAGE):
        check_writable((output or _PARENT) / name)
    found = measurement.measure(model, position, tokens, how, load)
    folder = output or _PARENT / folder_name(model, found.timeline.schedule.target, None, found.parallel, found.weights)
    if not as_json:
        click.echo(report.as_text(found))
    write_profile(found, folder)
    if as_json:
        options.print_json({**report.as_figures(found), "trace": str(folder / TRACE), "timeline": str(folder / PAGE)})
    else:
        click.echo("\n" + printable(f"Open {folder / PAGE} in a browser, or {folder / TRACE} in Perfetto."))
