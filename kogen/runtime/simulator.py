"""The simulated GPU: the rendered source, compiled for this machine and run on fibers."""

from __future__ import annotations

import ctypes
import os
import threading
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kogen.errors import DeviceError, RequestError, ToolchainError
from kogen.render.sources import Prelude
from kogen.render.support import render_machine
from kogen.target.schema import Target
from kogen.toolchain.host import compile_simulated
from kogen.toolchain.scratch import scratch_folder

SCALED_DOWN_SMS = 8
_POISON = 0xFF
_GUARD_BYTES = 256
_MOST_POISONED = 32 << 20  # Bytes of an allocation. The host provides the rest only as it is used.
_ADDRESS_BITS = 64


@dataclass(frozen=True)
class Simulation:
    """`full_grid` runs the target's own number of blocks instead of 8.

    A `seed` other than 0 shuffles blocks and threads, stalls blocks, and lands copies late and out of order. On a
    target with chiplets, `xcd_rotation` is the XCD that gets the first block, `uneven_dispatch` crowds blocks into some
    XCDs, and `iod_phase` moves pages of memory among the IODs.
    """

    full_grid: bool = False
    seed: int = 0
    xcd_rotation: int = 0
    iod_phase: int = 0
    uneven_dispatch: bool = False

    def __post_init__(self) -> None:
        for name in ("seed", "xcd_rotation", "iod_phase"):
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, Integral) or value < 0:
                raise RequestError(f"the simulation's {name} must be an integer of 0 or more, not {value!r}")


class SimulatedChip(ctypes.Structure):
    """As in isa/sim/chip.h. The machine counts the 16-byte polls that stayed in the reader's IOD, and the others."""

    _fields_ = (
        *((name, ctypes.c_uint32) for name in ("seed", "xcds", "l2s", "iods", "rotation", "phase", "uneven")),
        *((name, ctypes.c_uint64) for name in ("page_bytes", "near_polls", "far_polls")),
        ("iod_masks", ctypes.c_uint64 * _ADDRESS_BITS),
    )


def _chip(target: Target, simulation: Simulation) -> SimulatedChip:
    dispatch = (simulation.xcd_rotation % target.xcds, simulation.iod_phase % target.iods, simulation.uneven_dispatch)
    chip = SimulatedChip(simulation.seed % 2**32, target.xcds, target.l2_count, target.iods, *map(int, dispatch), 1)
    if target.chiplets:
        chip.page_bytes = target.chiplets.page_bytes
        for number, bits in enumerate(target.chiplets.address_bits):
            chip.iod_masks[number] = sum(1 << bit for bit in bits)
    return chip


class _Launch(NamedTuple):
    kernel: SimulatedKernel
    argument: ctypes.Structure
    blocks: int
    together: bool


class SimulatedDevice:
    """Fresh memory is poisoned with NaN, and a write beside an allocation is an error.

    `peers` are the GPUs of one machine, this among them. Their cooperative launches run as one, once each has made its
    own or the host looks at any; so a GPU that never starts is seen to stall.
    """

    name = "simulator"
    prelude: Prelude = "sim"
    sms = 1

    def __init__(self, target: Target, simulation: Simulation) -> None:
        self.chip, self._lanes = _chip(target, simulation), target.compute.lanes
        self._allocations: dict[int, NDArray[np.uint8]] = {}
        self._pinned: list[NDArray[Any]] = []
        self._thread: threading.Thread | None = None
        self._idle = threading.Event()  # Not the thread's own state: an interrupted `join` corrupts that.
        self._idle.set()
        self._error = ""
        self.peers = [self]
        self._inboxes: dict[int, int] = {}
        self._queued: _Launch | None = None

    def compile(self, source: str, architecture: str) -> bytes:
        return compile_simulated(source, render_machine(self._lanes)).code

    def load(
        self, binary: bytes, name: str, threads: int, shared_bytes: int = 0, early: bool = False
    ) -> SimulatedKernel:
        # A file of its own gives each loaded kernel its own globals.
        with scratch_folder({"kernel.so": binary}) as folder:
            try:
                library = ctypes.CDLL(str(folder / "kernel.so"))
            except OSError as cause:
                raise ToolchainError(f"cannot load the simulated kernel ({cause}); try another TMPDIR") from None
        library.kogen_launch.restype = ctypes.c_bool
        return SimulatedKernel(self, library, name, threads, shared_bytes)

    def free_bytes(self) -> int:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def allocate(self, size: int) -> int:
        memory = np.empty(size + 3 * _GUARD_BYTES, np.uint8)
        memory = memory[-memory.ctypes.data % _GUARD_BYTES :][: size + 2 * _GUARD_BYTES]
        memory[: _GUARD_BYTES + _MOST_POISONED] = memory[-_GUARD_BYTES:] = _POISON
        address = memory.ctypes.data + _GUARD_BYTES
        self._allocations[address] = memory
        return address

    def free(self, address: int) -> None:
        self._join()
        del self._allocations[address]
        self._inboxes.pop(address, None)

    def allocate_shared(self, size: int) -> int:
        address = self.allocate(size)
        self._inboxes[address] = address + size
        return address

    def allocate_mapped(self, words: int) -> tuple[NDArray[np.int32], int]:
        address = self.allocate(4 * words)
        return self._allocations[address][_GUARD_BYTES:-_GUARD_BYTES].view(np.int32), address

    def pin(self, memory: NDArray[Any]) -> None:
        self._pinned.append(memory)

    def pinned_address(self, memory: NDArray[Any]) -> int:
        return int(memory.ctypes.data)

    def upload(self, address: int, data: NDArray[Any]) -> None:
        self.wait()
        data = np.ascontiguousarray(data)
        ctypes.memmove(address, data.ctypes.data, data.nbytes)

    def download(self, address: int, into: NDArray[Any]) -> None:
        self.wait()
        ctypes.memmove(into.ctypes.data, address, into.nbytes)

    def zero(self, address: int, size: int) -> None:
        self.wait()
        ctypes.memset(address, 0, size)

    def copy(self, to: int, source: int, size: int, rows: int = 1, pitches: tuple[int, int] | None = None) -> None:
        self.wait()
        to_pitch, source_pitch = pitches or (size, size)
        for row in range(rows):
            ctypes.memmove(to + row * to_pitch, source + row * source_pitch, size)

    def start(self, kernel: SimulatedKernel, argument: ctypes.Structure, blocks: int, together: bool) -> None:
        self.wait()
        self._queued = _Launch(kernel, type(argument).from_buffer_copy(argument), blocks, together)
        if not together or all(peer._queued for peer in self.peers):
            self._run_queued()

    def _run_queued(self) -> None:
        queued = {peer: peer._queued for peer in self.peers if peer._queued}
        if not queued:
            return

        def run() -> None:
            try:
                self._error = self._run(list(queued.values()))
                for memory in [memory for peer in queued for memory in list(peer._allocations.values())]:
                    if (memory[:_GUARD_BYTES] != _POISON).any() or (memory[-_GUARD_BYTES:] != _POISON).any():
                        self._error = f"a write beside an allocation of {len(memory) - 2 * _GUARD_BYTES:,} bytes"
            finally:
                idle.set()

        idle, thread = threading.Event(), threading.Thread(target=run, name="kogen-simulator", daemon=True)
        for peer in queued:
            peer._queued, peer._thread, peer._idle = None, thread, idle
        thread.start()

    def _run(self, launches: list[_Launch]) -> str:
        kernel, _, blocks, together = launches[0]
        message = ctypes.create_string_buffer(512)
        entry = ctypes.cast(getattr(kernel.library, kernel.name), ctypes.c_void_p)
        arguments = (ctypes.c_void_p * len(launches))(*(ctypes.addressof(launch.argument) for launch in launches))
        ends = [end for peer in self.peers for inbox in peer._inboxes.items() for end in inbox]
        grid = (len(launches), blocks, ctypes.c_bool(together), kernel.threads, ctypes.c_size_t(kernel.shared_bytes))
        chip = (ctypes.byref(self.chip), (ctypes.c_size_t * len(ends))(*ends), len(ends) // 2)
        kernel.library.kogen_launch(entry, arguments, *grid, *chip, message, ctypes.c_size_t(len(message)))
        return message.value.decode()

    def signal(self) -> None:
        """There is no queue, so the latest launch is all that a peer can have to wait for."""

    def follow(self, peer: SimulatedDevice) -> None:
        peer.wait()

    def busy(self) -> bool:
        if self._queued:
            self._run_queued()
        return not self._idle.is_set()

    def wait(self, limit_s: float = 0.0) -> None:
        """The machine ends a launch that stops making progress, so host time sets no limit."""
        self._join()
        error, self._error = self._error, ""
        if error:
            raise DeviceError(f"the simulator stopped the kernel: {error}")

    def close(self) -> None:
        self._join()
        self._allocations.clear()

    def _join(self) -> None:
        if self.busy() and self._thread is not threading.current_thread():  # A finaliser can run on any thread.
            self._idle.wait()


def simulate_gpus(target: Target, simulation: Simulation, count: int) -> list[SimulatedDevice]:
    devices = [SimulatedDevice(target, simulation) for _ in range(count)]
    for device in devices:
        device.peers = devices
    return devices


@dataclass(frozen=True)
class SimulatedKernel:
    device: SimulatedDevice
    library: ctypes.CDLL
    name: str
    threads: int
    shared_bytes: int
    registers: None = None

    def launch(self, argument: ctypes.Structure, blocks: int, together: bool = False) -> None:
        self.device.start(self, argument, blocks, together)
