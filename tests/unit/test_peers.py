"""Several NVIDIA GPUs, on a fake of the driver that keeps track of contexts. tests/mock_hip has AMD's."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import count, permutations

import pytest
from cuda.bindings import driver as bindings

from kogen import DeviceError
from kogen.cli import setup as commands
from kogen.render import abi
from kogen.runtime import cards, cuda, gpu
from kogen.runtime.peers import choose_cards, close_devices, open_devices

Status = bindings.CUresult
WAYS_OUT = ".*CUDA_VISIBLE_DEVICES.* lower --tp, or pass --shared-gpu"


@dataclass
class Gpu:
    major: int = 9
    sms: int = 132
    retained: int = 0
    unlinked: set = field(default_factory=set)
    enabled: set = field(default_factory=set)
    polls_left: float = 0  # Until its kernel ends.


class Driver:
    """A method gives its results, or a status if it fails. Devices and contexts are told apart by their numbers."""

    DEVICE, CONTEXT = 100, 200

    def __init__(self):
        self.gpus, self.stack, self.calls, self.failures = [Gpu() for _ in range(4)], [], [], {}
        self.owners, self.handles = {}, count(1000)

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

    _cuStreamCreate = _cuMemAlloc = _cuModuleLoadData = _new
    _cuStreamDestroy = _cuMemFree = _cuModuleUnload = _end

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


@pytest.fixture
def driver(monkeypatch):
    monkeypatch.setattr(cuda, "driver", fake := Driver())
    monkeypatch.setattr(cards, "_find_amd_card", lambda: None)
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_LAUNCH_BLOCKING"):
        monkeypatch.delenv(name, raising=False)
    yield fake
    assert not fake.stack


def opened(ranks):
    return open_devices(choose_cards(cards.find_card(), ranks))


def test_one_rank_asks_the_driver_nothing_more(driver):
    first = cards.find_card()
    driver.calls.clear()
    assert choose_cards(first, 1) == [first] and not driver.calls
    open_devices([first])[0].close()
    assert not driver.held() and "cuCtxEnablePeerAccess" not in driver.calls


def test_cards_follow_the_first_and_only_those_chosen_must_fit(driver):
    driver.gpus[3].sms, driver.gpus[0].unlinked = 114, {1, 2}
    assert [card.ordinal for card in choose_cards(cuda.read_card(1), 2)] == [1, 2]
    assert "cuDevicePrimaryCtxRetain" not in driver.calls


def test_too_few_gpus(driver, monkeypatch):
    with pytest.raises(DeviceError, match=f"8 ranks need 8 GPUs, but 4 are visible;{WAYS_OUT}"):
        choose_cards(cards.find_card(), 8)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    with pytest.raises(DeviceError, match=r"2 GPUs, but 1 is visible from GPU 3 on;.* \(it is '4,5,6,7'\)"):
        choose_cards(cuda.read_card(3), 2)


@pytest.mark.parametrize(
    ("third", "message"),
    [
        (Gpu(sms=114), r"GPU 0 is NVIDIA H200 \(sm_90, 132 SMs\) and GPU 2 is .*\(sm_90, 114 SMs\)"),
        (Gpu(major=10), r"alike, but .* GPU 2 is .*\(sm_100, 132 SMs\)"),
        (Gpu(unlinked={1}), "GPU 2 has no peer access to GPU 1"),
    ],
    ids=["sms", "architecture", "link"],
)
def test_gpus_that_cannot_work_together(driver, third, message):
    driver.gpus[2] = third
    with pytest.raises(DeviceError, match=message + WAYS_OUT):
        choose_cards(cards.find_card(), 4)


def test_launches_that_block_are_refused(driver, monkeypatch):
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "0")
    assert len(choose_cards(cards.find_card(), 2)) == 2
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
    with pytest.raises(DeviceError, match=r"CUDA_LAUNCH_BLOCKING=1 .* all 2 have started; unset it"):
        choose_cards(cards.find_card(), 2)


def test_each_device_works_in_its_own_context_and_a_launch_does_nothing_else(driver):
    devices = opened(4)
    assert driver.access() == set(permutations(range(4), 2))
    kernels = [device.load(b"binary", "kernel", 64) for device in devices]
    for rank, device in enumerate(devices):
        device.zero(address := device.allocate_shared(8), 8)
        assert driver.owners[address] == rank
    driver.calls.clear()
    for kernel in kernels:
        kernel.launch(abi.FILL.native(), 132, together=True)
    assert all(device.busy() for device in devices)
    assert set(driver.calls) == {"cuCtxPushCurrent", "cuCtxPopCurrent", "cuLaunchCooperativeKernel", "cuStreamQuery"}
    close_devices(devices)
    close_devices(devices)
    assert not driver.held()


def test_closing_one_engine_leaves_peer_access_to_another(driver):
    first, second = opened(4), opened(2)
    close_devices(first)
    assert driver.access() == {(0, 1), (1, 0)}
    close_devices(second)
    assert not driver.held()


@pytest.mark.parametrize(
    ("call", "status", "message"),
    [
        ("cuDevicePrimaryCtxRetain", "DEVICE_UNAVAILABLE", "cannot open GPU 2"),
        ("cuStreamCreate", "OUT_OF_MEMORY", "cannot open GPU 2"),
        ("cuCtxEnablePeerAccess", "TOO_MANY_PEERS", "cannot give GPU 0 peer access to GPU 3"),
    ],
)
def test_a_failure_midway_closes_all(driver, call, status, message):
    driver.failures[call, 3] = getattr(Status, f"CUDA_ERROR_{status}")
    with pytest.raises(DeviceError, match=f"{message}: {call} failed: CUDA_ERROR_{status};{WAYS_OUT}"):
        opened(4)
    assert not driver.held()


def test_freeing_and_closing_one_device_wait_for_its_peers(driver):
    first, second = opened(2)
    address, driver.gpus[1].polls_left = first.allocate(8), 5
    first.free(address)
    driver.gpus[1].polls_left = 5
    first.close()
    second.free(second.allocate(8))  # Its peer has gone.
    second.close()
    assert not driver.held()


@pytest.mark.parametrize("stuck", [0, 3])
@pytest.mark.parametrize("together", [True, False])
def test_nothing_is_freed_if_one_is_stuck(driver, monkeypatch, stuck, together):
    monkeypatch.setattr(gpu, "DRAIN_S", 0.01)
    devices = opened(4)
    addresses = [device.allocate_shared(8) for device in devices]
    driver.gpus[stuck].polls_left = float("inf")
    if together:
        close_devices(devices)
    else:
        with pytest.raises(DeviceError, match=rf"H200 \(GPU {stuck}\) did not finish"):
            devices[1].free(addresses[1])
        for device in devices:
            device.close()
    assert driver.held() == 12


def test_a_fault_on_one_gpu_does_not_keep_the_others_open(driver):
    devices = opened(2)
    driver.failures["cuStreamQuery", 1] = Status.CUDA_ERROR_ILLEGAL_ADDRESS
    close_devices(devices)
    assert not driver.held()


def test_devices_on_one_gpu_need_no_peer_access(driver):
    devices = open_devices([cards.find_card()] * 2)
    assert Counter(driver.owners.values()) == {0: 2} and not driver.access()
    close_devices(devices)
    assert not driver.held()


def test_simulated_devices_all_end_before_one_closes():
    class Simulated:
        def wait(self, limit_s):
            events.append("wait")
            raise DeviceError("a fault")

        def close(self):
            events.append("close")

    events = []
    close_devices([Simulated(), Simulated()])
    assert events == ["wait", "wait", "close", "close"]


def test_doctor_lists_every_gpu_and_its_peers(driver):
    h200 = "NVIDIA H200, sm_90, 132 SMs: target h200"
    assert commands._gpus() == f"GPU 0, 1, 2, 3: {h200}; peer access among all 4"
    driver.gpus = [Gpu(unlinked={2}), Gpu(unlinked={2}), Gpu(sms=114, unlinked={1})]
    odd = h200.replace("132", "114")
    assert commands._gpus() == f"GPU 0, 1: {h200}; GPU 2: {odd}; peer access only 0<->1, 2->0"
    driver.gpus = [Gpu(unlinked={1}), Gpu(unlinked={0})]
    assert commands._gpus() == f"GPU 0, 1: {h200}; no peer access"
    driver.gpus = [Gpu()]
    assert commands._gpus() == h200 and "cuDevicePrimaryCtxRetain" not in driver.calls
