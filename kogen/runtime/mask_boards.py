"""The mask boards of an engine's batch slots, in memory that its GPUs and other processes share."""

from __future__ import annotations

import mmap
import os
import weakref
from collections.abc import Sequence

import numpy as np

from kogen.render.mask_board import board_words
from kogen.runtime.device import Device


class MaskBoards:
    """No kernel may be running when it is made. A process that is sent `descriptor` can map the same words."""

    def __init__(self, devices: Sequence[Device], slots: int, vocabulary: int) -> None:
        self.descriptor, size = os.memfd_create("kogen-masks"), 4 * slots * board_words(vocabulary)
        weakref.finalize(self, os.close, self.descriptor)
        os.ftruncate(self.descriptor, size)
        self.words = np.frombuffer(mmap.mmap(self.descriptor, size), np.uint32).reshape(slots, -1)
        self.words.fill(0)
        for device in devices[:1]:
            device.pin(self.words)
        self._addresses = {device: device.pinned_address(self.words) for device in devices}

    def address(self, device: Device, slot: int = 0) -> int:
        return self._addresses[device] + slot * self.words.strides[0]
