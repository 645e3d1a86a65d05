"""Compiled binaries, keyed on everything that went into them."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import filelock

from kogen.io.atomic import write_atomically
from kogen.io.user_folders import cache_home

_log = logging.getLogger("kogen")
_MAGIC = b"kogen cache 1\n"
_DIGEST_BYTES = 32
_HEAD_BYTES = 1 << 18
_LOCK_TIMEOUT_S = 300


@dataclass(frozen=True)
class Binary:
    code: bytes
    log: str


def cache_folder() -> Path:
    if chosen := os.environ.get("KOGEN_CACHE"):
        return Path(chosen)
    return cache_home()


def file_identity(path: Path) -> str:
    """Tells builds of a tool apart by name, size and head. The head has the build id and the symbols' addresses."""
    with path.open("rb") as file:
        return f"{path.name} {os.fstat(file.fileno()).st_size} {hashlib.sha256(file.read(_HEAD_BYTES)).hexdigest()}"


def without_banner(source: str) -> str:
    """Blanks the first line's comment. It names the model, and models that differ only in name can share a binary."""
    return re.sub(r"\A//[^\\\r\n]*(?=\n)", "", source)


def cached(inputs: Sequence[str], compile_it: Callable[[], Binary]) -> Binary:
    """The binary for `inputs` (compiler, options, source). A damaged entry is rebuilt; a broken cache is passed by."""
    path = cache_folder() / hashlib.sha256(json.dumps(list(inputs)).encode()).hexdigest()
    binary = _read(path)
    try:
        if binary is None:
            path.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(path.with_suffix(".lock"), timeout=_LOCK_TIMEOUT_S):
                if (binary := _read(path)) is None:
                    binary = compile_it()
                    _write(path, binary)
    except OSError as cause:
        _log.warning("cannot use the cache in %s (%s); set KOGEN_CACHE to a writable folder", path.parent, cause)
    return binary or compile_it()


def _read(path: Path) -> Binary | None:
    try:
        data = path.read_bytes().removeprefix(_MAGIC)
    except OSError:
        return None
    digest, body = data[:_DIGEST_BYTES], data[_DIGEST_BYTES:]
    if hashlib.sha256(body).digest() != digest:
        return None
    log, _, code = body.partition(b"\0")
    return Binary(code, log.decode())


def _write(path: Path, binary: Binary) -> None:
    body = binary.log.encode() + b"\0" + binary.code
    write_atomically(path, _MAGIC + hashlib.sha256(body).digest() + body)
