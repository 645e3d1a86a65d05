"""Decides among finalists that were timed by turns with the default."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from kogen.ir.knobs import KnobSettings

LEAST_NOISE = 0.003
_STANDARD_ERRORS = 3
_MEDIANS_ERROR = 1.4826 * 1.2533  # From a median deviation to a standard one, and from a mean's error to a median's.


@dataclass(frozen=True)
class Standing:
    """`gain` is the share of the default's time that the knobs save. One below `noise` proves nothing."""

    knobs: KnobSettings
    us_per_token: float
    gain: float
    noise: float


def standing(knobs: KnobSettings, times: Sequence[float], default_times: Sequence[float]) -> Standing:
    """Times are paired by round, so that a drift of the card cancels."""
    gains = [1 - time / default for time, default in zip(times, default_times, strict=True)]
    gain = statistics.median(gains)
    error = _MEDIANS_ERROR * statistics.median(abs(other - gain) for other in gains) / math.sqrt(len(gains))
    return Standing(knobs, statistics.median(times), gain, max(LEAST_NOISE, _STANDARD_ERRORS * error))


def choose(finalists: Sequence[Standing], default: Standing) -> Standing:
    """Of those that beat the default beyond noise and are within noise of the best, the one with the fewest knobs."""
    better = [finalist for finalist in finalists if finalist.gain > finalist.noise]
    if not better:
        return default
    best = max(better, key=lambda finalist: finalist.gain)
    level = (finalist for finalist in better if best.gain - finalist.gain <= LEAST_NOISE)
    return min(level, key=lambda finalist: (len(finalist.knobs), -finalist.gain))
