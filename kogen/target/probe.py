"""Writes the descriptor of a card, with the source of each figure beside it."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import pydantic

from kogen.errors import TargetError
from kogen.target.card import Card, check_supported, names, runs_on, xcds_of
from kogen.target.isa import fastest_architecture, isa_of
from kogen.target.loading import bundled_targets
from kogen.target.schema import Target

Sourced = dict[tuple[str, str], tuple[Any, str]]  # By section and key: a value, and where it comes from.
_COMMENT_COLUMN = 34


def nearest_target(card: Card) -> Target:
    """Of the card's vendor: the same architecture, else the closest in shared memory, then in memory rate."""

    def distance(target: Target) -> tuple[bool, int, bool, float]:
        return (
            not runs_on(target, card),
            abs(target.compute.shared_bytes_per_block - card.shared_bytes_per_block),
            not names(target, card),
            abs(target.memory.peak_bytes_per_s - (card.peak_bytes_per_s or 0)),
        )

    return min((target for target in bundled_targets() if target.vendor == card.vendor), key=distance)


def probe(card: Card, read_rate: Callable[[Target], float]) -> str:
    """The descriptor as YAML. `read_rate` measures the card, given a draft of it to compile for."""
    return descriptor(card, memory_figures(card, read_rate(draft_target(card, {}))), "kogen targets --probe")


def draft_target(card: Card, measured: Sourced) -> Target:
    """What was neither measured nor reported by the driver is copied from the nearest bundled descriptor."""
    check_supported(card)
    nearest = nearest_target(card)
    return _target(card, nearest, _reported(card, nearest) | measured)


def descriptor(card: Card, measured: Sourced, command: str) -> str:
    """The draft as YAML."""
    nearest = nearest_target(card)
    lines = _lines(draft_target(card, measured), nearest, _reported(card, nearest) | measured, command)
    return "".join(f"{line}\n" for line in lines)


def memory_figures(card: Card, read_rate: float) -> Sourced:
    rate, peak = float(f"{read_rate:.3g}"), card.peak_bytes_per_s
    known: Sourced = {("memory", "read_bytes_per_s"): (rate, "[measured] plain 16-byte loads")}
    if peak and peak >= rate:
        known["memory", "peak_bytes_per_s"] = float(peak), "[driver] from the memory's clock and width"
    elif peak or rate > nearest_target(card).memory.peak_bytes_per_s:
        known["memory", "peak_bytes_per_s"] = rate, "[derived] the read rate, since no figure above it is known"
    return known


def _reported(card: Card, nearest: Target) -> Sourced:
    figures = {
        ("compute", "sms"): card.sms,
        ("compute", "clock_mhz"): card.clock_mhz,
        ("compute", "registers_per_sm"): card.registers_per_sm,
        ("compute", "shared_bytes_per_block"): card.shared_bytes_per_block,
        ("compute", "max_threads_per_block"): card.max_threads_per_block,
        ("l2", "bytes"): card.l2_bytes,
        ("memory", "bytes"): card.memory_bytes,
    }
    known: Sourced = {key: (value, "[driver]") for key, value in figures.items() if value}
    if nearest.chiplets:
        each = nearest.compute.sms // nearest.xcds
        known["chiplets", "xcds"] = (
            xcds_of(card, nearest),
            f"[derived] from sms, at {each} in each as on {nearest.name}",
        )
    if nearest.l1.holds_shared_memory and card.shared_bytes_per_block != nearest.compute.shared_bytes_per_block:
        size = card.shared_bytes_per_block + nearest.l1.bytes - nearest.compute.shared_bytes_per_block
        known["l1", "bytes"] = size, f"[derived] as far above shared_bytes_per_block as on {nearest.name}"
    return known


def _target(card: Card, nearest: Target, known: Sourced) -> Target:
    data = nearest.model_dump()
    data["name"] = re.sub(r"[^a-z0-9]+", "-", card.name.lower()).strip("-") or card.architecture
    data["card_names"] = [card.name]
    data["compute"]["gpcs"] = None  # No driver reports them, and nothing needs them.
    if not runs_on(nearest, card):
        architecture = fastest_architecture(card.architecture)
        data.update(architecture=architecture, streams=isa_of(architecture).streams, costs=None, derived_costs=None)
    for (section, key), (value, _) in known.items():
        data[section] = {**(data[section] or {}), key: value}
    try:
        return Target.model_validate(data)
    except pydantic.ValidationError as cause:
        fault = cause.errors()[0]
        raise TargetError(
            f"the figures of {card.name} make no descriptor ({'.'.join(map(str, fault['loc']))}: {fault['msg']}); "
            f"copy {nearest.name}.yaml and edit it instead"
        ) from None


def _lines(target: Target, nearest: Target, known: Sourced, command: str) -> Iterator[str]:
    yield f"# Written by `{command}`. Sources: [driver] read from the card, [measured] on the card,"
    yield "# [derived] worked out from other figures, [fitted] to timings on the card,"
    yield f"# [from {nearest.name}] not read from this card, but copied from the nearest bundled descriptor."
    for name, section in target.model_dump(exclude_none=True).items():
        if not isinstance(section, dict):
            yield f"{name}: {_spell(section)}"
            continue
        yield f"\n{name}:"
        for key, value in section.items():
            _, source = known.get((name, key), (value, f"[from {nearest.name}]"))
            yield f"{f'  {key}: {_spell(value)}':<{_COMMENT_COLUMN - 1}} # {source}"


def _spell(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_spell, value))}]"
    if isinstance(value, float):
        return f"{value / 1e9:.12g}e9" if value >= 1e9 else f"{value:.12g}"
    plain = isinstance(value, str) and re.fullmatch(r"(?!(?i:yes|no|on|off|true|false|null)$)[A-Za-z][\w-]*", value)
    return value if plain else json.dumps(value)
