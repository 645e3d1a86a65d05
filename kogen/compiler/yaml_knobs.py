"""Knobs as people write them in YAML files."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from kogen.errors import KogenError
from kogen.io.documents import Document, Keys
from kogen.ir.knobs import KnobSettings, read_knobs


def unquoted(value: Any) -> Any:
    """A number that was written in quotes."""
    return int(value) if isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,9}\s*", value) else value


def read_settings(written: Mapping[str, Any] | None, document: Document, keys: Keys) -> KnobSettings:
    """The mapping that `document` has under `keys`, checked."""
    knobs: dict[str, int | str] = {}
    for key, value in (written or {}).items():
        if (name := key.replace("-", "_")) in knobs:
            raise document.fault((*keys, key), "this knob is set twice")
        knobs[name] = unquoted(value.strip().lower() if isinstance(value, str) else value)
        try:
            read_knobs({name: knobs[name]})
        except KogenError as error:
            raise document.fault((*keys, key), str(error)) from None
    return knobs


def spell_settings(knobs: KnobSettings) -> str:
    return " ".join(f"{name}={value}" for name, value in sorted(knobs.items())) or "the default knobs"
