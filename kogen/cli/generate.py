"""`kogen run` and `kogen chat`."""

from __future__ import annotations

import os
import re
import sys
import time
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from kogen.cli import options
from kogen.cli.chat_template import chat_template
from kogen.cli.constraints import constraint
from kogen.cli.sampling import generation_config, note_if_greedy, sampling
from kogen.compiler.spec import BuildSpec
from kogen.engine import options as checks
from kogen.engine.engine import Engine
from kogen.engine.load_options import LoadOptions
from kogen.engine.loading import open_engine
from kogen.engine.prompts import Prompt
from kogen.engine.replies import Piece, Reply
from kogen.errors import RequestError
from kogen.io.text_files import read_lines, read_stream, read_text
from kogen.text.chats import EFFORTS

_PIPE = "standard input"
_stop = click.option("--stop", multiple=True, metavar="TEXT", help="End the reply before this text. Repeatable.")
_max_tokens = click.option("--max-tokens", type=int, default=256, show_default=True, help="The most tokens of a reply.")
_effort = click.option(
    "--reasoning-effort", type=click.Choice(EFFORTS), help="For a model that reasons; none turns it off. [the model's]"
)


@click.command()
@click.argument("model")
@click.argument("prompt", required=False)
@click.option("-f", "--prompt-file", metavar="FILE", help="Read the prompt from this file, or with - from a pipe.")
@click.option("--chat", is_flag=True, help="Put the prompt in the model's chat template.")
@click.option("--ids", is_flag=True, help="PROMPT is token ids, such as '1 15 7', and so is the reply.")
@_max_tokens
@_effort
@sampling
@constraint
@_stop
@options.as_json
@options.batching
@options.loading
@chat_template
@generation_config
def run(
    spec: BuildSpec,
    prompt: str | None,
    prompt_file: str | None,
    chat: bool,
    ids: bool,
    as_json: bool,
    load: LoadOptions,
    sampling: dict[str, Any],
    **request: Any,
) -> None:
    """Stream a reply to PROMPT, or to the text of a file. With - for PROMPT, it reads standard input."""
    if chat and ids:
        raise click.UsageError("--chat takes text, so it cannot be combined with --ids")
    if request["reasoning_effort"] and not chat:
        raise click.UsageError("--reasoning-effort is a setting of the chat template, so it needs --chat")
    _check_request(request)
    note_if_greedy(sampling)
    prompt = _read_prompt(prompt, prompt_file)
    given: Prompt = [{"role": "user", "content": prompt}] if chat else prompt
    if ids:
        if not re.fullmatch(r"\[?[0-9,\s]*\]?", prompt.strip()):
            raise click.UsageError(f"with --ids the prompt is numbers, such as '1 15 7', not {prompt!r:.60}")
        given = [int(number.lstrip("0")[:20] or 0) for number in re.findall("[0-9]+", prompt)]
    with open_engine(spec, replace(load, first_prompt=given)) as engine:
        reply, figures = _answer(engine, given, request | sampling, "none" if as_json else "ids" if ids else "text")
    if as_json:
        options.print_json({**asdict(reply), **figures, "weights": spec.weights})


@click.command()
@click.argument("model")
@click.option("--system", metavar="TEXT", help="A system message.")
@_max_tokens
@_effort
@sampling
@constraint
@_stop
@options.batching
@options.loading
@chat_template
@generation_config
def chat(spec: BuildSpec, system: str | None, load: LoadOptions, sampling: dict[str, Any], **request: Any) -> None:
    """Converse, reusing the KV cache. /reset forgets, Ctrl-C stops a reply, Ctrl-D leaves."""
    _check_request(request)
    lines = iter(sys.stdin) if sys.stdin.isatty() else read_lines(sys.stdin.buffer, _PIPE, RequestError)
    opening = [{"role": "system", "content": system}] if system else []
    history = opening
    greeting = [*opening, {"role": "user", "content": "Hi"}]
    with open_engine(spec, replace(load, first_prompt=greeting)) as engine:
        note_if_greedy(sampling, engine.sampling_defaults.get("temperature", 0.0))
        request |= engine.sampling_defaults | sampling
        while True:
            click.echo("> ", nl=False, err=True)
            line = next(lines, "")
            if not line:
                return
            if line.strip() == "/reset":
                history = opening
            elif line.strip():
                asked = [*history, {"role": "user", "content": line.strip()}]
                try:
                    reply, _ = _answer(engine, asked, request, "text")
                    history = [*asked, reply.message]
                except KeyboardInterrupt:
                    click.echo("\n[stopped; this turn is forgotten]", err=True)
                except RequestError as error:
                    if not sys.stdin.isatty():
                        raise
                    click.echo(f"Error: {error}. /reset starts a new conversation.", err=True)


def _check_request(request: dict[str, Any]) -> None:
    checks.integer(request["max_tokens"], "max_tokens", 1)
    checks.stop_strings(request["stop"])


def _read_prompt(prompt: str | None, file: str | None) -> str:
    """The newline that ends a file is the editor's, and no part of the prompt."""
    if prompt is not None and file is None and prompt != "-":
        return prompt
    if (prompt is None) == (file is None):
        raise click.UsageError("give either PROMPT or --prompt-file FILE; - for either reads standard input")
    if file is None or file == "-":
        file, text = _PIPE, read_stream(sys.stdin.buffer, _PIPE, RequestError)
    else:
        text = read_text(Path(os.path.expanduser(file)), RequestError)
    if not (text := text.removesuffix("\n")):
        raise RequestError(f"{file}: the prompt is empty")
    return text


class _Printer:
    """Reasoning goes to standard error, so that a pipe gets the answer alone."""

    def __init__(self) -> None:
        self._in_reasoning = False

    def show(self, piece: Piece) -> None:
        last = piece.finish_reason is not None
        if reasoning := piece.reasoning:
            click.secho(reasoning, nl=False, err=True, dim=True)
            self._in_reasoning = True
        if self._in_reasoning and (piece or last):
            click.echo("\n", err=True)
            self._in_reasoning = False
        click.echo(piece.text, nl=last)


def _answer(engine: Engine, prompt: Prompt, request: dict[str, Any], show: str) -> tuple[Reply, dict[str, Any]]:
    pieces, times, printer = [], [time.perf_counter()], _Printer()
    with closing(engine.stream(prompt, **request)) as stream:
        for piece in stream:
            times.append(time.perf_counter())
            pieces.append(piece)
            if show == "text":
                printer.show(piece)
            elif show == "ids":
                click.echo("".join(f"{token} " for token in piece.token_ids), nl=piece.finish_reason is not None)
    reply = Reply.of(pieces)
    if reply.finish_reason == "length" and reply.reasoning and not reply.text:
        click.echo("[it was still reasoning; raise --max-tokens or --context, or lower --reasoning-effort]", err=True)
    first = times[1] - times[0]
    rate = (len(pieces) - 1) / (times[-1] - times[1]) if len(pieces) > 1 else None
    speed = f", then {rate:,.{0 if rate > 100 else 2}f} tokens/s" if rate else ""
    drafts = f"; {reply.accepted} of {reply.drafted} drafts accepted ({reply.acceptance:.0%})" if reply.drafted else ""
    ending = f"{len(pieces)} tokens ({reply.finish_reason})"
    click.echo(f"[{engine.device}: {ending}; first after {first:.3f} s{speed}{drafts}]", err=True)
    figures = {"device": engine.device, "first_token_s": first, "tokens_per_s": rate, "acceptance": reply.acceptance}
    return reply, figures
