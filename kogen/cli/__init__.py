"""The `kogen` command. Results go to standard output, progress and errors to standard error."""

from __future__ import annotations

import errno
import io
import logging
import sys
from importlib import import_module
from typing import Any

import click

from kogen.errors import KogenError
from kogen.extras import own_version

# Each command's module and its line in `kogen --help`. Only the module of the command that runs is imported.
_COMMANDS = {
    "build": ("compiling", "Write a model's kernel source, schedule and binary."),
    "diff": ("diff", "Say what changed between two builds."),
    "run": ("generate", "Stream a reply to a prompt."),
    "chat": ("generate", "Converse with a model."),
    "serve": ("serving", "Serve OpenAI's and Anthropic's APIs, and a chat page."),
    "verify": ("measuring", "Check a model's kernel against transformers."),
    "plan": ("planning", "Say whether a model fits, and predict its speed."),
    "bench": ("measuring", "Time decoding on the GPU."),
    "profile": ("profiling", "Show where a token's time goes on the GPU."),
    "tune": ("tuning", "Search the scheduler's knobs on the GPU."),
    "targets": ("targets", "List or check descriptors, or describe the GPU present."),
    "setup": ("setup", "Fetch a compiler for AMD targets."),
    "doctor": ("setup", "Check the installation, or test the GPUs."),
}


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        click.echo(f"note: {record.getMessage()}", err=True)


class _Commands(click.Group):
    def resolve_command(self, context: click.Context, words: list[str]) -> tuple[Any, Any, list[str]]:
        name, command, rest = super().resolve_command(context, words)
        if name in _COMMANDS:
            command = getattr(import_module(f"kogen.cli.{_COMMANDS[name][0]}"), name)
        return name, command, rest

    def invoke(self, context: click.Context) -> Any:
        log, notes = logging.getLogger("kogen"), _Notes()
        log.addHandler(notes)
        sys.stdin = sys.stdin or io.TextIOWrapper(io.BytesIO())  # A closed one is as an empty one.
        if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
            sys.stdout.reconfigure(errors="replace")
        try:
            return super().invoke(context)
        except KogenError as error:
            raise click.ClickException(str(error)) from None
        except MemoryError:
            raise click.ClickException("the host is out of memory; lower --context, or use a smaller model") from None
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise click.ClickException(f"cannot write {error.filename or 'the output'}: {error.strerror}") from None
        finally:
            log.removeHandler(notes)


def _show_version(context: click.Context, parameter: click.Parameter, given: bool) -> None:
    if given:
        click.echo(f"kogen, version {own_version()}")
        context.exit()


@click.group(cls=_Commands, commands=[click.Command(name, short_help=line) for name, (_, line) in _COMMANDS.items()])
@click.option("--version", is_flag=True, expose_value=False, callback=_show_version, help="Show the version and exit.")
def main() -> None:
    """Compile a language model into one persistent GPU kernel, and run it.

    MODEL is a hub id (owner/name, or owner/name@revision), the folder of a checkpoint or a LoRA adapter, a
    config.json or a bundled shape such as llama-3.2-1b. The last two get random weights.

    The commands that run a model also take a build folder, and run its source as you have edited it.
    """
