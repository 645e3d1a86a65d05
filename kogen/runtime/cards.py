"""Finds the GPU of either vendor, and opens it. hip-python is imported only where AMD's driver is."""

from __future__ import annotations

import logging
from pathlib import Path
from types import ModuleType

from kogen.errors import DeviceError, KogenError
from kogen.runtime import cuda
from kogen.runtime.gpu import GpuDevice
from kogen.target.card import Card
from kogen.target.isa import Vendor
from kogen.toolchain.rocm import require_rocm

DEVICES = ("auto", "cuda", "hip", "sim")
AMD_DRIVER = Path("/dev/kfd")
VISIBLE_VARIABLES: dict[Vendor, str] = {"nvidia": "CUDA_VISIBLE_DEVICES", "amd": "HIP_VISIBLE_DEVICES"}
_VENDORS: dict[str, Vendor] = {"cuda": "nvidia", "hip": "amd"}
_NOT_FOUND = {
    "cuda": "no NVIDIA GPU was found; check `nvidia-smi`",
    "hip": "no AMD GPU was found; check `rocminfo`, and that you are in the render group",
}
_log = logging.getLogger("kogen")


def find_card(vendor: Vendor | None = None) -> Card | None:
    """The first GPU of `vendor`, or of any vendor with NVIDIA's first. None if there is no such GPU."""
    if vendor:
        return cuda.find_card() if vendor == "nvidia" else _find_amd_card()
    if card := cuda.find_card():
        return card
    try:
        return _find_amd_card()
    except KogenError as cause:  # Many machines have AMD graphics, and no use for ROCm.
        _log.warning("AMD's driver is loaded, but its GPU cannot be used: %s", cause)
        return None


def _find_amd_card() -> Card | None:
    if not AMD_DRIVER.exists():
        return None
    require_rocm()  # It also says what to do if hip-python is missing.
    from kogen.runtime import hip

    return hip.find_card()


def choose_card(device: str, preferred: Vendor | None = None) -> Card | None:
    """The card for one of `DEVICES`; None stands for the simulator. `auto` looks for `preferred` first.

    A driver that is too old is refused here, before anything is downloaded or compiled for the card.
    """
    card = _card_for(device, preferred)
    if card:
        cuda.check_driver(card)
    return card


def _card_for(device: str, preferred: Vendor | None) -> Card | None:
    if device not in DEVICES:
        raise DeviceError(f"device must be one of {', '.join(DEVICES)}, not {device!r}")
    if device == "sim":
        return None
    if device == "auto":
        card = (find_card(preferred) if preferred else None) or find_card()
        if card is None:
            _log.warning("no GPU was found, so the kernel runs in the simulator, thousands of times slower")
        return card
    if card := find_card(_VENDORS[device]):
        return card
    other = find_card()
    way_out = f"leave out --device to run on {other.name}" if other else "use --device sim"
    raise DeviceError(f"{_NOT_FOUND[device]}, or {way_out}")


def device_of(card: Card) -> str:
    """The one of `DEVICES` that takes this vendor's cards and no others."""
    return next(device for device, vendor in _VENDORS.items() if vendor == card.vendor)


def cards_from(first: Card) -> list[Card]:
    """`first`, and each GPU that its driver shows after it."""
    if first.vendor == "amd" and not AMD_DRIVER.exists():
        return [first]
    runtime = _runtime(first)
    return [first, *map(runtime.read_card, range(first.ordinal + 1, runtime.count_cards()))]


def can_reach(card: Card, peer: Card) -> bool:
    """Whether the card's kernels can be given access to the peer's memory."""
    return bool(_runtime(card).can_reach(card, peer))


def _runtime(card: Card) -> ModuleType:
    if card.vendor == "nvidia":
        return cuda
    from kogen.runtime import hip

    return hip


def open_device(card: Card) -> GpuDevice:
    if card.vendor == "nvidia":
        return cuda.CudaDevice(card)
    from kogen.runtime import hip

    return hip.HipDevice(card)
