"""`kogen diff`."""

from __future__ import annotations

from dataclasses import asdict

import click

from kogen.cli import options
from kogen.errors import KogenError
from kogen.review.comparison import compare_sets
from kogen.review.revisions import open_side
from kogen.review.wording import as_markdown, as_text


@click.command()
@click.argument("a")
@click.argument("b")
@click.option("--markdown", is_flag=True, help="Print Markdown, for a pull request.")
@options.as_json
def diff(a: str, b: str, markdown: bool, as_json: bool) -> None:
    """Say what changed from build A to build B. It needs no compiler and no model.

    Each is a build folder or a folder of them, on disk or as REV:path in git: `kogen diff main:generated generated`.
    """
    if markdown and as_json:
        raise click.UsageError("choose one of --markdown and --json")
    before, after = open_side(a), open_side(b)
    if ("" in before) != ("" in after):
        one, several, builds = (a, b, after) if "" in before else (b, a, before)
        example = next(iter(builds.values())).origin
        raise KogenError(f"{one} is one build, but {several} is a folder of builds; name one, such as {example}")
    changes = compare_sets(before, after)
    if as_json:
        options.print_json({"a": a, "b": b, "identical": not changes, "changes": list(map(asdict, changes))})
    else:
        click.echo((as_markdown if markdown else as_text)(a, b, changes))
