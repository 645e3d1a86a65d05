"""Events between streams, with two devices on one card."""

import numpy as np
import pytest

from kogen.runtime.cards import find_card
from kogen.runtime.device import meet
from kogen.runtime.peers import close_devices, open_devices

pytestmark = pytest.mark.gpu


def test_a_device_sees_what_another_had_yet_to_write_when_they_met(gpu):
    devices, size, last = open_devices([find_card()] * 3), 1 << 30, np.ones(1, np.int32)
    try:
        _, reader, writer = devices
        slow, word = writer.allocate(size), writer.allocate(4)
        writer.upload(word, last)
        for _ in range(200):
            writer.zero(slow, size)
        writer.zero(word, 4)
        meet(devices)
        assert writer.busy()
        reader.download(word, last)
        assert last[0] == 0
    finally:
        close_devices(devices)
