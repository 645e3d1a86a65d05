"""The records of log-probabilities that a running kernel writes to the host."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kogen.render.abi import MAX_TOP_LOGPROBS
from kogen.runtime.device import Device

_UNWRITTEN = -1


class Scores(NamedTuple):
    """A token's log-probability, and those of the likeliest tokens in its place."""

    logprob: float
    top_ids: list[int]
    top_logprobs: list[float]


class LogprobRecords:
    """Each batch slot has a record for each position. Their memory is pinned, so it is taken only when first used."""

    def __init__(self, device: Device, slots: int, context: int) -> None:
        self._device, self._slots = device, slots
        self._slot_words = context * _record_words(MAX_TOP_LOGPROBS)

    @cached_property
    def _mapped(self) -> tuple[NDArray[np.int32], int]:
        return self._device.allocate_mapped(self._slots * self._slot_words)

    def address(self, slot: int) -> int:
        return self._mapped[1] + 4 * slot * self._slot_words

    def expect(self, slot: int, first: int, end: int, count: int) -> None:
        """No kernel may be running. Each record will have `count` of the likeliest tokens."""
        self._records(slot, first, end, count)[:] = _UNWRITTEN

    def read(self, slot: int, first: int, end: int, count: int) -> list[Scores]:
        """Those from position `first` on that are whole by now. A record's words arrive in any order."""
        found = []
        for record in self._records(slot, first, end, count):
            if _UNWRITTEN in (words := record.tolist()):
                break
            logprob, *top = record.view(np.float32)[::2].tolist()
            found.append(Scores(logprob, words[1::2], top))
        return found

    def _records(self, slot: int, first: int, end: int, count: int) -> NDArray[np.int32]:
        words = _record_words(count)
        return self._mapped[0][slot * self._slot_words :][first * words : end * words].reshape(-1, words)


def _record_words(count: int) -> int:
    return 1 + 2 * count
