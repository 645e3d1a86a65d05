"""`python -m benchmarks`."""

from __future__ import annotations

import json
import signal
import tempfile
import time
from pathlib import Path

import click

from benchmarks import table
from benchmarks.rows import DEFAULT_ROWS, read_row
from benchmarks.run import run
from kogen.errors import KogenError
from kogen.extras import require_extra
from kogen.io.digests import with_digest
from kogen.io.outputs import check_files, reporting, write_files
from kogen.runtime.cards import find_card

_seconds = click.IntRange(1, 86_400)
_MARKDOWN, _JSON = "results.md", "results.json"


def _prepare(output: Path, force: bool) -> Path:
    """Fails now rather than after minutes, and makes a new folder for this run's logs."""
    check_files(output, {_MARKDOWN: None, _JSON: None}, force)
    with reporting(str(output)):
        output.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=time.strftime("logs-%Y%m%d-%H%M%S-"), dir=output))


@click.command()
@click.argument("written", metavar="[MODEL[@POSITION]]...", nargs=-1)
@click.option("--baseline/--no-baseline", default=True, help="Whether to measure compiled PyTorch too.")
@click.option("--compile-timeout", type=_seconds, default=420, show_default=True, help="Seconds for all compiling.")
@click.option("--timeout", type=_seconds, default=120, show_default=True, help="Seconds for each measurement.")
@click.option("-o", "--output", type=click.Path(path_type=Path), help="A folder for both forms of results, and logs.")
@click.option("--force", is_flag=True, help="Replace results that this command did not write, or that were edited.")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
def main(
    written: tuple[str, ...],
    baseline: bool,
    compile_timeout: int,
    timeout: int,
    output: Path | None,
    force: bool,
    as_json: bool,
) -> None:
    """Measure the read rate, kogen and compiled PyTorch on the GPU present, and print a Markdown table.

    Without arguments, it measures three bundled shapes. It exits with 1 if any figure is missing.
    """
    sides = ["kogen", *["baseline"] * baseline]
    try:
        rows = [read_row(row) for row in written or DEFAULT_ROWS]
        if find_card() is None:
            raise KogenError("the benchmarks need a GPU; without one, `kogen plan` predicts a speed")
        if baseline:
            require_extra("reference", "the baseline, which --no-baseline leaves out,", "torch")
        logs = _prepare(output, force) if output else None
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            try:
                run(rows, baseline, compile_timeout, timeout, Path(scratch), logs or Path(scratch))
            except KeyboardInterrupt:
                click.echo("Interrupted; these are the figures so far.", err=True)
        markdown, figures = table.as_markdown(rows, sides), json.dumps(table.as_figures(rows, sides), indent=2)
        click.echo(figures if as_json else markdown)
        if output:
            results = {_MARKDOWN: with_digest(markdown + "\n\n", "markup"), _JSON: with_digest(figures, "json")}
            write_files(output, results, force)
    except KogenError as error:
        raise click.ClickException(str(error)) from None
    if any(side not in row.figures for row in rows for side in sides):
        raise SystemExit(1)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The steps must end with this process.
    main()
