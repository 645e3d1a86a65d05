"""Several NVIDIA GPUs, on a fake of the driver that keeps track of contexts. tests/mock_hip has AMD's."""

from collections import Counter
from itertools import permutations

import pytest
from cuda_driver import Driver, Gpu, Status

from kogen import DeviceError
from kogen.cli import setup as commands
from kogen.render import abi
from kogen.runtime import cards, cuda, gpu
from kogen.runtime.device import meet
from kogen.runtime.peers import choose_cards, close_devices, open_devices

WAYS_OUT = ".*CUDA_VISIBLE_DEVICES.* lower --tp, or pass --shared-gpu"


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


def test_devices_meet_without_the_host(driver):
    devices = opened(4)
    driver.calls.clear()
    meet(devices[:1])
    assert not driver.calls
    meet(devices)
    assert [each.followed | {at} for at, each in enumerate(driver.gpus)] == [{0, 1, 2, 3}] * 4
    assert driver.calls.count("cuStreamWaitEvent") == 6 and "cuStreamQuery" not in driver.calls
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
