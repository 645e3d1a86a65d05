"""Fetches a checkpoint's files from the Hugging Face hub into its usual cache."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors, utils

from kogen.errors import CheckpointError

SETTINGS_FILES = ("config.json", "generation_config.json")
VOCABULARY_FILES = (
    *("tokenizer.json", "tokenizer.*.json", "tekken.json", "vocab.json", "vocab.txt", "merges.txt", "bpe.codes"),
    *("tokenizer.model*", "spiece.model", "spm.model", "sentencepiece*.model", "tiktoken.model"),
)
TEXT_FILES = (
    *VOCABULARY_FILES,
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "model-*.safetensors")


def fetch(repository: str, patterns: Sequence[str], progress: bool) -> Path:
    """The cached folder of `repository`, holding the files that match. Pickles and code are never fetched."""
    hidden = not (progress and sys.stderr.isatty()) and not utils.are_progress_bars_disabled()
    try:
        with _bars_hidden() if hidden else nullcontext():
            return Path(huggingface_hub.snapshot_download(repository, allow_patterns=list(patterns)))
    except errors.GatedRepoError:
        raise CheckpointError(f"{repository} is gated: accept its licence on the hub and run `hf auth login`") from None
    except errors.RepositoryNotFoundError:
        raise CheckpointError(f"{repository} is not a folder here, nor a model on the hub that you can read") from None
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
