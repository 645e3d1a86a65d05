"""The option `--chat-template`, for the commands that take chats."""

from __future__ import annotations

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from kogen.cli.options import Command
from kogen.engine.load_options import LoadOptions
from kogen.text.files import read_chat_template


def chat_template(command: Command) -> Command:
    """It goes below `options.loading`, and adds to its `load`. The file is read here, so replicas need no copy."""

    @click.option("--chat-template", metavar="FILE", help="A Jinja chat template. [the model's]")
    @functools.wraps(command)
    def wrapped(load: LoadOptions, chat_template: str | None, **given: Any) -> None:
        template = None if chat_template is None else read_chat_template(Path(chat_template))
        command(load=replace(load, chat_template=template), **given)

    return wrapped
