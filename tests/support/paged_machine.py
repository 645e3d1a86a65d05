"""A stand-in for the kernels that writes a digest of each position into real page tables, and checks what it reads."""

from itertools import count
from types import SimpleNamespace

import numpy as np

from kogen.engine.launches import Kernels
from kogen.engine.runner import Runner
from kogen.errors import DeviceError
from kogen.ir.geometry import MAX_ROWS, PAGE_TOKENS
from kogen.render.abi import Finish
from kogen.runtime.launcher import Outcome
from kogen.runtime.pages import PagePool, numbers_of
from kogen.runtime.pool_size import pool_pages

WEIGHTS = np.random.default_rng(0).integers(1, 1 << 20, 1 << 16)


def digests(tokens, prefilled):
    """Each depends on all earlier tokens, and on which kernel made them."""
    by_prefill = np.arange(len(tokens)) < prefilled
    return np.cumsum((2 * np.asarray(tokens, np.int64) + by_prefill + 1) * WEIGHTS[: len(tokens)])


def next_token(tokens):
    return hash((len(tokens), *tokens[-4:])) % 50


class PagedMachine:
    """A launch makes `pace` steps each time that the host looks. `free_pages` are all that can be allocated."""

    draft_needs_snapshots, devices = False, ()

    def __init__(self, slots=1, tokens=1 << 16, window=0, recurrent=False, full=True, chunk=2048, pace=20):
        self.slots, self.window, self.needs_snapshots, self.pace = slots, window, recurrent, pace
        self.memory, self.device = self, SimpleNamespace(name="a stand-in", prelude=None)
        self.schedule = SimpleNamespace(grid=SimpleNamespace(rows=MAX_ROWS), embedded=1 << 20)
        self.prefill = SimpleNamespace(chunk=chunk, schedule=self.schedule)
        sizes = {"full": int(full), "window": int(window > 0), "snapshot": int(recurrent)}
        self.pool = PagePool([self], sizes, pool_pages(window, slots, tokens))
        self.tables = [self.pool.new_table() for _ in range(slots)]
        self.contents, self._addresses, self.free_pages = {}, count(1), 1 << 30
        self.states, self.snapshots = [None] * slots, [{} for _ in range(slots)]
        self.events = []  # The tokens of each chunk, and None for each launch.
        self._orders, self._left = {}, True
        self.runner = Runner(Kernels(self, self, [self] if chunk else ()))
        self.runner._poll_s = 0

    @property
    def read_by_prefill(self):
        return sum(filter(None, self.events))

    def allocate(self, size):
        if size > self.free_pages:
            raise DeviceError("out of memory")
        self.free_pages -= size
        return min(next(self._addresses) for _ in range(size))

    def copy(self, to, source, size):
        assert self._left
        self.contents[to] = self.contents.get(source, np.zeros(PAGE_TOKENS, np.int64)).copy()

    def save_snapshot(self, slot, number, page):
        self.contents[page.addresses[0]] = self.snapshots[slot][number]

    def restore_snapshot(self, slot, number, page):
        self.snapshots[slot][number] = self.contents[page.addresses[0]]

    def _parts(self, slot, kind, start, end):
        for number in numbers_of(start, end):
            first, address = number * PAGE_TOKENS, self.tables[slot].pages[kind][number].addresses[0]
            own = slice(max(start, first), min(end, first + PAGE_TOKENS))
            page = self.contents.setdefault(address, np.zeros(PAGE_TOKENS, np.int64))
            yield page[own.start - first : own.stop - first], own

    def _write(self, slot, expected, start, end, snapshots):
        for kind in self.pool.kinds:
            for part, own in self._parts(slot, kind, start, end):
                part[:] = expected[own]
        if self.needs_snapshots and end > start:
            state = (
                self.snapshots[slot][snapshots.index(-start)] if start and -start in snapshots else self.states[slot]
            )
            assert not start or state == expected[start - 1], "the state is not that of its tokens"
            self.states[slot] = expected[end - 1]
            self.snapshots[slot] = {n: expected[at - 1] for n, at in enumerate(snapshots) if start < at <= end}

    def _check(self, slot, expected, start, end):
        for kind in self.pool.kinds:
            for part, own in self._parts(slot, kind, max(0, start - self.window + 1) if kind == "window" else 0, end):
                assert (part == expected[own]).all(), f"a {kind} page has other tokens"

    def read(self, tokens, start, slot, snapshots, draft):
        assert self._left
        expected = digests([*self.runner.launches.slots[slot].job.tokens[:start], *tokens], start + len(tokens))
        self._write(slot, expected, start, start + len(tokens), list(snapshots))
        self._check(slot, expected, start, start + len(tokens))
        self.events.append(len(tokens))

    def start(self, orders, *drafting):
        orders = orders if isinstance(orders, list) else [orders]
        assert all(order.position < order.pause for order in orders)
        self._orders = {x.slot: SimpleNamespace(order=x, tokens=list(x.tokens), position=x.position) for x in orders}
        launches = self.runner.launches
        self._prefilled = {slot: launches.prompts.prefilled(launches.slots[slot].job) for slot in self._orders}
        self._left = False
        self.events.append(None)

    def busy(self):
        """A prompt is read MAX_ROWS tokens a step."""
        for _ in range(self.pace):
            live = [one for one in self._orders.values() if len(one.tokens) < one.order.limit]
            if self._left or not live or any(one.position >= one.order.pause for one in live):
                return False
            for one in live:
                one.position = min(one.position + MAX_ROWS, len(one.tokens))
                if one.position == len(one.tokens):
                    one.tokens.append(next_token(one.tokens))
        return True

    def new_tokens(self, slot, known, limit):
        return self._orders[slot].tokens[known:]

    def stop(self):
        if self._left:
            return
        self._left = True
        expected = {slot: digests(one.tokens, self._prefilled[slot]) for slot, one in self._orders.items()}
        for slot, one in self._orders.items():
            assert one.position <= one.order.end
            self._write(slot, expected[slot], one.order.position, one.position, list(one.order.snapshots))
            for kind in self.pool.kinds:  # Rejected drafts leave anything in the rest of a grant.
                for part, _ in self._parts(slot, kind, one.position, one.order.end):
                    part[:] = -1
        for slot, one in self._orders.items():
            self._check(slot, expected[slot], one.order.position, one.position)

    def outcomes(self):
        return {slot: Outcome(one.position, Finish.LEFT) for slot, one in self._orders.items()}

    def outcome(self):
        return next(iter(self.outcomes().values()))
