"""Fetches a checkpoint's files from the Hugging Face hub into its usual cache."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors, utils

from kogen.errors import CheckpointError

SETTINGS_FILES = ("config.json", "generation_config.json", "hf_quant_config.json", "adapter_config.json")
VOCABULARY_FILES = (
    *("tokenizer.json", "tokenizer.*.json", "tekken.json", "vocab.json", "vocab.txt", "merges.txt", "bpe.codes"),
    *("tokenizer.model*", "spiece.model", "spm.model", "sentencepiece*.model", "tiktoken.model"),
)
TEXT_FILES = (
    *VOCABULARY_FILES,
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\w[\w./+-]*)?")
_COMMIT = re.compile(r"[0-9a-f]{40}")


class NotOnHub(CheckpointError):
    """The hub answered that it has no such model."""


def is_id(name: str) -> bool:
    """`owner/name`, or `owner/name@revision`."""
    return bool(_ID.fullmatch(name)) and not name.endswith(".json") and ".." not in name


def pinned(name: str, snapshot: Path) -> str:
    """`name` at the commit of its cached folder. A branch may move between two fetches."""
    return f"{name.partition('@')[0]}@{snapshot.name}" if _COMMIT.fullmatch(snapshot.name) else name


def fetch(name: str, patterns: Sequence[str], progress: bool) -> Path:
    """The cached folder of a repository, or of `repository@revision`, holding the files that match."""
    repository, _, revision = name.partition("@")
    hidden = not (progress and sys.stderr.isatty()) and not utils.are_progress_bars_disabled()
    try:
        with _bars_hidden() if hidden else nullcontext():
            folder = huggingface_hub.snapshot_download(
                repository, revision=revision or None, allow_patterns=list(patterns)
            )
            return Path(folder)
    except errors.RevisionNotFoundError:
        raise CheckpointError(f"{repository} has no branch, tag or commit {revision or 'main'!r} on the hub") from None
    except errors.GatedRepoError:
        raise CheckpointError(f"{repository} is gated: accept its licence on the hub and run `hf auth login`") from None
    except errors.RepositoryNotFoundError:
        raise NotOnHub(f"{repository} is not a folder here, nor a model on the hub that you can read") from None
    except Exception as cause:  # The client raises its HTTP library's errors too, and that library varies.
        reason = (str(cause).strip().splitlines() or [type(cause).__name__])[0]
        raise CheckpointError(f"{repository} is not a folder here, and fetching it failed: {reason}") from None


@contextmanager
def _bars_hidden() -> Iterator[None]:
    utils.disable_progress_bars()
    try:
        yield
    finally:
        utils.enable_progress_bars()
