"""A fake of NVIDIA's driver, with several GPUs, that keeps track of contexts."""

from dataclasses import dataclass, field
from itertools import count

from cuda.bindings import driver as bindings

Status = bindings.CUresult


@dataclass
class Gpu:
    major: int = 9
    sms: int = 132
    retained: int = 0
    unlinked: set = field(default_factory=set)
    enabled: set = field(default_factory=set)
    followed: set = field(default_factory=set)  # The GPUs whose work so far its later work waits for.
    polls_left: float = 0  # Until its kernel ends.


class Driver:
    """A method gives its results, or a status if it fails. Devices and contexts are told apart by their numbers."""

    DEVICE, CONTEXT = 100, 200

    def __init__(self):
        self.gpus, self.stack, self.calls, self.failures = [Gpu() for _ in range(4)], [], [], {}
        self.owners, self.handles = {}, count(1000)
        self.recorded = {}

    def __getattr__(self, name):
        if not name.startswith("cu"):
            return getattr(bindings, name)
        method = object.__getattribute__(self, f"_{name}")

        def call(*arguments):
            self.calls.append(name)
            outcome = self.failures.get((name, self.calls.count(name))) or method(*arguments)
            return (outcome,) if isinstance(outcome, Status) else (Status.CUDA_SUCCESS, *(outcome or ()))

        call.__name__ = getattr(bindings, name).__name__
        return call

    def _new(self, *_):
        self.owners[handle := next(self.handles)] = self.stack[-1]
        return [handle]

    def _use(self, *handles):
        assert all(self.owners[handle] == self.stack[-1] for handle in handles), "in another context"

    def _end(self, handle):
        self._use(handle)
        here = self.owners.pop(handle)
        users = [each for at, each in enumerate(self.gpus) if at == here or here in each.enabled]
        assert not any(each.polls_left for each in users), "this would wait for a kernel, with no limit"

    _cuStreamCreate = _cuMemAlloc = _cuModuleLoadData = _cuEventCreate = _new
    _cuStreamDestroy = _cuMemFree = _cuModuleUnload = _cuEventDestroy = _end

    def _cuInit(self, flags):
        pass

    def _cuDriverGetVersion(self):
        return [13000]

    def _cuDeviceGetCount(self):
        return [len(self.gpus)]

    def _cuDeviceGet(self, ordinal):
        return [self.DEVICE + ordinal] if ordinal < len(self.gpus) else Status.CUDA_ERROR_INVALID_DEVICE

    def _cuDeviceGetName(self, length, device):
        return [b"NVIDIA H200\0 "]

    def _cuDeviceTotalMem(self, device):
        return [141 * 10**9]

    def _cuDeviceGetAttribute(self, key, device):
        found = self.gpus[device - self.DEVICE]
        known = {"CAPABILITY_MAJOR": found.major, "CAPABILITY_MINOR": 0, "MULTIPROCESSOR_COUNT": found.sms}
        return [next((value for name, value in known.items() if key.name.endswith(name)), 1024)]

    def _cuDeviceCanAccessPeer(self, device, peer):
        return [int(device != peer and peer - self.DEVICE not in self.gpus[device - self.DEVICE].unlinked)]

    def _cuDevicePrimaryCtxRetain(self, device):
        self.gpus[device - self.DEVICE].retained += 1
        return [device - self.DEVICE + self.CONTEXT]

    def _cuDevicePrimaryCtxRelease(self, device):
        released = self.gpus[at := device - self.DEVICE]
        released.retained -= 1
        if not released.retained:  # The context is reset.
            released.enabled.clear()
            for each in self.gpus:
                each.enabled.discard(at)

    def _cuCtxPushCurrent(self, context):
        assert self.gpus[context - self.CONTEXT].retained
        self.stack.append(context - self.CONTEXT)

    def _cuCtxPopCurrent(self):
        return [self.stack.pop() + self.CONTEXT]

    def _cuCtxEnablePeerAccess(self, context, flags):
        peer, enabled = context - self.CONTEXT, self.gpus[self.stack[-1]].enabled
        assert flags == 0 and self.gpus[peer].retained and peer != self.stack[-1]
        return Status.CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED if peer in enabled else enabled.add(peer)

    def _cuStreamQuery(self, stream):
        self._use(stream)
        here = self.gpus[self.stack[-1]]
        here.polls_left = max(here.polls_left - 1, 0)
        return Status.CUDA_ERROR_NOT_READY if here.polls_left else None

    def _cuEventRecord(self, event, stream):
        self._use(event, stream)
        self.recorded[event] = {self.stack[-1], *self.gpus[self.stack[-1]].followed}

    def _cuStreamWaitEvent(self, stream, event, flags):
        self._use(stream)
        self.gpus[self.stack[-1]].followed |= self.recorded[event]

    def _cuMemsetD8Async(self, address, value, size, stream):
        self._use(address, stream)

    def _cuModuleGetFunction(self, module, name):
        return [module]

    def _cuFuncSetAttribute(self, function, key, value):
        self._use(function)

    def _cuFuncGetAttribute(self, key, function):
        return [96]

    def _cuOccupancyMaxActiveBlocksPerMultiprocessor(self, function, threads, shared_bytes):
        return [1]

    def _cuLaunchCooperativeKernel(self, function, *rest):
        self._use(function, rest[-2])
        self.gpus[self.stack[-1]].polls_left = 5

    def access(self):
        return {(at, peer) for at, each in enumerate(self.gpus) for peer in each.enabled}

    def held(self):
        return len(self.owners) + sum(abs(each.retained) for each in self.gpus)
