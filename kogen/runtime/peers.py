"""Several GPUs whose kernels use each other's memory: choosing, opening and closing them."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import permutations

from kogen.errors import DeviceError
from kogen.runtime.cards import VISIBLE_VARIABLES, can_reach, cards_from, open_device
from kogen.runtime.device import Device
from kogen.runtime.gpu import DRAIN_S, GpuDevice
from kogen.target.card import Card
from kogen.target.isa import SM_NAMES

_LINKS = {"nvidia": "nvidia-smi topo -p2p r", "amd": "rocm-smi --showtopoaccess"}
_BLOCKING = {"nvidia": ("CUDA_LAUNCH_BLOCKING",), "amd": ("HIP_LAUNCH_BLOCKING", "AMD_SERIALIZE_KERNEL")}
_FEWER = "lower --tp, or pass --shared-gpu to run all ranks on one GPU"


def choose_cards(first: Card, count: int) -> list[Card]:
    """`first` and the GPUs after it, if they can run `count` ranks together. None of them is opened."""
    if count == 1:
        return [first]
    cards, visible = cards_from(first)[:count], VISIBLE_VARIABLES[first.vendor]
    if len(cards) < count:
        found = f"{len(cards)} {'is' if len(cards) == 1 else 'are'} visible"
        start = f" from GPU {first.ordinal} on" if first.ordinal else ""
        setting = f"it is {os.environ[visible]!r}" if visible in os.environ else "it is not set"
        raise DeviceError(f"{count} ranks need {count} GPUs, but {found}{start}; check {visible} ({setting}), {_FEWER}")
    for card in cards:
        if (card.architecture, card.sms) != (first.architecture, first.sms):
            raise DeviceError(
                f"{count} ranks need {count} GPUs that are alike, but {_describe(first)} and {_describe(card)}; "
                f"choose others with {visible}, {_FEWER}"
            )
    for card, peer in permutations(cards, 2):
        if not can_reach(card, peer):
            raise DeviceError(
                f"{count} ranks write into each other's memory, but GPU {card.ordinal} has no peer access to GPU "
                f"{peer.ordinal} (see `kogen doctor` and `{_LINKS[first.vendor]}`); choose others with {visible}, "
                f"{_FEWER}"
            )
    for name in _BLOCKING[first.vendor]:
        if os.environ.get(name, "0") not in ("", "0"):
            raise DeviceError(
                f"{name}={os.environ[name]} makes launches wait for kernels, but the first rank's kernel cannot end "
                f"until all {count} have started; unset it, or pass --shared-gpu to run all ranks on one GPU"
            )
    return cards


def _describe(card: Card) -> str:
    return f"GPU {card.ordinal} is {card.name} ({card.architecture}, {card.sms} {SM_NAMES[card.vendor]})"


def open_devices(cards: Sequence[Card]) -> list[Device]:
    """A device for each card, whose kernels can use the memory of all the others."""
    devices: list[GpuDevice] = []
    try:
        for card in cards:
            devices.append(_open(card) if len(cards) > 1 else open_device(card))
        for device, peer in permutations(devices, 2):
            try:
                device.reach(peer)
            except DeviceError as cause:
                raise DeviceError(
                    f"cannot give GPU {device.ordinal} peer access to GPU {peer.ordinal}: {cause}; "
                    f"choose others with {VISIBLE_VARIABLES[cards[0].vendor]}, {_FEWER}"
                ) from None
    except BaseException:
        close_devices(devices)
        raise
    return list(devices)


def _open(card: Card) -> GpuDevice:
    try:
        return open_device(card)
    except DeviceError as cause:
        raise DeviceError(
            f"cannot open GPU {card.ordinal}: {cause}; choose others with {VISIBLE_VARIABLES[card.vendor]}, {_FEWER}"
        ) from None


def close_devices(devices: Sequence[Device]) -> None:
    """Wait for all, within a limit, before any is freed. If a GPU is stuck, all are left to the end of the process."""
    GpuDevice.close_together([device for device in devices if isinstance(device, GpuDevice)])
    simulated = [device for device in devices if not isinstance(device, GpuDevice)]
    for device in simulated:
        with suppress(DeviceError):
            device.wait(DRAIN_S)
    for device in simulated:
        device.close()
