"""What the two vendors' devices share: bookkeeping, bounded waits and the residency check."""

from __future__ import annotations

import ctypes
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from kogen.errors import DeviceError
from kogen.render.sources import Prelude
from kogen.target.card import Card
from kogen.toolchain.kernels import compile_source

DriverCall = Callable[..., tuple[Any, ...]]  # Both bindings return a status, then the results.
DRAIN_S = 60.0
_SPIN_S = 0.02


class GpuDevice(ABC):
    """One stream on one GPU. A vendor supplies the driver calls."""

    prelude: Prelude

    def __init__(self, card: Card) -> None:
        self.name, self.sms, self.ordinal = card.name, card.sms, card.ordinal
        self._peers: list[GpuDevice] = []  # Those whose kernels may use this one's memory.
        self._allocations: set[int] = set()
        self._releases: list[tuple[DriverCall, Any]] = []
        self._modules: dict[bytes, Any] = {}  # HIP does not promise to copy a binary, so this also keeps each alive.
        self._pinned: list[NDArray[Any]] = []
        self._overdue = self._closed = self._released = False

    @abstractmethod
    def call(self, function: DriverCall, *arguments: Any) -> Any:
        """A driver call on this device, from any thread, leaving that thread's own device as it was."""

    @abstractmethod
    def load(self, binary: bytes, name: str, threads: int, shared_bytes: int = 0, early: bool = False) -> GpuKernel: ...

    @abstractmethod
    def start(self, kernel: GpuKernel, blocks: int, parameters: int, together: bool) -> None:
        """`parameters` is the address of a pointer to the argument, which the driver copies before it returns."""

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def zero(self, address: int, size: int) -> None: ...

    @abstractmethod
    def signal(self) -> None: ...

    @abstractmethod
    def follow(self, peer: Self) -> None: ...

    @abstractmethod
    def copy(self, to: int, source: int, size: int, rows: int = 1, pitches: tuple[int, int] | None = None) -> None: ...

    @abstractmethod
    def stamp(self) -> Any:
        """A new event, which takes the time when the work so far has ended."""

    @abstractmethod
    def seconds_between(self, first: Any, second: Any) -> float:
        """Of two stamps that have been waited for."""

    @abstractmethod
    def busy(self) -> bool: ...

    @abstractmethod
    def pinned_address(self, memory: NDArray[Any]) -> int: ...

    @abstractmethod
    def _allocate(self, size: int) -> int: ...

    @abstractmethod
    def _allocate_shared(self, size: int) -> int: ...

    @abstractmethod
    def _enable_access(self, peer: Self) -> None:
        """It belongs to the process, so it may be on already, and is never turned off."""

    @abstractmethod
    def _free(self, address: int) -> None: ...

    @abstractmethod
    def _map(self, size: int) -> tuple[int, int]:
        """Coherent host memory: its address on the host, and on the device."""

    @abstractmethod
    def _pin(self, host: int, size: int) -> None:
        """As coherent memory, for every device."""

    @abstractmethod
    def _copy_in(self, address: int, host: int, size: int) -> None:
        """Returns once the host's memory has been read."""

    @abstractmethod
    def _copy_out(self, host: int, address: int, size: int) -> None: ...

    def compile(self, source: str, architecture: str) -> bytes:
        return compile_source(source, architecture).code

    def allocate(self, size: int) -> int:
        return self._own(self._allocate, size)

    def allocate_shared(self, size: int) -> int:
        return self._own(self._allocate_shared, size)

    def reach(self, peer: Self) -> None:
        """Let this device's kernels use the peer's memory."""
        if peer.ordinal != self.ordinal:
            self._enable_access(peer)
        peer._peers.append(self)

    def free(self, address: int) -> None:
        for device in self._users():  # CUDA's free waits for the peers too, with no limit.
            device._drain()
        self._allocations.remove(address)
        self._free(address)

    def allocate_mapped(self, words: int) -> tuple[NDArray[np.int32], int]:
        host, address = self._map(4 * words)
        return np.ctypeslib.as_array((ctypes.c_int32 * words).from_address(host)), address

    def pin(self, memory: NDArray[Any]) -> None:
        self._pin(memory.ctypes.data, memory.nbytes)
        self._pinned.append(memory)

    def upload(self, address: int, data: NDArray[Any]) -> None:
        data = np.ascontiguousarray(data)
        if data.nbytes:
            self._drain()
            self._copy_in(address, data.ctypes.data, data.nbytes)

    def download(self, address: int, into: NDArray[Any]) -> None:
        if into.nbytes:
            self._drain()
            self._copy_out(into.ctypes.data, address, into.nbytes)
            self._drain()

    def wait(self, limit_s: float) -> None:
        start = time.monotonic()
        while self.busy():
            waited = time.monotonic() - start
            if waited > limit_s:
                self._overdue = True
                raise self._stuck(f"did not finish within {limit_s:.0f} s")
            if waited > _SPIN_S:
                time.sleep(1e-4)
        self._overdue = False

    def close(self) -> None:
        self.close_together([self])

    @staticmethod
    def close_together(devices: Sequence[GpuDevice]) -> None:
        closing = [device for device in dict.fromkeys(devices) if not device._closed]
        for device in closing:
            device._closed = True
        for user in dict.fromkeys(user for device in closing for user in device._users()):
            # After a fault every call fails, and the driver frees the rest. So failures are passed over.
            with suppress(DeviceError):
                user._drain()
            if user._overdue:  # Freeing would block on the kernel that is stuck, or take memory from under it.
                return
        for device in closing:
            device._release()

    @property
    def _which(self) -> str:
        """For errors: GPUs that work together have the same name."""
        return f" (GPU {self.ordinal})" if self._peers or self.ordinal else ""

    def _users(self) -> list[GpuDevice]:
        return [self, *(peer for peer in self._peers if not peer._released)]

    def _own(self, allocate: Callable[[int], int], size: int) -> int:
        try:
            address = allocate(max(size, 1))
        except DeviceError as cause:
            raise DeviceError(f"cannot allocate {size:,} bytes on {self.name}{self._which}: {cause}") from None
        self._allocations.add(address)
        return address

    def _release(self) -> None:
        self._released = True
        for address in self._allocations:
            with suppress(DeviceError):
                self._free(address)
        for release, handle in reversed(self._releases):
            with suppress(DeviceError):
                self.call(release, handle)

    def _module(self, binary: bytes, load: DriverCall, unload: DriverCall) -> Any:
        """A binary is loaded once, however many kernels are taken from it."""
        if binary not in self._modules:
            self._modules[binary] = self.call(load, binary)
            self._releases.append((unload, self._modules[binary]))
        return self._modules[binary]

    def _drain(self) -> None:
        """Frees, and copies of pageable memory, wait for the GPU with no limit. This comes first, and has one."""
        if self._overdue and self.busy():
            raise self._stuck("is still running a kernel that is overdue")
        self.wait(DRAIN_S)

    def _stuck(self, how: str) -> DeviceError:
        return DeviceError(f"{self.name}{self._which} {how}; end this process to free it")


@dataclass(frozen=True)
class GpuKernel:
    device: GpuDevice
    function: Any
    threads: int
    shared_bytes: int
    resident_blocks: int
    registers: int
    early: bool = False

    def launch(self, argument: ctypes.Structure, blocks: int, together: bool = False) -> None:
        if together and blocks > self.resident_blocks:
            raise DeviceError(
                f"the kernel needs {blocks} blocks resident together, but {self.device.name} holds "
                f"{self.resident_blocks}; lower the blocks knob"
            )
        pointers = (ctypes.c_void_p * 1)(ctypes.addressof(argument))
        self.device.start(self, blocks, ctypes.addressof(pointers), together)
