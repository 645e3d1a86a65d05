"""The records of log-probabilities that a running kernel writes to the host."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kogen.render.abi import LOGPROB_RECORDS, MAX_TOP_LOGPROBS
from kogen.runtime.device import Device

_UNWRITTEN = -1


class Scores(NamedTuple):
    """A token's log-probability, and those of the likeliest tokens in its place."""

    logprob: float
    top_ids: list[int]
    top_logprobs: list[float]


class LogprobRecords:
    """Each batch slot has room for those of one launch. That memory is pinned, so it is taken only when first used."""

    def __init__(self, device: Device, slots: int) -> None:
        self._device, self._slots = device, slots
        self._slot_words = LOGPROB_RECORDS * _record_words(MAX_TOP_LOGPROBS)
        self._expected: dict[int, tuple[int, NDArray[np.int32]]] = {}  # Each slot's first position, and its records.

    @cached_property
    def _mapped(self) -> tuple[NDArray[np.int32], int]:
        return self._device.allocate_mapped(self._slots * self._slot_words)

    @property
    def address(self) -> int:
        """For the batch kernel, which counts each slot's records from its first."""
        return self._mapped[1]

    def origin(self, slot: int) -> int:
        """For the kernel for one request, which counts from position 0: where that record would lie."""
        first, records = self._expected[slot]
        return self.address + 4 * (slot * self._slot_words - first * int(records.shape[1]))

    def expect(self, slot: int, first: int, end: int, count: int) -> None:
        """No kernel may be running. Each record will have `count` of the likeliest tokens."""
        assert end - first <= LOGPROB_RECORDS
        words = _record_words(count)
        records = self._mapped[0][slot * self._slot_words :][: max(0, end - first) * words].reshape(-1, words)
        records[:] = _UNWRITTEN
        self._expected[slot] = first, records

    def read(self, slot: int, first: int, end: int) -> list[Scores]:
        """Those from position `first` on that are whole by now. A record's words arrive in any order."""
        (start, records), found = self._expected[slot], []
        for record in records[first - start : end - start]:
            if _UNWRITTEN in (words := record.tolist()):
                break
            logprob, *top = record.view(np.float32)[::2].tolist()
            found.append(Scores(logprob, words[1::2], top))
        return found


def _record_words(count: int) -> int:
    return 1 + 2 * count
