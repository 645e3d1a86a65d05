"""Text to token ids and back, and the checkpoint's chat template."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.sandbox
import tokenizers

from kogen.documents import read_json
from kogen.errors import CheckpointError, RequestError
from kogen.text_files import MAX_TABLE_BYTES, read_text

Message = Mapping[str, Any]


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        text = read_text(folder / "tokenizer.json", CheckpointError, MAX_TABLE_BYTES)
        with self._blamed():
            self._backend = tokenizers.Tokenizer.from_str(text)
        # Settings left over from training would cut or pad a prompt without a word.
        self._backend.no_truncation()
        self._backend.no_padding()
        self._settings = {**self._optional("special_tokens_map.json"), **self._optional("tokenizer_config.json")}
        added = self._backend.get_added_tokens_decoder()
        self.special = {token.content: number for number, token in added.items() if token.special}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as cause:
            raise RequestError(f"the prompt is not valid Unicode at character {cause.start}; send UTF-8") from None
        with self._blamed():  # Unlike `encode`, this lets other threads run.
            return list(self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def decode(self, token_ids: Sequence[int]) -> str:
        with self._blamed():
            return str(self._backend.decode(list(token_ids), skip_special_tokens=True))

    def decoder_showing(self, marks: Sequence[str]) -> Callable[[Sequence[int]], str]:
        """As `decode`, but the special tokens that occur in `marks` keep their text."""
        text = "\0".join(marks)
        hidden = {number for content, number in self.special.items() if content not in text}

        def decode(token_ids: Sequence[int]) -> str:
            with self._blamed():
                return str(self._backend.decode([n for n in token_ids if n not in hidden], skip_special_tokens=False))

        return decode if len(hidden) < len(self.special) else self.decode

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """The ids of a conversation, ready for the assistant's turn. The template alone adds special tokens."""
        source = self.chat_template()
        if source is None:
            raise RequestError(f"{self._folder} has no chat template; give a plain prompt, or use an instruct model")
        template = compile_template(source, str(self._folder))
        try:
            text = template.render(self.chat_variables(), messages=messages)
        except Exception as cause:  # A template is a program: it can fail in any way.
            raise RequestError(f"the chat template rejects these messages: {str(cause) or repr(cause)}") from None
        return self.encode(text, add_special_tokens=False)

    def chat_variables(self) -> dict[str, Any]:
        """What a template is given beside the messages."""
        special = {
            key: value.get("content", "") if isinstance(value, dict) else value
            for key, value in self._settings.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
        return {**special, "add_generation_prompt": True, "tools": None, "documents": None}

    def first_difference(self, other: Tokenizer) -> str | None:
        """The first token that both know, but by different ids. Either may have added tokens of its own."""
        ours, theirs = (one._backend.get_vocab(with_added_tokens=False) for one in (self, other))
        differing = (token for token, number in ours.items() if theirs.get(token, number) != number)
        return min(differing, key=ours.__getitem__, default=None)

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        """The library raises a plain Exception, or for a panic something that is not even that."""
        try:
            yield
        except BaseException as cause:
            if not isinstance(cause, Exception) and type(cause).__name__ != "PanicException":
                raise
            raise CheckpointError(f"{self._folder / 'tokenizer.json'}: not a valid tokenizer: {cause}") from None

    def _optional(self, name: str) -> Mapping[str, Any]:
        path = self._folder / name
        return read_json(path, CheckpointError).data if path.exists() else {}

    def chat_template(self, name: str = "default") -> str | None:
        """Its source. A checkpoint that has only one gives that for any `name`."""
        path = self._folder / "chat_template.jinja"
        source = read_text(path, CheckpointError) if path.exists() else self._settings.get("chat_template")
        source = source or self._optional("chat_template.json").get("chat_template")
        if isinstance(source, list):
            named = (item for item in source if isinstance(item, dict))
            source = next((item.get("template") for item in named if item.get("name") == name), None)
        return source if isinstance(source, str) else None


def compile_template(source: str, origin: str) -> jinja2.Template:
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    sandbox.globals.update(raise_exception=_reject, strftime_now=lambda form: datetime.now().strftime(form))
    try:
        return sandbox.from_string(source)
    except jinja2.TemplateSyntaxError as cause:
        raise CheckpointError(f"{origin}: chat template, line {cause.lineno}: {cause.message}") from None
    except (RecursionError, SyntaxError, MemoryError):  # Python's own limits, met as Jinja compiles.
        raise CheckpointError(f"{origin}: the chat template is nested too deeply") from None


def template_inputs(source: str, origin: str) -> set[str]:
    """The variables that it may read without having set them."""
    return jinja2.meta.find_undeclared_variables(compile_template(source, origin).environment.parse(source))


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own declaration)

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _reject(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
