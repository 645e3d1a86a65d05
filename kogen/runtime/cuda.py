"""An NVIDIA GPU, through the driver API."""

from __future__ import annotations

from functools import cached_property, lru_cache
from typing import Any, Self

from cuda.bindings import driver
from numpy.typing import NDArray

from kogen.errors import DeviceError
from kogen.render.sources import Prelude
from kogen.runtime.gpu import DriverCall, GpuDevice, GpuKernel
from kogen.target.card import Card

_OLDEST_CUDA = 13000
_NEWER_DRIVER = (
    "update to NVIDIA driver 580 or later, or on a data-centre GPU install the package cuda-compat-13-0 and put "
    "/usr/local/cuda-13.0/compat first in LD_LIBRARY_PATH"
)
# What cuInit answers if the library that was loaded, such as that of cuda-compat, does not suit the kernel's driver.
_MISMATCHES = ("CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", "CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE")


def _call(function: DriverCall, *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise DeviceError(f"{function.__name__} failed: {status.name}")
    return results[0] if len(results) == 1 else results


def find_card() -> Card | None:
    """The first GPU that CUDA shows, or None on a machine that has no driver or no GPU."""
    try:
        (status,) = driver.cuInit(0)
    except (RuntimeError, OSError):  # No driver library.
        return None
    if status in (driver.CUresult.CUDA_ERROR_NO_DEVICE, driver.CUresult.CUDA_ERROR_STUB_LIBRARY):
        return None
    if status.name in _MISMATCHES:
        raise DeviceError(
            f"the CUDA library does not suit this driver or GPU ({status.name}); restart the machine if the driver "
            "was just updated, or else take cuda-compat out of LD_LIBRARY_PATH and use NVIDIA driver 580 or later"
        )
    if status != driver.CUresult.CUDA_SUCCESS:
        raise DeviceError(f"the NVIDIA driver did not start ({status.name}); check `nvidia-smi`, or use --device sim")
    return read_card(0)


def check_driver(card: Card) -> None:
    """An older driver still describes its card, which is enough to build and plan for it."""
    if card.cuda_version is not None and card.cuda_version < _OLDEST_CUDA:
        found = f"{card.cuda_version // 1000}.{card.cuda_version % 1000 // 10}"
        raise DeviceError(
            f"the driver of {card.name} supports CUDA {found}, but kogen needs CUDA {_OLDEST_CUDA // 1000}; "
            f"{_NEWER_DRIVER}; or use --device sim"
        )


def count_cards() -> int:
    return int(_call(driver.cuDeviceGetCount))


def can_reach(card: Card, peer: Card) -> bool:
    devices = (_call(driver.cuDeviceGet, each.ordinal) for each in (card, peer))
    return bool(_call(driver.cuDeviceCanAccessPeer, *devices))


def read_card(ordinal: int) -> Card:
    device = _call(driver.cuDeviceGet, ordinal)

    def attribute(name: str) -> int:
        key = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_call(driver.cuDeviceGetAttribute, key, device))

    return Card(
        name=_call(driver.cuDeviceGetName, 128, device).split(b"\0")[0].decode(),
        architecture=f"sm_{attribute('COMPUTE_CAPABILITY_MAJOR')}{attribute('COMPUTE_CAPABILITY_MINOR')}",
        sms=attribute("MULTIPROCESSOR_COUNT"),
        shared_bytes_per_block=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        registers_per_sm=attribute("MAX_REGISTERS_PER_MULTIPROCESSOR"),
        l2_bytes=attribute("L2_CACHE_SIZE"),
        memory_bytes=int(_call(driver.cuDeviceTotalMem, device)),
        max_threads_per_block=attribute("MAX_THREADS_PER_BLOCK"),
        clock_mhz=attribute("CLOCK_RATE") // 1000,
        # Two transfers a cycle, of a clock that is given in kHz, on a bus that is given in bits.
        peak_bytes_per_s=2 * 1000 * attribute("MEMORY_CLOCK_RATE") * attribute("GLOBAL_MEMORY_BUS_WIDTH") // 8,
        ordinal=ordinal,
        cuda_version=int(_call(driver.cuDriverGetVersion)),
    )


@lru_cache(maxsize=1024)
def _dependent_launch(blocks: int, threads: int, shared_bytes: int, stream: int) -> Any:
    """Filling one in takes as long as a launch."""
    attribute = driver.CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    config = driver.CUlaunchConfig()
    config.gridDimX, config.blockDimX, config.sharedMemBytes = blocks, threads, shared_bytes
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = config.numAttrs = 1
    config.hStream, config.attrs = driver.CUstream(stream), [attribute]
    return config


class CudaDevice(GpuDevice):
    prelude: Prelude = "cuda"

    def __init__(self, card: Card) -> None:
        super().__init__(card)
        check_driver(card)
        self._device = _call(driver.cuDeviceGet, card.ordinal)
        self._context = _call(driver.cuDevicePrimaryCtxRetain, self._device)
        try:
            self._stream = self.call(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        except BaseException:
            self._release()
            raise
        self._releases.append((driver.cuStreamDestroy, self._stream))

    def call(self, function: DriverCall, *arguments: Any) -> Any:
        _call(driver.cuCtxPushCurrent, self._context)
        try:
            return _call(function, *arguments)
        finally:
            driver.cuCtxPopCurrent()

    def load(self, binary: bytes, name: str, threads: int, shared_bytes: int = 0, early: bool = False) -> GpuKernel:
        module = self._module(binary, driver.cuModuleLoadData, driver.cuModuleUnload)
        # This ends lazy loading, which at the launch could wait for a peer's kernel.
        function = self.call(driver.cuModuleGetFunction, module, name.encode())
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self.call(driver.cuFuncSetAttribute, function, limit, shared_bytes)
        per_sm = self.call(driver.cuOccupancyMaxActiveBlocksPerMultiprocessor, function, threads, shared_bytes)
        registers = self.call(
            driver.cuFuncGetAttribute, driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NUM_REGS, function
        )
        return GpuKernel(self, function, threads, shared_bytes, per_sm * self.sms, registers, early)

    def start(self, kernel: GpuKernel, blocks: int, parameters: int, together: bool) -> None:
        shape = (kernel.function, blocks, 1, 1, kernel.threads, 1, 1, kernel.shared_bytes, self._stream)
        if together:
            self.call(driver.cuLaunchCooperativeKernel, *shape, parameters)
        elif kernel.early:
            config = _dependent_launch(blocks, kernel.threads, kernel.shared_bytes, int(self._stream))
            self.call(driver.cuLaunchKernelEx, config, kernel.function, parameters, 0)
        else:
            self.call(driver.cuLaunchKernel, *shape, parameters, 0)

    def free_bytes(self) -> int:
        return int(self.call(driver.cuMemGetInfo)[0])

    def zero(self, address: int, size: int) -> None:
        self.call(driver.cuMemsetD8Async, address, 0, size, self._stream)

    @cached_property
    def _event(self) -> Any:
        event = self.call(driver.cuEventCreate, driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        self._releases.append((driver.cuEventDestroy, event))
        return event

    def signal(self) -> None:
        self.call(driver.cuEventRecord, self._event, self._stream)

    def follow(self, peer: Self) -> None:
        self.call(driver.cuStreamWaitEvent, self._stream, peer._event, 0)  # A later signal does not move this wait.

    def copy(self, to: int, source: int, size: int, rows: int = 1, pitches: tuple[int, int] | None = None) -> None:
        if not pitches:
            self.call(driver.cuMemcpyDtoDAsync, to, source, rows * size, self._stream)
            return
        order = driver.CUDA_MEMCPY2D()
        order.dstMemoryType = order.srcMemoryType = driver.CUmemorytype.CU_MEMORYTYPE_DEVICE
        order.dstDevice, order.srcDevice, order.WidthInBytes, order.Height = to, source, size, rows
        order.dstPitch, order.srcPitch = pitches
        self.call(driver.cuMemcpy2DAsync, order, self._stream)

    def stamp(self) -> Any:
        event = self.call(driver.cuEventCreate, driver.CUevent_flags.CU_EVENT_DEFAULT)
        self._releases.append((driver.cuEventDestroy, event))
        self.call(driver.cuEventRecord, event, self._stream)
        return event

    def seconds_between(self, first: Any, second: Any) -> float:
        return float(self.call(driver.cuEventElapsedTime, first, second)) / 1e3

    def busy(self) -> bool:
        def query() -> tuple[Any, bool]:
            (status,) = driver.cuStreamQuery(self._stream)
            running = status == driver.CUresult.CUDA_ERROR_NOT_READY
            return driver.CUresult.CUDA_SUCCESS if running else status, running

        query.__name__ = f"the kernel{self._which}"
        return bool(self.call(query))

    def pinned_address(self, memory: NDArray[Any]) -> int:
        return int(self.call(driver.cuMemHostGetDevicePointer, memory.ctypes.data, 0))

    def _allocate(self, size: int) -> int:
        return int(self.call(driver.cuMemAlloc, size))

    def _allocate_shared(self, size: int) -> int:
        return self._allocate(size)

    def _enable_access(self, peer: Self) -> None:
        def enable() -> tuple[Any]:
            (status,) = driver.cuCtxEnablePeerAccess(peer._context, 0)
            already = status == driver.CUresult.CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED
            return (driver.CUresult.CUDA_SUCCESS if already else status,)

        enable.__name__ = "cuCtxEnablePeerAccess"
        self.call(enable)

    def _free(self, address: int) -> None:
        self.call(driver.cuMemFree, address)

    def _map(self, size: int) -> tuple[int, int]:
        host = self.call(driver.cuMemHostAlloc, size, driver.CU_MEMHOSTALLOC_DEVICEMAP)
        self._releases.append((driver.cuMemFreeHost, host))
        return int(host), int(self.call(driver.cuMemHostGetDevicePointer, host, 0))

    def _pin(self, host: int, size: int) -> None:
        flags = driver.CU_MEMHOSTREGISTER_PORTABLE | driver.CU_MEMHOSTREGISTER_DEVICEMAP
        self.call(driver.cuMemHostRegister, host, size, flags)
        self._releases.append((driver.cuMemHostUnregister, host))

    def _copy_in(self, address: int, host: int, size: int) -> None:
        self.call(driver.cuMemcpyHtoDAsync, address, host, size, self._stream)  # Pageable memory is staged at once.

    def _copy_out(self, host: int, address: int, size: int) -> None:
        self.call(driver.cuMemcpyDtoHAsync, host, address, size, self._stream)

    def _release(self) -> None:
        super()._release()
        driver.cuDevicePrimaryCtxRelease(self._device)
