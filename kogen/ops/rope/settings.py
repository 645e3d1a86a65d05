"""Rotary position embedding: its settings and its table of cosines and sines."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Real
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from kogen.ops.core.tensor import natural, positive, refuse

Scaling = Literal["default", "linear", "llama3", "yarn", "longrope", "proportional"]
SCALINGS = get_args(Scaling)
_LEAST, _MOST = 1e-9, 1e30  # Between them, every table is finite in fp32.


@dataclass(frozen=True)
class Rope:
    """`pairs` says which elements rotate together: i with i + size/2 (`halves`), or 2i with 2i + 1 (`adjacent`).

    `linear` scaling reads `factor`; `llama3` adds `original_context` and the two frequency factors; `yarn` adds
    `original_context`, the betas and `truncate`. Every table is multiplied by `amplitude`, which defaults to
    0.1 ln(factor) + 1 for `yarn` and to 1 otherwise.

    `longrope` divides each pair's frequency by one of `short_factors`. If the whole context is longer than
    `original_context`, it takes `long_factors` instead, at every position. `proportional` is `linear`, except that only
    the fastest `proportion` of the pairs move.

    With `first` or `last`, only so many elements at that end of a head rotate, as if they were the whole head. With a
    `lag`, a token takes the angles of the position that is so much earlier.
    """

    theta: float = 10000.0
    pairs: Literal["halves", "adjacent"] = "halves"
    scaling: Scaling = "default"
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
    first: int | None = None
    proportion: float | None = None
    short_factors: tuple[float, ...] = ()
    long_factors: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        if self.pairs not in ("halves", "adjacent"):
            refuse(f"Rope pairs are 'halves' or 'adjacent', not {self.pairs!r}")
        if self.scaling not in SCALINGS:
            refuse(f"Rope scaling is one of {', '.join(SCALINGS)}, not {self.scaling!r}")
        needed = ["theta", "factor", "low_freq_factor", "high_freq_factor", "beta_fast", "beta_slow"]
        if self.scaling in ("llama3", "yarn") or self.long_factors:
            needed.append("original_context")
        if self.amplitude is not None:
            needed.append("amplitude")
        if not (isinstance(self.short_factors, tuple) and isinstance(self.long_factors, tuple)):
            refuse("Rope takes its short_factors and long_factors as tuples")
        numbers = [(name, getattr(self, name)) for name in needed]
        for name, value in numbers + [("factors", factor) for factor in self.short_factors + self.long_factors]:
            if not (isinstance(value, Real) and _LEAST <= float(value) <= _MOST):
                refuse(f"Rope {name} must be a positive number, from {_LEAST:g} to {_MOST:g}, not {value!r}")
        if self.theta <= 1 or self.high_freq_factor <= self.low_freq_factor:
            refuse("Rope needs theta above 1 and high_freq_factor above low_freq_factor")
        natural(self.lag, "Rope lag")
        if self.last is not None and (positive(self.last, "Rope last") % 2 or self.pairs != "adjacent"):
            refuse("Rope rotates the `last` elements of a head only in whole, adjacent pairs")
        if self.first is not None and (positive(self.first, "Rope first") % 2 or self.last):
            refuse(f"Rope rotates the `first` elements of a head only in whole pairs, not {self.first}, or the `last`")
        if (self.scaling == "longrope") != bool(self.short_factors) or (self.long_factors and not self.short_factors):
            refuse("Rope has short_factors if its scaling is longrope, and no factors otherwise")
        share = self.proportion
        if share is not None and not (self.scaling == "proportional" and isinstance(share, Real) and 0 <= share <= 1):
            refuse(f"Rope proportion is from 0 to 1, and only for proportional scaling, not {share!r}")

    def rotated_width(self, head_dim: int) -> int:
        return self.first or self.last or head_dim

    def misfit(self, head_dim: int) -> str | None:
        """Why it cannot rotate such a head."""
        width = self.rotated_width(head_dim)
        if head_dim % 2:
            return f"rope rotates pairs, so it needs an even head size, not {head_dim}"
        if width > head_dim:
            return f"rope cannot rotate the {'first' if self.first else 'last'} {width} of {head_dim} elements"
        for factors in (self.short_factors, self.long_factors):
            if len(factors) not in (0, width // 2):
                return f"longrope needs a factor for each of {width // 2} pairs, not {len(factors)}"
        return None

    @property
    def short_context(self) -> int | None:
        """In a longer context than this, every position has other angles."""
        return self.original_context if self.long_factors not in ((), self.short_factors) else None

    def table(self, head_dim: int, count: int, rows: range | None = None) -> NDArray[np.float32]:
        """[rows, head_dim / 2, (cos, sin)]. Angles are products in fp32, as in the models' training code."""
        rates = self.theta ** -(np.arange(0, head_dim, 2) / head_dim)
        slowed = self._slowed_share(rates)
        rates = rates * (1 - slowed) + rates / self.factor * slowed
        if self.scaling == "longrope":
            rates /= self.long_factors if count > (self.short_context or count) else self.short_factors
        if self.proportion is not None:
            rates[int(self.proportion * head_dim // 2) :] = 0
        rows = rows or range(count)
        positions = np.arange(rows.start - self.lag, rows.stop - self.lag).astype(np.float32)
        angles = positions[:, None] * rates.astype(np.float32)
        grown = 0.1 * math.log(self.factor) + 1 if self.scaling == "yarn" and self.factor > 1 else 1.0
        table: NDArray[np.float32] = np.stack([np.cos(angles), np.sin(angles)], axis=-1)
        return table * np.float32(self.amplitude or grown)

    def _slowed_share(self, rates: NDArray[np.float64]) -> NDArray[np.float64]:
        """How far each pair's rate moves towards rate / factor: 0 for fast pairs, 1 for slow ones."""
        if self.scaling not in ("llama3", "yarn"):
            return np.full_like(rates, self.scaling in ("linear", "proportional"))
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
        parts = {"first": self.first, "last": self.last, "lag": self.lag}
        rest = "".join(f", {name} {value}" for name, value in parts.items() if value)
        return f"theta {self.theta:g}, {self.pairs}{scaling}{rest}"
