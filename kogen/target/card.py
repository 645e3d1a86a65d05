"""Compares descriptors with the card that is present."""

from __future__ import annotations

import math
from dataclasses import dataclass

from kogen.errors import TargetError
from kogen.target.isa import SHARED_MEMORY_NAMES, SM_NAMES, Vendor, required_architecture
from kogen.target.loading import bundled_targets
from kogen.target.schema import Target


@dataclass(frozen=True)
class Card:
    """What the driver reports. None or 0 is a figure that it does not give."""

    name: str
    architecture: str
    sms: int
    shared_bytes_per_block: int
    registers_per_sm: int | None
    l2_bytes: int
    memory_bytes: int
    max_threads_per_block: int | None = None
    clock_mhz: int | None = None
    peak_bytes_per_s: int | None = None
    ordinal: int = 0  # Its place among the GPUs that its vendor's driver shows.
    cuda_version: int | None = None  # The newest that the driver runs, as 1000 * major + 10 * minor.

    @property
    def vendor(self) -> Vendor:
        return "amd" if self.architecture.startswith("gfx") else "nvidia"


def runs_on(target: Target, card: Card) -> bool:
    """NVIDIA's driver leaves out the `a` or `f` that selects an architecture's own instructions."""
    return card.architecture == (target.architecture.rstrip("af") if target.vendor == "nvidia" else target.architecture)


def names(target: Target, card: Card) -> bool:
    return any(name in card.name for name in target.card_names)


def xcds_of(card: Card, target: Target) -> int:
    """How many dies like the target's the card's SMs fill. A partition is a whole number of them."""
    return min(target.xcds, math.ceil(card.sms * target.xcds / target.compute.sms))


def _with_memory_of(card: Card, target: Target) -> Target:
    """Cards of one name are sold with different amounts, and a partition has only a part."""
    return target.with_memory(card.memory_bytes or target.memory.bytes)


def bundled_target_for(card: Card) -> Target | None:
    """The bundled descriptor of the card, else one of its architecture, fitted to the card's SMs and memory."""
    fitting = [target for target in bundled_targets() if runs_on(target, card)]
    if not fitting:
        return None
    target = _with_memory_of(card, max(fitting, key=lambda target: names(target, card)))
    return target.with_sms(card.sms, xcds_of(card, target)) if card.sms < target.compute.sms else target


def check_supported(card: Card) -> None:
    if required := required_architecture(card.vendor, card.architecture):
        raise TargetError(f"{card.name} is {card.architecture}, but kogen needs {required}; use --device sim")


def check_card(target: Target, card: Card) -> None:
    """Refuse a descriptor that promises more than the card has. Rates and cache sizes cost speed at worst."""
    way_out = "leave out --target to schedule for this card, or use --device sim to simulate that one"
    if not runs_on(target, card):
        raise TargetError(
            f"target {target.name} is {target.architecture}, but {card.name} is {card.architecture}; {way_out}"
        )
    units, shared = SM_NAMES[card.vendor], SHARED_MEMORY_NAMES[card.vendor]
    for what, described, found in (
        (units, target.compute.sms, card.sms),
        (f"bytes of {shared} a block", target.compute.shared_bytes_per_block, card.shared_bytes_per_block),
        ("registers an SM", target.compute.registers_per_sm, card.registers_per_sm),
        ("threads a block", target.compute.max_threads_per_block, card.max_threads_per_block),
    ):
        if found and described > found:
            raise TargetError(f"target {target.name} has {described} {what}, but {card.name} has {found}; {way_out}")


def target_on(card: Card, named: Target | None) -> Target:
    """What to schedule for: the named target if the card can run it, and with none named the card's own.

    Either has the card's memory.
    """
    check_supported(card)
    target = named or bundled_target_for(card)
    if target is None:
        raise TargetError(
            f"no bundled target describes {card.name} ({card.architecture}); write one with "
            "`kogen targets --probe -o card.yaml` and pass --target card.yaml, or use --device sim"
        )
    check_card(target, card)
    return _with_memory_of(card, target)
