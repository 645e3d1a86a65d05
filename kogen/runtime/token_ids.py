"""Token ids as the kernels read them."""

from __future__ import annotations

import struct
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


def id_array(tokens: Sequence[int]) -> NDArray[np.int32]:
    """Read-only. NumPy takes three times as long over a list, and the GPU waits meanwhile."""
    return np.frombuffer(struct.pack(f"{len(tokens)}i", *tokens), np.int32)
