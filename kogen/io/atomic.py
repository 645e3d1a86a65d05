"""Replaces files so that each is whole at every moment, whether the disk fills up or the process is killed."""

from __future__ import annotations

import errno
import fcntl
import os
import secrets
import stat
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

_LOCK_TIMEOUT_S = 60
_POLL_S = 0.01


class LockedFolder:
    """A folder in which no other kogen of this user is writing. `lock_folder` gives one."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def replace(self, files: Mapping[str, bytes], remove: Iterable[str] = ()) -> None:
        """Deletes `remove`, and then puts `files` in place in their order. Both wait until all data is on the disk.

        A replaced file passes on its permissions. Other hard links to it keep the old content.
        """
        for abandoned in self._path.glob(f"{_prefix()}-*.partial"):  # Its writer was killed, or it would hold the lock.
            abandoned.unlink(missing_ok=True)
        partials = {name: self._path / f"{_prefix()}-{secrets.token_hex(8)}.partial" for name in files}
        try:
            for name, partial in partials.items():
                _write_partial(partial, files[name], self._path / name)
            for name in remove:
                (self._path / name).unlink(missing_ok=True)
            for name, partial in partials.items():
                partial.replace(self._path / name)
        finally:
            for partial in partials.values():
                with suppress(OSError):
                    partial.unlink()


@contextmanager
def lock_folder(folder: Path) -> Iterator[LockedFolder]:
    """Makes the folder if need be. A failure removes the folders that were made for it."""
    made = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
    lock = folder / f"{_prefix()}.lock"
    try:
        descriptor = _acquire(lock)
        try:
            yield LockedFolder(folder)
        finally:
            with suppress(OSError):
                lock.unlink()
            os.close(descriptor)
    except BaseException:
        for path in made:
            with suppress(OSError):
                path.rmdir()
        raise


def write_atomically(path: Path, content: bytes) -> None:
    """For kogen's private files. What a user names goes through `kogen.io.outputs`, which looks before it replaces."""
    with lock_folder(path.parent) as folder:
        folder.replace({path.name: content})


def _prefix() -> str:
    """Users who share a folder such as /tmp cannot remove each other's files."""
    return f".kogen-{os.getuid()}"


def _acquire(lock: Path) -> int:
    """A holder deletes the lock file when it is done, so a lock counts only if its file is still the one at `lock`."""
    deadline = time.monotonic() + _LOCK_TIMEOUT_S
    while time.monotonic() < deadline:
        lock.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(lock, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(descriptor), lock.stat()):
                return descriptor
        except (BlockingIOError, FileNotFoundError):
            pass
        except OSError:  # Some cluster file systems have no locks. Each file is still replaced whole.
            return descriptor
        os.close(descriptor)
        time.sleep(_POLL_S)
    raise OSError(errno.EBUSY, f"another kogen has been writing there for {_LOCK_TIMEOUT_S} s")


def _write_partial(partial: Path, content: bytes, destination: Path) -> None:
    with partial.open("xb") as file:
        with suppress(FileNotFoundError, PermissionError):  # Nothing is there yet, or the file system has no modes.
            if stat.S_ISREG(mode := destination.lstat().st_mode):
                os.fchmod(file.fileno(), mode & 0o777)
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
