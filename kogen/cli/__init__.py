"""The `kogen` command. Results go to standard output, progress and errors to standard error."""

from __future__ import annotations

import logging
from typing import Any

import click

from kogen.cli.compiling import build
from kogen.cli.measuring import bench, verify
from kogen.cli.planning import plan
from kogen.cli.profiling import profile
from kogen.cli.reviewing import diff
from kogen.cli.serving import serve
from kogen.cli.setup import doctor, setup
from kogen.cli.talking import chat, run
from kogen.cli.targets import targets
from kogen.cli.tuning import tune
from kogen.errors import KogenError


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        click.echo(f"note: {record.getMessage()}", err=True)


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        log, notes = logging.getLogger("kogen"), _Notes()
        log.addHandler(notes)
        try:
            return super().invoke(context)
        except KogenError as error:
            raise click.ClickException(str(error)) from None
        except MemoryError:
            raise click.ClickException("the host is out of memory; lower --context, or use a smaller model") from None
        finally:
            log.removeHandler(notes)


@click.group(
    cls=_Commands, commands=[build, diff, run, chat, serve, verify, plan, bench, profile, tune, targets, setup, doctor]
)
@click.version_option(package_name="kogen")
def main() -> None:
    """Compile a language model into one GPU-resident kernel, and run it.

    MODEL is a hub id, a checkpoint folder, a config.json or a bundled shape such as llama-3.2-1b. The last two get
    random weights.
    """
