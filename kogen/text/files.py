"""Collects tokenizer files and chat templates, within their limits and as the UTF-8 that transformers reads."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kogen.checkpoint.hub import TEXT_FILES, VOCABULARY_FILES
from kogen.errors import CheckpointError
from kogen.io.documents import read_json
from kogen.io.text_files import MAX_BYTES, MAX_TABLE_BYTES, check_not_pointer, read_text, spell_bytes
from kogen.resources import TEMPLATES

# The keys of config.json by which transformers chooses a tokenizer. It would validate the others, to no purpose here.
_CONFIG_KEYS = ("model_type", "model_name", "tokenizer_class", "transformers_version")


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    origin: str


TemplateName = str | os.PathLike[str] | ChatTemplate


@dataclass(frozen=True)
class TokenizerFiles:
    """`fallback` is the chat template to use if transformers finds none in `contents`."""

    contents: dict[str, bytes]
    vocabulary_file: str | None
    fallback: str | None
    may_have_template: bool


def read_chat_template(given: TemplateName) -> ChatTemplate:
    """`given` is Jinja source, a file of it, or a JSON file with the key `chat_template`."""
    if isinstance(given, ChatTemplate):
        return given
    if not isinstance(given, str | os.PathLike):
        raise CheckpointError(f"chat_template is a file or the source of a Jinja template, not {given!r:.60}")
    if isinstance(given, str) and _is_jinja(given):
        if len(given) > MAX_BYTES:
            raise CheckpointError(f"chat_template: larger than the limit of {spell_bytes(MAX_BYTES)}")
        return ChatTemplate(given, "chat_template")
    path = Path(os.path.expanduser(given))
    if path.suffix.lower() == ".json":
        source = read_json(path, CheckpointError).data.get("chat_template")
    else:
        source = read_text(path, CheckpointError)
    if not (isinstance(source, str) and _is_jinja(source)):
        raise CheckpointError(f"{path}: it holds no Jinja template; give a file such as a model's chat_template.jinja")
    return ChatTemplate(source, str(path))


def read_tokenizer_files(folder: Path) -> TokenizerFiles | None:
    """None if the folder has no tokenizer."""
    vocabularies = _matching(folder, VOCABULARY_FILES)
    if not vocabularies and not os.path.exists(folder / "tokenizer_config.json"):
        return None
    contents: dict[str, bytes] = {}
    settings: dict[str, dict[str, Any]] = {}
    for name in _matching(folder, TEXT_FILES):
        path = folder / name
        if name in vocabularies:
            contents[name] = _read_vocabulary(path)
        elif path.suffix == ".json":
            settings[name] = dict(read_json(path, CheckpointError).data)
        else:
            contents[name] = read_text(path, CheckpointError).encode()
        if sum(map(len, contents.values())) > 4 * MAX_TABLE_BYTES:
            limit = spell_bytes(4 * MAX_TABLE_BYTES)
            raise CheckpointError(f"{folder}: the tokenizer's files are together larger than the limit of {limit}")
    config = read_json(folder / "config.json", CheckpointError).data if os.path.exists(folder / "config.json") else {}
    settings["config.json"] = {key: config[key] for key in _CONFIG_KEYS if key in config}
    contents |= {name: json.dumps(data).encode() for name, data in settings.items()}

    fallback = settings.get("chat_template.json", {}).get("chat_template")
    if not isinstance(fallback, str):
        fallback = _bundled_template(config.get("model_type"))
    in_settings = settings.get("tokenizer_config.json", {}).get("chat_template")
    may_have_template = bool(fallback or in_settings or any(name.endswith(".jinja") for name in contents))
    return TokenizerFiles(contents, next(iter(vocabularies), None), fallback, may_have_template)


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def _matching(folder: Path, patterns: tuple[str, ...]) -> list[str]:
    paths = (path for pattern in patterns for path in sorted(folder.glob(pattern)) if not path.is_dir())
    return list(dict.fromkeys(path.relative_to(folder).as_posix() for path in paths))


def _read_vocabulary(path: Path) -> bytes:
    if path.suffix in (".json", ".txt"):
        return read_text(path, CheckpointError, MAX_TABLE_BYTES).encode()
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TABLE_BYTES + 1)
    except OSError as cause:
        raise CheckpointError(f"{path}: cannot read it: {cause.strerror}") from None
    if len(data) > MAX_TABLE_BYTES:
        raise CheckpointError(f"{path}: larger than the limit of {spell_bytes(MAX_TABLE_BYTES)}")
    check_not_pointer(path, data, CheckpointError)
    return data


def _bundled_template(model_type: object) -> str | None:
    """kogen's own template, for a family that is published without one."""
    for path in (TEMPLATES / "chat").glob("*.jinja"):
        if path.stem == model_type:
            return read_text(path, CheckpointError)
    return None
