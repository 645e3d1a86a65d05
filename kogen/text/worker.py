"""Loads transformers' tokenizer, and answers requests with it; see `processes`."""

from __future__ import annotations

import gc
import re
import tempfile
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerFast

from kogen.errors import CheckpointError, KogenError
from kogen.text import limits
from kogen.text.encoding import Encoder, templates_of
from kogen.text.files import ChatTemplate, TokenizerFiles
from kogen.text.processes import serve_forks


def serve_loader(connection: Connection) -> None:
    """It answers with what the caller needs to know of the tokenizer, or None if the files turn out to hold none."""
    files, folder, name, template = connection.recv()
    blamed = folder / (files.vocabulary_file or "tokenizer_config.json")
    tokenizer = _attempt(partial(_load, files, name, template), blamed)
    if isinstance(tokenizer, KogenError):
        connection.send(tokenizer if files.vocabulary_file else None)
        return
    del files
    backend, added = getattr(tokenizer, "backend_tokenizer", None), tokenizer.added_tokens_decoder
    # The tokens that `decode` skips.
    special = [number for number in added if added[number].special] if backend else tokenizer.all_special_ids
    connection.send(
        {
            "backend": backend.to_str() if backend else None,
            "special": {added[number].content: number for number in special if number in added},
            "tags": {token.content: number for number, token in added.items() if re.fullmatch("<.+>", token.content)},
            "end_token": tokenizer.eos_token_id,
            "templates": templates_of(tokenizer),
        }
    )
    encoder = Encoder(tokenizer, template.origin if template else name)
    gc.freeze()  # The collector would otherwise copy these pages into every worker.
    serve_forks(connection, partial(_serve_requests, encoder, blamed))


def _serve_requests(encoder: Encoder, blamed: Path, connection: Connection) -> None:
    while True:
        method, *given = connection.recv()
        connection.send(_attempt(partial(getattr(encoder, method), *given), blamed))


def _attempt(work: Callable[[], Any], blamed: Path) -> Any:
    """The result, or the error to raise in its place."""
    try:
        return work()
    except KogenError as error:
        return error
    except limits.OutOfTime:
        return CheckpointError(f"{blamed}: the tokenizer ran for longer than the limit of {limits.LOADING_S:g} s")
    except BaseException as cause:  # A panic of the tokenizers library is no Exception.
        reason = " ".join(f"{type(cause).__name__}: {cause}".split()).removeprefix("Exception: ")
        return CheckpointError(f"{blamed}: not a valid tokenizer, or the files beside it do not fit it: {reason:.400}")


def _load(files: TokenizerFiles, name: str, template: ChatTemplate | None) -> Any:
    # transformers corrects the tokenizers of some repositories, which it knows by their hub ids.
    hub_id = re.match(r"\w[\w.-]*/\w[\w.-]*", name)
    place = Path(hub_id[0] if hub_id else "model")
    with tempfile.TemporaryDirectory(prefix="kogen-tokenizer-") as scratch, chdir(scratch):
        for file, data in files.contents.items():
            (place / file).parent.mkdir(parents=True, exist_ok=True)
            (place / file).write_bytes(data)
        with limits.bounded(limits.LOADING_S, limits.LOADING_BYTES):
            try:
                tokenizer = AutoTokenizer.from_pretrained(str(place), trust_remote_code=False)
            except ValueError as error:
                if "trust_remote_code" not in str(error):
                    raise
                if "tokenizer.json" not in files.contents:
                    raise ValueError("it needs code from the checkpoint, which kogen never runs") from None
                tokenizer = PreTrainedTokenizerFast.from_pretrained(str(place))
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # transformers makes an empty one if it finds no file.
        raise ValueError(f"transformers' {type(tokenizer).__name__} finds no vocabulary")
    if template:
        tokenizer.chat_template = template.source
    elif not templates_of(tokenizer):
        tokenizer.chat_template = files.fallback
    tokenizer.encode("")  # This turns off any truncation and padding that training left in the files.
    return tokenizer
