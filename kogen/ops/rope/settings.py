"""Rotary position embedding: its settings and its table of cosines and sines."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Real
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from kogen.ops.core.tensor import natural, positive, refuse

SCALINGS = ("default", "linear", "llama3", "yarn")
_LEAST, _MOST = 1e-9, 1e30  # Between them, every table is finite in fp32.


@dataclass(frozen=True)
class Rope:
    """`pairs` says which elements rotate together: i with i + size/2 (`halves`), or 2i with 2i + 1 (`adjacent`).

    `linear` scaling reads `factor`; `llama3` adds `original_context` and the two frequency factors; `yarn` adds
    `original_context`, the betas and `truncate`. Every table is multiplied by `amplitude`, which defaults to
    0.1 ln(factor) + 1 for `yarn` and to 1 otherwise.

    With `last`, only so many elements at the end of a head rotate. With a `lag`, a token takes the angles of the
    position that is so much earlier.
    """

    theta: float = 10000.0
    pairs: Literal["halves", "adjacent"] = "halves"
    scaling: Literal["default", "linear", "llama3", "yarn"] = "default"
    factor: float = 1.0
    original_context: int | None = None
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    amplitude: float | None = None
    last: int | None = None
    lag: int = 0

    def __post_init__(self) -> None:
        if self.pairs not in ("halves", "adjacent"):
            refuse(f"Rope pairs are 'halves' or 'adjacent', not {self.pairs!r}")
        if self.scaling not in SCALINGS:
            refuse(f"Rope scaling is one of {', '.join(SCALINGS)}, not {self.scaling!r}")
        needed = ["theta", "factor", "low_freq_factor", "high_freq_factor", "beta_fast", "beta_slow"]
        if self.scaling in ("llama3", "yarn"):
            needed.append("original_context")
        if self.amplitude is not None:
            needed.append("amplitude")
        for name in needed:
            value = getattr(self, name)
            if not (isinstance(value, Real) and _LEAST <= float(value) <= _MOST):
                refuse(f"Rope {name} must be a positive number, from {_LEAST:g} to {_MOST:g}, not {value!r}")
        if self.theta <= 1 or self.high_freq_factor <= self.low_freq_factor:
            refuse("Rope needs theta above 1 and high_freq_factor above low_freq_factor")
        natural(self.lag, "Rope lag")
        if self.last is not None and (positive(self.last, "Rope last") % 2 or self.pairs != "adjacent"):
            refuse("Rope rotates the `last` elements of a head only in whole, adjacent pairs")

    def fits(self, head_dim: int) -> bool:
        return head_dim % 2 == 0 and (self.last or 0) <= head_dim

    def table(self, head_dim: int, count: int) -> NDArray[np.float32]:
        """[count, head_dim / 2, (cos, sin)]. Angles are products in fp32, as in the models' training code."""
        rates = self.theta ** -(np.arange(0, head_dim, 2) / head_dim)
        slowed = self._slowed_share(rates)
        rates = rates * (1 - slowed) + rates / self.factor * slowed
        angles = np.arange(-self.lag, count - self.lag, dtype=np.float32)[:, None] * rates.astype(np.float32)
        grown = 0.1 * math.log(self.factor) + 1 if self.scaling == "yarn" and self.factor > 1 else 1.0
        table: NDArray[np.float32] = np.stack([np.cos(angles), np.sin(angles)], axis=-1)
        return table * np.float32(self.amplitude or grown)

    def _slowed_share(self, rates: NDArray[np.float64]) -> NDArray[np.float64]:
        """How far each pair's rate moves towards rate / factor: 0 for fast pairs, 1 for slow ones."""
        if self.scaling in ("default", "linear"):
            return np.full_like(rates, self.scaling == "linear")
        assert self.original_context is not None
        context_turns = self.original_context / (2 * math.pi)
        if self.scaling == "llama3":
            share = (self.high_freq_factor - context_turns * rates) / (self.high_freq_factor - self.low_freq_factor)
        else:
            low, high = (len(rates) * math.log(context_turns / b, self.theta) for b in (self.beta_fast, self.beta_slow))
            if self.truncate:
                low, high = math.floor(low), math.ceil(high)
            low, high = max(low, 0), min(high, 2 * len(rates) - 1)
            share = (np.arange(len(rates)) - low) / (high - low or 1e-3)
        return np.clip(share, 0.0, 1.0)

    def __str__(self) -> str:
        scaling = "" if self.scaling == "default" else f", {self.scaling} x{self.factor:g}"
        last, lag = f", last {self.last}" if self.last else "", f", lag {self.lag}" if self.lag else ""
        return f"theta {self.theta:g}, {self.pairs}{scaling}{last}{lag}"
