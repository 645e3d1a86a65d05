"""The digest at the end of each text file that kogen writes, which shows whether the file has been edited since.

It is part of the file, so it survives a copy, a move and a checkout. It guards against accidents and is no signature.
"""

from __future__ import annotations

import hashlib
import re
from typing import Literal

Syntax = Literal["hash", "cpp", "markup", "json"]
JSON_KEY = "digest"
_LABEL = "kogen-sha256:"
_DIGITS = 64
_COMMENTS = {"hash": "# {}\n", "cpp": "// {}\n", "markup": "<!-- {} -->\n"}
_DIGEST = re.compile(rf"{_LABEL}[0-9a-f]{{{_DIGITS}}}")
_COMMENT = re.compile(rf"(?m)^(?:#|//|<!--) {_DIGEST.pattern}(?: -->)?$\n?")
_JSON_MEMBER = re.compile(rf',\n  "{JSON_KEY}": "{_DIGEST.pattern}"')


def with_digest(text: str, syntax: Syntax) -> str:
    """The digest is a comment on a last line of its own. In JSON it is the last key of the outermost object."""
    if syntax == "json":
        members = text.rstrip().removesuffix("}").rstrip()
        blank = f'{members},\n  "{JSON_KEY}": "{_LABEL}"\n}}\n'
    else:
        blank = text.removesuffix("\n") + "\n" + _COMMENTS[syntax].format(_LABEL)
    before, _, after = blank.rpartition(_LABEL)
    return before + _LABEL + _sha256(blank) + after


def without_digest(text: str) -> str:
    return _JSON_MEMBER.sub("", _COMMENT.sub("", text))


def has_digest(text: str) -> bool:
    return _DIGEST.search(text) is not None


def recorded_digest(text: str) -> str | None:
    """That of the file as kogen wrote it, whatever has been edited since."""
    found = _DIGEST.findall(text)
    return found[-1] if found else None


def is_unedited(text: str) -> bool:
    before, label, rest = text.rpartition(_LABEL)
    return bool(label) and rest[:_DIGITS] == _sha256(before + label + rest[_DIGITS:])


def normalised(text: str) -> str:
    """Without what git or an editor changes unasked: the kind of line ending, and the ending of the last line."""
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\n")


def _sha256(text: str) -> str:
    return hashlib.sha256(normalised(text).encode()).hexdigest()
