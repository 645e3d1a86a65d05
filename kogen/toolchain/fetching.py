"""Fetches ROCm's compiler and runtime from a conda channel. It needs neither conda nor root."""

from __future__ import annotations

import asyncio
import logging
import shutil
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import filelock

from kogen.errors import ToolchainError
from kogen.extras import require_extra
from kogen.toolchain.rocm import (
    COMPLETE_MARK,
    FETCHED_VERSION,
    Rocm,
    fetched_folder,
    find_rocm,
    has_fetched_rocm,
    missing_libraries,
    require_platform,
    setup_command,
)

CHANNEL = "conda-forge"
_PACKAGE = f"hip-runtime-amd=={FETCHED_VERSION}"
_log = logging.getLogger("kogen")
Progress = Callable[[int, int], None]  # Bytes downloaded, and bytes in all.


def fetch_rocm(channel: str = CHANNEL, progress: Progress = lambda done, total: None, always: bool = False) -> Rocm:
    """Fetches nothing if there is a ROCm already, or with `always` if there is a fetched one.

    The folder counts only once its mark, written last, is there.
    """
    if not always and (rocm := find_rocm()):
        return rocm
    require_platform()
    require_extra("rocm", "fetching ROCm", error=ToolchainError, then=setup_command())
    folder = fetched_folder()
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with _lock(folder.with_name(f"{folder.name}.lock")):
            if not has_fetched_rocm():
                _replace(folder, channel, progress)
    except OSError as cause:
        raise ToolchainError(
            f"cannot write ROCm to {folder}: {cause.strerror}; set XDG_DATA_HOME to a folder with 1 GB free"
        ) from None
    return Rocm(folder, fetched=True)


def _lock(path: Path) -> AbstractContextManager[object]:
    lock = filelock.FileLock(path)
    try:
        return lock.acquire(blocking=False)
    except filelock.Timeout:
        _log.warning("waiting for another `kogen setup rocm`")
        return lock.acquire()


def _replace(folder: Path, channel: str, progress: Progress) -> None:
    install_packages([_PACKAGE], folder, channel, progress)
    if missing := missing_libraries(folder):
        raise ToolchainError(f"{_PACKAGE} of {channel} has no {', '.join(missing)}; name another --channel")
    (folder / COMPLETE_MARK).touch()


def install_packages(packages: Sequence[str], folder: Path, channel: str, progress: Progress) -> None:
    """Replaces `folder` with these conda packages and what they depend on."""
    downloads = folder.with_name(f"{folder.name}.downloads")
    (folder / COMPLETE_MARK).unlink(missing_ok=True)
    for leftover in (folder, downloads):
        shutil.rmtree(leftover, ignore_errors=True)
    try:
        asyncio.run(_install(folder, downloads, packages, channel, progress))
    finally:
        shutil.rmtree(downloads, ignore_errors=True)


async def _install(folder: Path, downloads: Path, packages: Sequence[str], channel: str, progress: Progress) -> None:
    import rattler
    from rattler.install import InstallerReporter

    class Reporter(InstallerReporter):
        def on_populate_cache_start(self, operation: int, package_name: str) -> int:
            return operation

        def on_download_start(self, cache_entry: int) -> int:
            return cache_entry

        def on_download_progress(self, download_idx: int, downloaded: int, total: int | None) -> None:
            done[download_idx] = downloaded
            progress(sum(done.copy().values()), sum(record.size or 0 for record in records))

    done: dict[int, int] = {}
    reporter = Reporter()  # type: ignore[abstract]  # The methods that it inherits do nothing.
    try:
        gateway = rattler.Gateway(cache_dir=downloads / "index")
        machine = rattler.VirtualPackage.detect()
        records = await rattler.solve([channel], packages, gateway=gateway, virtual_packages=machine)
        await rattler.install(records, folder, cache_dir=downloads / "packages", reporter=reporter)
    except Exception as cause:  # py-rattler's errors have no common base.
        reason = " ".join(str(cause).split())[:400]
        raise ToolchainError(
            f"cannot fetch {', '.join(packages)} from {channel} ({reason}); check the network and the disk and run "
            f"`{setup_command()}` again, name a mirror with --channel, or set ROCM_PATH to an installed ROCm"
        ) from None
