"""Writes the files that users ask for. Without `force`, only kogen's own unedited output is replaced."""

from __future__ import annotations

import errno
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from kogen.errors import KogenError
from kogen.io.atomic import lock_folder
from kogen.io.authorship import find_obstacle, refuse

_STDOUT, _STDERR = 1, 2
_READER_TIMEOUT_S = 5
_WAYS_OUT = {
    errno.ENOSPC: "free some space, or choose another path with -o",
    errno.EDQUOT: "free some space, or choose another path with -o",
    errno.EFBIG: "raise the limit on the size of a file (ulimit -f)",
}


def check_file(path: Path, force: bool = False) -> None:
    """Refuses what `write_file` would refuse, for a command to call before its slow part. It makes nothing."""
    if not is_stream(path):
        check_files(path.parent, {path.name: None}, force)


def write_file(path: Path, text: str, force: bool = False) -> None:
    """`text` has its digest. A device or a pipe, such as /dev/stdout, is written to and never replaced."""
    if is_stream(path):
        with reporting(str(path)), os.fdopen(_open_stream(path), "wb") as stream:
            stream.write(text.encode())
    else:
        write_files(path.parent, {path.name: text}, force)


def check_files(folder: Path, files: Mapping[str, bytes | None], force: bool = False) -> None:
    """`files` has each name's new content, where that is known already."""
    refuse([found for name, new in files.items() if (found := find_obstacle(folder / name, new))], force)
    check_folder(folder, _described(folder, files))


def write_files(folder: Path, texts: Mapping[str, str], force: bool = False) -> None:
    """Each text has its digest. A refusal or a full disk leaves all of the earlier files as they were."""
    files = {name: text.encode() for name, text in texts.items()}
    check_files(folder, files, force)
    with reporting(_described(folder, files)), lock_folder(folder) as locked:
        locked.replace(files)


def check_folder(folder: Path, what: str) -> None:
    """Refuses a folder that can be neither written in nor made."""
    absolute = folder.absolute()
    nearest = next(path for path in (absolute, *absolute.parents) if os.path.lexists(path))
    if not os.path.isdir(nearest) or not os.access(nearest, os.W_OK | os.X_OK):
        raise KogenError(
            f"cannot write {what}: {nearest} is not a folder that you can write in; choose another with -o"
        )


@contextmanager
def reporting(what: str) -> Iterator[None]:
    """Turns a failure to write into a message with a way out."""
    try:
        yield
    except OSError as cause:
        way_out = _WAYS_OUT.get(cause.errno or 0, "choose another path with -o")
        raise KogenError(f"cannot write {what}: {cause.strerror}; {way_out}") from None


def is_stream(path: Path) -> bool:
    with suppress(OSError):
        return path.is_char_device() or path.is_fifo() or is_stdout(path) or _leads_to(path, _STDERR)
    return False


def is_stdout(path: Path) -> bool:
    return _leads_to(path, _STDOUT)


def _leads_to(path: Path, descriptor: int) -> bool:
    """When the shell redirects a stream, its name in /dev is a link to an ordinary file."""
    with suppress(OSError):
        return path.is_symlink() and os.path.samestat(path.stat(), os.fstat(descriptor))
    return False


def _open_stream(path: Path) -> int:
    for descriptor in (_STDOUT, _STDERR):
        if _leads_to(path, descriptor):
            return os.dup(descriptor)  # Opening the name again would write from the start of a redirected stream.
    deadline = time.monotonic() + _READER_TIMEOUT_S
    while True:
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_NOCTTY | os.O_NONBLOCK)
        except OSError as cause:
            if cause.errno != errno.ENXIO or not path.is_fifo():
                raise
            if time.monotonic() > deadline:
                raise OSError(cause.errno, f"nothing opened the pipe to read it in {_READER_TIMEOUT_S} s") from None
            time.sleep(0.05)
        else:
            os.set_blocking(descriptor, True)
            return descriptor


def _described(folder: Path, files: Mapping[str, object]) -> str:
    return " and ".join(str(folder / name) for name in files)
