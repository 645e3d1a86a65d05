"""python -m tools.digests"""

from __future__ import annotations

import logging
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import click

from kogen.compiler.folder_writer import replace_build
from kogen.io.authorship import Refusal
from kogen.review.project import PROJECT_FILE, read_project
from tools.digests import machine_code
from tools.digests.outputs import ROOT, Output, render_all
from tools.digests.table import outdated_figures, read_table, table_of, touched, write_table


@click.command()
@click.option("--write", is_flag=True, help="Rewrite the digests and the readable builds in generated/.")
@click.option("--only", default="", metavar="TEXT", help="Take only the builds whose names contain this.")
@click.option("--save", type=Path, metavar="FOLDER", help="Check nothing, and write each build's texts there.")
@click.option(
    "--machine-code",
    "other",
    metavar="REVISION|FOLDER",
    help="Compile the sources that differ from those of a git revision or of --save, and compare their machine code.",
)
def main(write: bool, only: str, save: Path | None, other: str | None) -> None:
    """Say which builds differ from generated/digests.txt, and which GPU figures that outdates."""
    outputs = render_all(only)
    if not outputs:
        raise click.UsageError(f"no build's name contains {only!r}; generated/digests.txt lists them")
    if save:
        machine_code.save(outputs, save)
        return
    committed, current = read_table(), table_of(outputs)
    if other:
        changes = _machine_code_changes(outputs, other, only)
    else:
        changes = touched({name: row for name, row in committed.items() if only in name}, current)
    _report(outputs, changes)
    if write:
        write_table(committed | current if only else current)
        _write_readable_builds()
    if changes and (other or not write):
        sys.exit("The machine code differs." if other else "If this is meant, run it again with --write.")


def _write_readable_builds() -> None:
    """The files that `kogen build` would write and git would keep. They need no compiler."""
    for job in read_project(ROOT / PROJECT_FILE).jobs:
        try:
            replace_build(job.folder, job.render().contents.committed_files(), git_rules=True)
        except Refusal as refusal:
            sys.exit(str(Refusal(refusal.obstacles, "--force to `kogen build`")))


def _machine_code_changes(outputs: Sequence[Output], other: str, only: str) -> dict[str, list[str]]:
    changes = {}
    try:
        with machine_code.saved_run(other, only) as folder:
            for output in outputs:
                if not output.architecture:
                    continue
                file = folder / output.name / "source"
                same = file.exists() and machine_code.same_machine_code(
                    file.read_text(), output.parts["source"], output.architecture
                )
                click.echo(f"{output.name}: {'the same' if same else 'other'} machine code", err=True)
                if not same:
                    changes[output.name] = ["source"]
    except subprocess.CalledProcessError:
        raise click.UsageError(f"{other} is neither a folder from --save nor a revision that has this tool") from None
    return changes


def _report(outputs: Sequence[Output], changes: Mapping[str, Sequence[str]]) -> None:
    for name, parts in changes.items():
        click.echo(f"{name}: {', '.join(parts)}")
    click.echo(f"{len(changes)} of {len(outputs)} builds changed.")
    for heading, names in outdated_figures(outputs, changes).items():
        click.echo(f'This outdates "{heading}" in docs/figures.md, by {", ".join(names)}.')


if __name__ == "__main__":
    logging.getLogger("kogen").setLevel(logging.ERROR)
    main()
