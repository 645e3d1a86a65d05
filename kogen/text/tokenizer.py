"""A checkpoint's tokenizer, as the engine and the server use it."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers

from kogen.errors import CheckpointError, KogenError, RequestError
from kogen.text import limits
from kogen.text.chats import Conversation
from kogen.text.files import ChatTemplate, TokenizerFiles, read_tokenizer_files
from kogen.text.processes import Process, ProcessEnded, new_loader
from kogen.text.streaming import Decode
from kogen.text.token_bytes import bytes_of


class NoTokenizer(CheckpointError):
    """The folder has no vocabulary."""


@dataclass(frozen=True)
class EncodedChat:
    token_ids: list[int]
    text: str


class Tokenizer:
    """For any number of threads: each gets a worker of its own, so that none waits for another's chat template.

    `name` is the model's hub id or its folder's name. `template` replaces the checkpoint's chat templates.
    """

    def __init__(
        self, folder: Path, name: str = "", template: ChatTemplate | None = None, files: TokenizerFiles | None = None
    ) -> None:
        self._folder, self._name, self._template = folder.absolute(), name or folder.name, template
        self._lock, self._idle = threading.Lock(), list[Process]()
        self._inputs: dict[str, set[str]] = {}
        loader, about = self._load(files)
        self._loader: Process | None = loader
        self.special: dict[str, int] = about["special"]
        self._token_bytes: dict[int, bytes] = {number: text.encode() for text, number in self.special.items()}
        # With the other added tokens that are tags, such as `<think>`. A grammar's text cannot match these either.
        self.control: dict[str, int] = {**about["tags"], **self.special}
        self.end_token: int | None = about["end_token"]
        self.templates: dict[str, str] = about["templates"]
        # Decoding runs for every token, so it stays in this process if the tokenizer allows.
        self._backend = tokenizers.Tokenizer.from_str(about["backend"]) if about["backend"] else None

    def encode(self, text: str, add_special_tokens: bool = True, context: int | None = None) -> list[int]:
        """A text that is far too long for the `context` is refused without being encoded whole."""
        try:
            text.encode()
        except UnicodeEncodeError as cause:
            raise RequestError(f"the prompt is not valid Unicode at character {cause.start}; send UTF-8") from None
        return list(self._ask("encode", str.__str__(text), add_special_tokens, context))

    def encode_chat(self, chat: Conversation, context: int | None = None) -> EncodedChat:
        """The conversation, ready for the assistant's turn. The template alone adds special tokens."""
        self.chat_template(bool(chat.tools))
        data = chat.to_json()
        try:
            data.encode()
        except UnicodeEncodeError as cause:
            near = data[max(0, cause.start - 20) : cause.end]
            raise RequestError(f"a message is not valid Unicode at {near!a:.200}; send UTF-8") from None
        request = "encode_chat", data, self._template_name(bool(chat.tools)), context
        return EncodedChat(*self._run_template(limits.template_seconds(len(data)), *request))

    def chat_template(self, with_tools: bool = False) -> str:
        """The source of the one that transformers chooses."""
        source = self.templates.get(self._template_name(with_tools))
        if source is None:
            raise no_template(self._name, list(self.templates))
        return source

    def template_inputs(self, source: str) -> set[str]:
        """The variables that a template reads and that a caller may set. Raises if it does not compile."""
        if source not in self._inputs:
            self._inputs[source] = self._run_template(limits.template_seconds(len(source)), "template_inputs", source)
        return self._inputs[source]

    def decode(self, token_ids: Sequence[int]) -> str:
        """Special tokens have no text."""
        return self.decoder_showing(())(token_ids)

    def decoder_showing(self, marks: Sequence[str]) -> Decode:
        """As `decode`, but the special tokens that occur in `marks` keep their text."""
        text = "\0".join(marks)
        hidden = {number for content, number in self.special.items() if content not in text}
        return lambda token_ids: self._decode([token for token in token_ids if token not in hidden])

    def token_bytes(self, token: int) -> bytes:
        """Special tokens are spelt out. A model may have more tokens than its tokenizer, and those have no bytes."""
        if token not in self._token_bytes:
            name = self._backend.id_to_token(token) if self._backend else self._ask("token_name", token)
            self._token_bytes[token] = b"" if name is None else bytes_of(token, name, self._decode)
        return self._token_bytes[token]

    def backend_json(self) -> str | None:
        """The tokenizer in the form of a tokenizer.json, if the tokenizers library can run it."""
        return str(self._backend.to_str()) if self._backend else None

    def first_difference(self, other: Tokenizer) -> str | None:
        """The first token that both know, but by different ids. Either may have added tokens of its own."""
        ours: dict[str, int] = self._ask("base_vocabulary")
        theirs = other._ask("base_vocabulary")
        differing = (token for token, number in ours.items() if theirs.get(token, number) != number)
        return min(differing, key=ours.__getitem__, default=None)

    def close(self) -> None:
        """Ends its processes. Using it again starts new ones."""
        self._idle, self._loader = [], None  # It takes no lock, which a forked child could find held.

    def _template_name(self, with_tools: bool) -> str:
        return "tool_use" if with_tools and "tool_use" in self.templates else "default"

    def _decode(self, token_ids: list[int]) -> str:
        if self._backend is None:
            return str(self._ask("decode", token_ids))
        try:
            return str(self._backend.decode(token_ids, skip_special_tokens=False))
        except BaseException as cause:  # The library raises a plain Exception, or for a panic not even that.
            if not isinstance(cause, Exception) and type(cause).__name__ != "PanicException":
                raise
            raise CheckpointError(f"{self._folder}: the tokenizer cannot decode these tokens: {cause}") from None

    def _load(self, files: TokenizerFiles | None = None) -> tuple[Process, dict[str, Any]]:
        if files := files or read_tokenizer_files(self._folder):
            loader = new_loader()
            try:
                if about := loader.ask(files, self._folder, self._name, self._template):
                    return loader, about
            except ProcessEnded:
                raise CheckpointError(
                    f"{self._folder}: the process that loads the tokenizer ended; check that there is free memory, "
                    "and that `python -c 'from transformers import AutoTokenizer'` works"
                ) from None
        raise NoTokenizer(f"{self._folder} has no tokenizer")

    def _run_template(self, seconds: float, *request: Any) -> Any:
        start = time.monotonic()
        try:
            return self._ask(*request, seconds)
        except ProcessEnded:
            if time.monotonic() - start < seconds:
                raise
            raise limits.out_of_time(seconds) from None

    def _ask(self, *request: Any) -> Any:
        worker = self._take_worker()
        try:
            answer = worker.ask(*request)
        except KogenError:  # That is an answer too. After an interrupt the worker still owes one, and is dropped.
            self._idle.append(worker)
            raise
        self._idle.append(worker)
        return answer

    def _take_worker(self) -> Process:
        with self._lock:
            while self._idle:
                if (worker := self._idle.pop()).idle():
                    return worker
            loader = self._loader
            if not (loader and loader.idle()):
                self._loader = loader = self._load()[0]
            return loader.fork()


def no_template(name: str, others: Sequence[str] = ()) -> RequestError:
    lack = f"no chat template named default, only {', '.join(map(str, others)):.200}" if others else "no chat template"
    return RequestError(
        f"{name} has {lack}; give one with --chat-template FILE (chat_template= in Python), send a plain prompt, "
        "or use an instruct model"
    )
