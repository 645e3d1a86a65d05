"""Runs requests, as token ids, for any number of threads."""

from __future__ import annotations

import math
import os
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from kogen.engine.admission import Admission
from kogen.engine.batch_slots import BatchSlot, idle_slot
from kogen.engine.drafting import Drafting
from kogen.engine.jobs import Job
from kogen.engine.launches import Kernels, Launches
from kogen.errors import DeviceError, RequestError
from kogen.render.abi import Finish
from kogen.runtime.launcher import Order
from kogen.runtime.memory import ModelMemory
from kogen.runtime.pages import STEP_TOKENS
from kogen.runtime.peers import close_devices

_POLL_S, _FOLLOW_S = 5e-5, 0.02
_SIMULATOR_POLL_S = 2e-3  # Looking more often would take a core from it.
_LOGIT_BYTES = 256 << 20  # The most device memory that logits take at a time.


class Runner:
    """There is no thread of its own. Of those that wait for tokens, the first watches the device for all.

    A request gets a batch slot when it is first read, in order of arrival. A request that had to give up its slot
    resumes when it is next read.
    """

    def __init__(self, kernels: Kernels, drafting: Drafting | None = None) -> None:
        self.resident, self.memory = kernels.single, kernels.single.memory
        self._process = os.getpid()
        self._closing = closing = threading.Event()

        def check_open() -> None:
            if closing.is_set():
                raise RequestError("the engine is closed; load the model again")

        self._check_open = check_open
        self.launches = Launches(kernels, drafting, check_open)
        self._admission = Admission(self.launches)
        self._turn = threading.Condition()
        self._waiting: list[Sequence[Job]] = []
        self._inside = False
        self._poll_s = _SIMULATOR_POLL_S if self.memory.device.prelude == "sim" else _POLL_S
        self._release = weakref.finalize(self, _release, self.memory, closing, self._process)

    @property
    def _forked(self) -> bool:
        """A child has copies of the locks and handles, but the threads, the kernel and the memory are its parent's."""
        return os.getpid() != self._process

    def check_process(self) -> None:
        if self._forked:
            raise RequestError(
                f"this engine belongs to process {self._process}, and cannot be used after a fork; start the child "
                "with multiprocessing's `spawn` method and load the model there, or use threads"
            )

    def close(self) -> None:
        if self._forked:
            return
        self._closing.set()  # A thread that reads a long prompt sees this and gives way.
        with self._turn:
            self._release()
            self._turn.notify_all()

    def wait(self, jobs: Sequence[Job], unless: threading.Event | None = None) -> None:
        """Until one of `jobs` has news, or another thread sets `unless`."""
        self.check_process()
        waiter = list(jobs)
        for job in jobs:
            job.reader, job.read_at = threading.get_ident(), math.inf
        try:
            with self._turn:
                self._waiting.append(waiter)
                try:
                    while True:
                        self._attend()
                        if any(job.has_news for job in jobs) or (unless and unless.is_set()):
                            return
                        self._turn.wait(self._poll_s if self._waiting[0] is waiter else _FOLLOW_S)
                finally:
                    self._waiting = [other for other in self._waiting if other is not waiter]
                    self._turn.notify_all()
        finally:
            for job in jobs:
                job.read_at = time.monotonic()

    def dismiss(self, jobs: Sequence[Job]) -> None:
        """Nobody will read `jobs` again. Other jobs go on."""
        if self._forked:
            return
        with self._turn:
            for job in jobs:
                job.finish = Finish.LEFT if job.live else job.finish
            # The collector may close a stream in the midst of any other work here. The next look then finds it.
            if not self._inside and not self._closing.is_set() and any(map(self.launches.serves, jobs)):
                self._attend()

    @contextmanager
    def alone(self) -> Iterator[None]:
        """No job runs meanwhile."""
        with self._working():
            self.launches.end()
            try:
                yield
            finally:
                self.memory.stop()

    def forget(self) -> None:
        """Later requests reuse nothing."""
        with self.alone():
            for slot in self.launches.slots:
                slot.forget()
            for prefix in self.launches.cache.prefixes:
                prefix.cut(0)

    def logits(self, tokens: list[int], trace: Sequence[int] = (), prefilled: int = 0) -> NDArray[np.float32]:
        """The logits after each of `tokens` but the first `prefilled`, which prefill reads. They may not be finite.

        `trace` has an address in each rank for every stored value.
        """
        schedule = self.resident.schedule
        logits = np.empty((len(tokens), schedule.vocabulary), np.float32)
        step = min(len(tokens), STEP_TOKENS, max(1, _LOGIT_BYTES // (4 * schedule.vocabulary)))
        with self.alone(), self.memory.borrow(4 * step * schedule.own_logits) as addresses:
            slot = self._slot_for(len(tokens))
            read = 0
            while read < prefilled:
                read += self._prefill(slot, tokens[read:prefilled], read)
            for start in range(prefilled, len(tokens), step):
                known, rows = tokens[: start + step], logits[start : start + step]
                self._make_room(slot, start, len(known))
                self.resident.start(Order(known, start, len(known), slot=slot.number), addresses, trace)
                self.resident.outcome()
                shares = self.memory.gather(addresses, (len(rows), schedule.own_logits))
                rows[:] = shares.transpose(1, 0, 2).reshape(len(rows), -1)[:, : schedule.vocabulary]
            slot.prefix.prefilled, slot.prefix.tokens = prefilled, list(tokens)
        return logits[prefilled:]

    def _prefill(self, slot: BatchSlot, tokens: list[int], start: int) -> int:
        """Reads a chunk of them, or less if window pages are short, and returns how many."""
        prefiller = self.launches.kernels.prefills[0]
        chunk = tokens[: prefiller.prefill.chunk]
        if not self._make_room(slot, start, start + len(chunk)):
            chunk = chunk[:STEP_TOKENS]
        self.launches.prompts.read_chunk(prefiller, slot, chunk, start)
        return len(chunk)

    def _slot_for(self, length: int) -> BatchSlot:
        """With an empty prefix for so many tokens. A job that it takes the slot from resumes later."""
        launches = self.launches
        slots = sorted(launches.slots, key=lambda slot: slot.taken)
        slot = (slots[0].taken and idle_slot(slots, threading.get_ident())) or slots[0]
        slot.take(launches.cache.empty_prefix())
        slot.prefix.prompt_length = length
        launches.cache.add(slot.prefix)
        return slot

    def _make_room(self, slot: BatchSlot, start: int, end: int) -> bool:
        """Pages for a slot without a job, for which jobs give way. It says whether it found them."""
        slot.prefix.release_behind(start)
        while not self.memory.pool.cover(slot.prefix.table, start, {"full": end, "window": end}):
            if not (taken := [other for other in self.launches.slots if other.taken]):
                return False
            taken[-1].job = None
        return True

    @contextmanager
    def _working(self) -> Iterator[None]:
        self.check_process()
        with self._turn:
            self._check_open()
            self._inside = True
            try:
                yield
            finally:
                self._inside = False

    def _attend(self) -> None:
        with self._working():
            launches = self.launches
            news = launches.collect()
            news |= self._admission.admit(job for waiter in self._waiting for job in waiter if not job.has_news)
            launches.keep_going()
            if news:
                self._turn.notify_all()


def _release(memory: ModelMemory, closing: threading.Event, process: int) -> None:
    if os.getpid() != process:
        return
    closing.set()
    try:
        memory.stop()
    except DeviceError:  # Whatever ended that launch, its request is gone; the memory must still be freed.
        pass
    finally:
        close_devices(memory.devices)
