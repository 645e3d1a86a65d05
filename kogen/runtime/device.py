"""What the runtime needs from a device."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from kogen.render.sources import Prelude


class Kernel(Protocol):
    @property
    def registers(self) -> int | None:
        """What each thread starts with, on a device that has registers."""

    def launch(self, argument: ctypes.Structure, blocks: int, together: bool = False) -> None:
        """Start it. With `together`, all blocks are resident at once, or nothing starts."""


class Device(Protocol):
    """Work runs in the order in which it was asked for. `close` frees everything.

    Nothing else orders the work of two devices: `wait` for one, or have its peer `follow` it, before that peer's kernel
    uses what it zeroed or wrote.
    """

    name: str
    prelude: Prelude
    sms: int

    def compile(self, source: str, architecture: str) -> bytes: ...

    def load(self, binary: bytes, name: str, threads: int, shared_bytes: int = 0, early: bool = False) -> Kernel:
        """An `early` kernel may start before the one ahead of it has ended, and must wait for that itself."""

    def free_bytes(self) -> int: ...

    def allocate(self, size: int) -> int:
        """Peers' kernels may read it between this device's launches."""

    def allocate_shared(self, size: int) -> int:
        """Memory that peers' running kernels store into while this device's polls it, both at system scope."""

    def free(self, address: int) -> None: ...

    def allocate_mapped(self, words: int) -> tuple[NDArray[np.int32], int]:
        """Host memory that a running kernel can use, and its address on the device."""

    def pin(self, memory: NDArray[Any]) -> None:
        """Let running kernels on any device use these whole pages, until this device closes. None may run now."""

    def pinned_address(self, memory: NDArray[Any]) -> int: ...

    def upload(self, address: int, data: NDArray[Any]) -> None: ...

    def download(self, address: int, into: NDArray[Any]) -> None: ...

    def zero(self, address: int, size: int) -> None: ...

    def signal(self) -> None:
        """Marks the end of the work so far, for peers to follow."""

    def follow(self, peer: Self) -> None:
        """Later work waits for the peer's work up to its latest signal, and sees what that wrote. The host goes on."""

    def copy(self, to: int, source: int, size: int, rows: int = 1, pitches: tuple[int, int] | None = None) -> None:
        """`rows` of `size` bytes. `pitches` are the distances between them where they go and where they come from."""

    def busy(self) -> bool: ...

    def wait(self, limit_s: float) -> None:
        """Until all work is done. A GPU that takes longer than `limit_s` is an error."""

    def close(self) -> None: ...


def meet(devices: Sequence[Device]) -> None:
    """Each device's later work follows the work so far of all. They meet at the first, so calls grow only linearly."""
    first, *others = devices
    for other in others:
        other.signal()
        first.follow(other)
    if others:
        first.signal()
    for other in others:
        other.follow(first)
