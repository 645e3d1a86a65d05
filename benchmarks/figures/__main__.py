"""`python -m benchmarks.figures`."""

from __future__ import annotations

import json
import shlex
import signal
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path

import click

from benchmarks.figures.columns import Figures
from benchmarks.figures.row import TARGET_VARIABLE
from benchmarks.figures.running import Limits, run_all
from benchmarks.figures.tables import needs_card, rewrite, rows_of
from benchmarks.lookup import MODEL
from kogen.errors import KogenError
from kogen.io.atomic import write_atomically
from kogen.runtime.cards import find_card
from kogen.target.loading import load_target

ROOT = Path(__file__).parents[2]
PAGES = (ROOT / "docs" / "figures.md", ROOT / "README.md")
_page = click.Path(exists=True, dir_okay=False, path_type=Path)
_folder = click.Path(file_okay=False, resolve_path=True, path_type=Path)
_seconds = click.IntRange(1, 86_400)


def words_of(command: str, names: Mapping[str, str]) -> list[str]:
    """Its module and arguments, with `names` in place of the page's MODEL and DRAFTER."""
    words = [names.get(word, word) for word in shlex.split(command)]
    return [*words, "--json"] if words[0] == "kogen" else words[2:]


def _commands(pages: Sequence[Path], wanted: Sequence[str], skipped: Sequence[str]) -> list[str]:
    """Each once, though several rows may show its figures."""
    rows = [row for page in pages for _, row in rows_of(page.read_text())]
    for text in (*wanted, *skipped):
        if not any(text in row.command for row in rows):
            raise click.ClickException(f"no row has {text!r} in its command")
    rows = [row for row in rows if not wanted or any(text in row.command for text in wanted)]
    rows = [row for row in rows if not any(text in row.command for text in skipped)]
    return list(dict.fromkeys(command for row in rows for command in row.commands))


def _read(results: Path | None) -> dict[str, Figures]:
    try:
        found = json.loads(results.read_bytes()) if results and results.exists() else {}
    except ValueError:
        found = None
    if not isinstance(found, dict) or not all(isinstance(figures, dict) for figures in found.values()):
        raise click.ClickException(f"{results} does not hold this command's results; give --results another file")
    return found


def _keep(results: Path | None, found: Mapping[str, Figures]) -> None:
    if results:
        write_atomically(results, json.dumps(found).encode())


def _fill(pages: Sequence[Path], found: Mapping[str, Figures]) -> list[str]:
    """It returns the faults."""
    faults = []
    for page in pages:
        text, own = rewrite(page.read_text(), found)
        page.write_text(text)
        faults += own
    return faults


@click.command(context_settings={"show_default": True})
@click.argument("wanted", metavar="[TEXT]...", nargs=-1)
@click.option("--skip", "skipped", metavar="TEXT", multiple=True, help="Leave out the commands that contain this.")
@click.option("--page", "pages", type=_page, multiple=True, help="A page to fill. [docs/figures.md and README.md]")
@click.option("--results", type=click.Path(dir_okay=False, path_type=Path), help="A JSON file to keep, and to resume.")
@click.option("--model", default=MODEL, help="The hub id or folder that MODEL stands for.")
@click.option("--drafter", default="drafter", help="The folder that DRAFTER stands for.")
@click.option("--logs", type=_folder, help="A folder for each command's output.")
@click.option("--compile-for", metavar="TARGET", help="Only fill kogen's cache with the kernels. It needs no GPU.")
@click.option("--compile-timeout", type=_seconds, default=900, help="Seconds for a command to prepare.")
@click.option("--timeout", type=_seconds, default=60, help="Seconds for a command on the card.")
def main(
    wanted: tuple[str, ...],
    skipped: tuple[str, ...],
    pages: tuple[Path, ...],
    results: Path | None,
    model: str,
    drafter: str,
    logs: Path | None,
    compile_for: str | None,
    compile_timeout: int,
    timeout: int,
) -> None:
    """Run the commands of the tables in docs/figures.md on the GPU present, and write their figures into the tables.

    With TEXT, only the commands that contain one are run. Those that --results has are not run again, so that file
    fills the pages on a machine with no GPU. A row with no figures stays as it was, and the exit status is then 1.
    """
    pages, found, start = pages or PAGES, _read(results), time.monotonic()
    missing = [command for command in _commands(pages, wanted, skipped) if command not in found]
    try:
        _keep(results, found)
        if compile_for:
            load_target(compile_for)
            runnable = missing = [command for command in missing if needs_card(command) and "baseline" not in command]
        elif any(map(needs_card, missing)) and find_card() is None:
            click.echo("No GPU was found, so only the figures in --results are used.", err=True)
            runnable = [command for command in missing if found and not needs_card(command)]
        else:
            runnable = missing
        if logs:
            logs.mkdir(parents=True, exist_ok=True)
    except (KogenError, OSError) as error:
        raise click.ClickException(str(error)) from None
    commands = {command: words_of(command, {"MODEL": model, "DRAFTER": drafter}) for command in runnable}
    faults, environment = dict.fromkeys(missing, "not run"), {TARGET_VARIABLE: compile_for or ""}
    with tempfile.TemporaryDirectory() as scratch:
        limits = Limits(compile_timeout, timeout)
        try:
            with closing(run_all(commands, limits, logs or Path(scratch), environment, bool(compile_for))) as outcomes:
                for outcome in outcomes:
                    if outcome.figures is not None:
                        found[outcome.command] = outcome.figures
                        _keep(results, found)
                    faults[outcome.command] = outcome.failure or ""
                    times = f"{time.monotonic() - start:4.0f} s, {outcome.turn_s:4.1f} on the card"
                    click.echo(f"{times}: {outcome.command}: {outcome.failure or 'done'}", err=True)
        except KeyboardInterrupt:
            click.echo("Interrupted; the figures so far are kept.", err=True)
    if lines := [f"{command}: {fault}" for command, fault in faults.items() if fault] + _fill(pages, found):
        raise click.ClickException("\n  ".join(["these rows are as they were:", *lines]))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The steps must end with this process.
    main()
