"""A stand-in for the kernels, whose tokens come by the clock. Everything above them is kogen's own.

`python -m benchmarks.serving.paced MODEL RATE BATCH` serves it.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import count
from types import SimpleNamespace
from typing import Any, cast

from kogen.engine.launches import Kernels
from kogen.engine.runner import Runner
from kogen.engine.tokenizer_loading import TokenizerLoading
from kogen.models.source import open_model
from kogen.render.abi import Finish
from kogen.runtime.cache_size import usual_tokens
from kogen.runtime.launcher import Order, Outcome
from kogen.runtime.pages import PagePool
from kogen.runtime.pool_size import pool_pages
from kogen.serve.local import LocalBackend
from kogen.serve.server import Server, listen, url_of
from kogen.serve.settings import ServerSettings

Script = Callable[[Order, int], int]  # The token at a position.


class PacedKernel:
    """Plays both kernels and their memory. Each batch slot gets `rate` tokens a second, and prompts take no time."""

    needs_snapshots = draft_needs_snapshots = False
    window = 0

    def __init__(self, script: Script, rate: float, slots: int, context: int) -> None:
        self.script, self.rate, self.slots, self.context = script, rate, slots, context
        self.memory, self.device, self.devices = self, SimpleNamespace(name="a stand-in", prelude=None), ()
        addresses = count(step=1 << 32)
        memory: Any = SimpleNamespace(allocate=lambda size: next(addresses), copy=lambda *places: None)
        pages = pool_pages(0, slots, usual_tokens(slots, context))
        self.pool = PagePool([memory], {"full": 1, "window": 0, "snapshot": 0}, pages)
        self.tables = [self.pool.new_table() for _ in range(slots)]
        self._orders: dict[int, tuple[Order, int]] = {}  # Each with its length at the start.
        self._start = self._end = 0.0

    def start(self, orders: Order | Sequence[Order], *drafting: float) -> None:
        orders = [orders] if isinstance(orders, Order) else orders
        self._orders = {order.slot: (order, len(order.tokens)) for order in orders}
        self._start, self._end = time.perf_counter(), float("inf")

    def new_tokens(self, slot: int, known: int, limit: int) -> list[int]:
        order, tokens = self._orders[slot][0], list[int]()
        if known > self._orders[slot][1] and order.tokens[known - 1] in order.end_tokens:
            return tokens
        for position in range(known, self._length(slot)):
            tokens.append(self.script(order, position))
            if tokens[-1] in order.end_tokens:
                break
        return tokens

    def busy(self) -> bool:
        lengths = [(self._length(slot), order) for slot, (order, _) in self._orders.items()]
        return any(length < order.limit for length, order in lengths) and all(
            length <= order.pause for length, order in lengths
        )

    def stop(self) -> None:
        self._end = min(self._end, time.perf_counter())

    def outcomes(self) -> dict[int, Outcome]:
        return {
            slot: Outcome(min(order.pause, self._length(slot) - 1), Finish.LEFT)
            for slot, (order, _) in self._orders.items()
        }

    def outcome(self) -> Outcome:
        return next(iter(self.outcomes().values()))

    def _length(self, slot: int) -> int:
        order, length = self._orders[slot]
        return min(
            order.limit,
            max(length, order.pause + 1),
            length + int((min(self._end, time.perf_counter()) - self._start) * self.rate),
        )


def paced_backend(model: str, kernel: PacedKernel) -> LocalBackend:
    """MODEL gives the tokenizer, the chat template and the end tokens."""
    opened = open_model(model, None, weights=True)
    runner = Runner(Kernels(cast(Any, kernel), cast(Any, kernel)))
    return LocalBackend(opened, runner, TokenizerLoading(opened).result())


def _serve(model: str, rate: float, batch: int) -> None:
    vocabulary = open_model(model, None, weights=False).graph.vocabulary
    kernel = PacedKernel(lambda order, position: position * 7919 % vocabulary, rate, batch, 1 << 16)
    with listen("127.0.0.1", 0) as listener, closing(paced_backend(model, kernel)) as backend:
        print(f"Serving a stand-in at {url_of(listener)}", flush=True)
        Server(backend, ServerSettings()).run([listener])


if __name__ == "__main__":
    _serve(sys.argv[1], float(sys.argv[2]), int(sys.argv[3]))
