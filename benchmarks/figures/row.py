"""`python -m benchmarks.figures.row MODULE ARGUMENTS` runs a module so that its loads take turns on the card.

A load plans, compiles and checks its kernels while another row is timed, and waits just before it takes memory.
If $KOGEN_TURN_TARGET names a target, a stand-in for its card gets the load that far on a machine with no GPU.
"""

from __future__ import annotations

import os
import runpy
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import Mock, patch

from benchmarks.turns import await_turn, end_turn, has_turn
from kogen.cli.options import print_json
from kogen.ir.schedule import Schedule
from kogen.render.support import render_head_copy, render_support
from kogen.runtime.device import Device
from kogen.runtime.memory import ModelMemory
from kogen.runtime.peers import open_devices
from kogen.target.card import Card
from kogen.target.loading import load_target
from kogen.toolchain.kernels import compile_kernel, compile_prefill, compile_source

TARGET_VARIABLE = "KOGEN_TURN_TARGET"
_FREE_SHARE = 0.8  # Of the card's memory, what a row can count on. The rows that wait have a context each.
_NICEST = 19


def _memory_in_turn(devices: Sequence[Device], schedule: Schedule, *rest: Any) -> ModelMemory:
    target = schedule.target
    for render in (render_support, render_head_copy):
        compile_source(render(devices[0].prelude, target), target.architecture)
    await_turn()
    return ModelMemory(devices, schedule, *rest)


def _open_shared(cards: Sequence[Card]) -> list[Device]:
    """What is free before a row's turn says nothing of what it will have then."""

    def free_bytes(now: Callable[[], int], card: Card) -> int:
        return now() if has_turn() else int(_FREE_SHARE * card.memory_bytes)

    devices = open_devices(cards)
    for device, card in zip(devices, cards, strict=True):
        vars(device)["free_bytes"] = partial(free_bytes, device.free_bytes, card)
    return devices


def _in_background(work: Callable[..., Any], *arguments: Any) -> Any:
    """A compiler must not take a core from the row that is timed. On Linux, each thread has its own priority."""
    if has_turn():
        return work(*arguments)
    with ThreadPoolExecutor(1, initializer=os.nice, initargs=(_NICEST,)) as thread:
        return thread.submit(work, *arguments).result()


def _print_after_turn(figures: Any) -> None:
    end_turn()
    print_json(figures)


def _stand_ins(name: str) -> dict[str, Any]:
    target = load_target(name)
    compute, size = target.compute, target.memory.bytes
    sizes = (compute.sms, compute.shared_bytes_per_block, compute.registers_per_sm, 0, size)
    card = Card(target.card_names[0], target.architecture.rstrip("af"), *sizes)
    device = Mock(prelude=target.isa.language, free_bytes=lambda: size)
    return {
        "kogen.runtime.cuda.find_card": lambda: card,
        "kogen.engine.hardware.open_devices": lambda cards: [device],
        "kogen.engine.loading.load_monokernel": Mock(),
    }


@contextmanager
def taking_turns(target: str | None) -> Iterator[None]:
    replaced = {
        "kogen.engine.loading.ModelMemory": _memory_in_turn,
        "kogen.engine.hardware.open_devices": _open_shared,
        "kogen.compiler.pipeline.compile_kernel": partial(_in_background, compile_kernel),
        "kogen.compiler.pipeline.compile_prefill": partial(_in_background, compile_prefill),
        "kogen.cli.options.print_json": _print_after_turn,
        **(_stand_ins(target) if target else {}),
    }
    with ExitStack() as stack:
        for name, replacement in replaced.items():
            stack.enter_context(patch(name, replacement))
        yield


if __name__ == "__main__":
    del sys.argv[0]
    with taking_turns(os.environ.get(TARGET_VARIABLE)):
        runpy.run_module(sys.argv[0], run_name="__main__")
