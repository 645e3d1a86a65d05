"""An AMD GPU, through HIP. hip-python loads ROCm at its first call, so `find_card` points it there first."""

from __future__ import annotations

from functools import cached_property
from typing import Any, Self

from hip import hip
from numpy.typing import NDArray

from kogen.errors import DeviceError
from kogen.render.sources import Prelude
from kogen.runtime.gpu import DriverCall, GpuDevice, GpuKernel
from kogen.target.card import Card
from kogen.toolchain.rocm import require_rocm

_UNCACHED = 3  # hipDeviceMallocUncached, which hip-python leaves out.
_Status = hip.hipError_t


def _status(function: DriverCall, *arguments: Any) -> tuple[Any, ...]:
    try:
        outcome = function(*arguments)
    except RuntimeError as cause:  # The library, or this function of it, is missing.
        raise DeviceError(f"HIP did not load ({cause}); kogen needs ROCm 6 or later: see `kogen doctor`") from None
    if outcome[0] != _Status.hipSuccess:
        hip.hipGetLastError()  # Or the next library on this thread takes the error for its own.
    return outcome


def _call(function: DriverCall, *arguments: Any) -> Any:
    status, *results = _status(function, *arguments)
    if status != _Status.hipSuccess:
        raise DeviceError(f"{function.__name__} failed: {status.name}")
    return results[0] if len(results) == 1 else results


def find_card() -> Card | None:
    """The first GPU that HIP shows, or None if it shows none."""
    return read_card(0) if count_cards() else None


def count_cards() -> int:
    require_rocm()
    status, count = _status(hip.hipGetDeviceCount)
    if status not in (_Status.hipSuccess, _Status.hipErrorNoDevice):
        raise DeviceError(f"the AMD driver did not start ({status.name}); check `rocminfo`, or use --device sim")
    return int(count) if status == _Status.hipSuccess else 0


def can_reach(card: Card, peer: Card) -> bool:
    return bool(_call(hip.hipDeviceCanAccessPeer, card.ordinal, peer.ordinal))


def read_card(ordinal: int) -> Card:
    # This structure is fixed for all of ROCm 6 and later: the bindings call hipGetDevicePropertiesR0600.
    found = _call(hip.hipGetDeviceProperties, ordinal)
    architecture = found.gcnArchName.partition(":")[0]  # Code built without :sramecc and :xnack runs under any.
    return Card(
        name=found.name.strip() or f"AMD {architecture}",
        architecture=architecture,
        sms=found.multiProcessorCount,
        shared_bytes_per_block=found.sharedMemPerBlock,  # Not sharedMemPerBlockOptin, which HIP may leave at 0.
        registers_per_sm=None,  # HIP works its figure out from the compiler's tables. The architecture fixes it.
        l2_bytes=found.l2CacheSize,
        memory_bytes=found.totalGlobalMem,
        max_threads_per_block=found.maxThreadsPerBlock,
        clock_mhz=found.clockRate // 1000,
        ordinal=ordinal,
    )


class HipDevice(GpuDevice):
    prelude: Prelude = "hip"

    def __init__(self, card: Card) -> None:
        super().__init__(card)
        if not _call(hip.hipGetDeviceProperties, card.ordinal).cooperativeLaunch:
            raise DeviceError(
                f"the driver offers no cooperative launch on {card.name}, which the kernel needs; "
                "update the amdgpu driver and its firmware, or use --device sim"
            )
        self._stream = self.call(hip.hipStreamCreateWithFlags, hip.hipStreamNonBlocking)
        self._releases.append((hip.hipStreamDestroy, self._stream))

    def call(self, function: DriverCall, *arguments: Any) -> Any:
        own = _call(hip.hipGetDevice)
        if own == self.ordinal:
            return _call(function, *arguments)
        _call(hip.hipSetDevice, self.ordinal)
        try:
            return _call(function, *arguments)
        finally:
            hip.hipSetDevice(own)

    def load(self, binary: bytes, name: str, threads: int, shared_bytes: int = 0, early: bool = False) -> GpuKernel:
        module = self._module(binary, hip.hipModuleLoadData, hip.hipModuleUnload)
        function = self.call(hip.hipModuleGetFunction, module, name.encode())
        # All of the LDS is open to a launch, with no attribute to set.
        per_cu = self.call(hip.hipModuleOccupancyMaxActiveBlocksPerMultiprocessor, function, threads, shared_bytes)
        registers = self.call(hip.hipFuncGetAttribute, hip.hipFunction_attribute.HIP_FUNC_ATTRIBUTE_NUM_REGS, function)
        return GpuKernel(self, function, threads, shared_bytes, per_cu * self.sms, registers)

    def start(self, kernel: GpuKernel, blocks: int, parameters: int, together: bool) -> None:
        shape = (kernel.function, blocks, 1, 1, kernel.threads, 1, 1, kernel.shared_bytes, self._stream)
        if together:
            self.call(hip.hipModuleLaunchCooperativeKernel, *shape, parameters)
            self.busy()  # A query flushes the stream, so the kernel runs even if the host now only watches memory.
        else:
            self.call(hip.hipModuleLaunchKernel, *shape, parameters, None)

    def free_bytes(self) -> int:
        return int(self.call(hip.hipMemGetInfo)[0])

    def zero(self, address: int, size: int) -> None:
        self.call(hip.hipMemsetD8Async, address, 0, size, self._stream)

    @cached_property
    def _event(self) -> Any:
        """Without hipEventDisableSystemFence, it releases and acquires at system scope."""
        event = self.call(hip.hipEventCreateWithFlags, hip.hipEventDisableTiming)
        self._releases.append((hip.hipEventDestroy, event))
        return event

    def signal(self) -> None:
        self.call(hip.hipEventRecord, self._event, self._stream)
        self.busy()  # The host may next wait only for a peer, so this stream must be flushed.

    def follow(self, peer: Self) -> None:
        self.call(hip.hipStreamWaitEvent, self._stream, peer._event, 0)

    def copy(self, to: int, source: int, size: int, rows: int = 1, pitches: tuple[int, int] | None = None) -> None:
        (to_pitch, source_pitch), kind = pitches or (size, size), hip.hipMemcpyKind.hipMemcpyDeviceToDevice
        self.call(hip.hipMemcpy2DAsync, to, to_pitch, source, source_pitch, size, rows, kind, self._stream)

    def stamp(self) -> Any:
        event = self.call(hip.hipEventCreateWithFlags, hip.hipEventDefault)
        self._releases.append((hip.hipEventDestroy, event))
        self.call(hip.hipEventRecord, event, self._stream)
        return event

    def seconds_between(self, first: Any, second: Any) -> float:
        return float(self.call(hip.hipEventElapsedTime, first, second)) / 1e3

    def busy(self) -> bool:
        def query() -> tuple[Any, bool]:
            (status,) = _status(hip.hipStreamQuery, self._stream)
            running = status == _Status.hipErrorNotReady
            return _Status.hipSuccess if running else status, running

        query.__name__ = f"the kernel{self._which}"
        return bool(self.call(query))

    def wait(self, limit_s: float) -> None:
        super().wait(limit_s)
        if self._peers:  # HIP promises them plain memory's contents after this call, not after a query.
            self.call(hip.hipStreamSynchronize, self._stream)

    def pinned_address(self, memory: NDArray[Any]) -> int:
        return int(self.call(hip.hipHostGetDevicePointer, memory.ctypes.data, 0))

    def _allocate(self, size: int) -> int:
        return int(self.call(hip.hipMalloc, size))

    def _allocate_shared(self, size: int) -> int:
        # Fine-grained, and kept out of every L2 as well: RCCL's choice for the buffers that it polls on gfx942.
        return int(self.call(hip.hipExtMallocWithFlags, size, _UNCACHED))

    def _enable_access(self, peer: Self) -> None:
        def enable() -> tuple[Any]:
            (status,) = _status(hip.hipDeviceEnablePeerAccess, peer.ordinal, 0)
            return (_Status.hipSuccess if status == _Status.hipErrorPeerAccessAlreadyEnabled else status,)

        enable.__name__ = "hipDeviceEnablePeerAccess"
        self.call(enable)

    def _free(self, address: int) -> None:
        self.call(hip.hipFree, address)

    def _map(self, size: int) -> tuple[int, int]:
        # Coherent is fine-grained: the GPU does not cache it, whatever HIP_HOST_COHERENT says.
        host = int(self.call(hip.hipHostMalloc, size, hip.hipHostMallocMapped | hip.hipHostMallocCoherent))
        self._releases.append((hip.hipHostFree, host))
        return host, int(self.call(hip.hipHostGetDevicePointer, host, 0))

    def _pin(self, host: int, size: int) -> None:
        # It is fine-grained unless hipExtHostRegisterCoarseGrained is given.
        self.call(hip.hipHostRegister, host, size, hip.hipHostRegisterPortable | hip.hipHostRegisterMapped)
        self._releases.append((hip.hipHostUnregister, host))

    def _copy_in(self, address: int, host: int, size: int) -> None:
        self.call(hip.hipMemcpyHtoDAsync, address, host, size, self._stream)
        self._drain()  # From pageable memory the copy is done by now, but a caller's array may be pinned.

    def _copy_out(self, host: int, address: int, size: int) -> None:
        self.call(hip.hipMemcpyDtoHAsync, host, address, size, self._stream)
