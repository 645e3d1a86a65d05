"""The options that constrain a reply."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Any

import click

from kogen.cli.options import Command
from kogen.errors import RequestError
from kogen.grammar.constraints import Constraint
from kogen.io.documents import read_json
from kogen.io.text_files import read_text


def constraint(command: Command) -> Command:
    """It goes below `sampling`, and adds to its dict. It reads the files before the long load."""

    @click.option("--schema", metavar="FILE", help="Answer in JSON that meets this JSON schema, or the one given here.")
    @click.option("--regex", metavar="PATTERN", help="Answer with a match of this regular expression.")
    @click.option("--grammar", metavar="FILE", help="Answer in this grammar, in Lark's notation or GBNF.")
    @click.option("--choice", multiple=True, metavar="TEXT", help="Answer with one of these. Repeatable.")
    @functools.wraps(command)
    def wrapped(
        schema: str | None,
        regex: str | None,
        grammar: str | None,
        choice: tuple[str, ...],
        sampling: dict[str, Any],
        **given: Any,
    ) -> None:
        chosen: dict[str, Any] = {"schema": schema, "regex": regex, "grammar": grammar, "choices": choice or None}
        if schema is not None and not schema.lstrip().startswith("{"):
            chosen["schema"] = read_json(Path(os.path.expanduser(schema)), RequestError).data
        if grammar is not None:
            chosen["grammar"] = read_text(Path(os.path.expanduser(grammar)), RequestError)
        Constraint.of(**chosen)
        command(sampling=sampling | chosen, **given)

    return wrapped
