"""`config.json`, as a model's code sees it."""

from __future__ import annotations

import difflib
import logging
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from kogen.dsl.tensor import caller
from kogen.errors import CheckpointError, KogenError
from kogen.io.documents import Document, Schema, read_json, suggestion

MAX_KEYS = 1000
_log = logging.getLogger("kogen")


class Config:
    """Keys read as attributes: `c.hidden_size`, or `c.get("head_dim", 64)` with a default."""

    def __init__(self, document: Document) -> None:
        self._document = document

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_"):
            raise AttributeError(key)
        if key not in self._document.data:
            line = caller(__file__)
            raise self.fault(key, f"{line} reads this key, but it is missing{suggestion(key, self._document.data)}")
        return self._document.data[key]

    def get(self, key: str, default: Any = None) -> Any:
        """The value of `key`, or `default` if it is missing or null."""
        value = self._document.data.get(key)
        return default if value is None else value

    def fault(self, key: str, message: str) -> KogenError:
        """An error to raise about `key`, with the file and line."""
        return self._document.fault((key,), message)

    def parse(self, schema: type[Schema], *keys: str) -> Schema:
        """The configuration, or the mapping under `keys`, validated by a pydantic model.

        Configurations hold many keys that do not matter, so unknown ones pass, unless one is nearly the name of a
        setting that would otherwise take its default.
        """
        if not keys:
            absent = [name for name in schema.model_fields if self.get(name) is None]
            for key in self._document.data:
                close = difflib.get_close_matches(key[:200].strip().lower(), absent, n=1, cutoff=0.9)
                if close and key not in schema.model_fields:
                    raise self.fault(key, f"unknown key; did you mean {close[0]}?")
        parsed = self._document.parse(schema, *keys)
        for key, given in reduce(getitem, keys, self._document.data).items():
            if isinstance(given, bool) and key in schema.model_fields and not isinstance(getattr(parsed, key), bool):
                raise self._document.fault((*keys, key), f"expected a number, not {given}")
        return parsed


def read_config(path: Path) -> Config:
    document = read_json(path, CheckpointError)
    if len(document.data) > MAX_KEYS:
        raise document.fault((), f"it has {len(document.data):,} keys, and the limit is {MAX_KEYS:,}")
    return Config(document)


def end_tokens(*configs: Config) -> tuple[int, ...]:
    """Every end token that any of the files names."""
    found: list[int] = []
    for config in configs:
        value = config.get("eos_token_id", [])
        if config.get("eos_token_ids", value) not in (value, [value]):
            _log.warning("%s", config.fault("eos_token_ids", "this key is not read; did you mean eos_token_id?"))
        ids = value if isinstance(value, list) else [value]
        if not all(type(token) is int for token in ids):
            raise config.fault("eos_token_id", f"expected a token id or a list of them, not {value!r:.60}")
        found += ids
    return tuple(dict.fromkeys(found))
