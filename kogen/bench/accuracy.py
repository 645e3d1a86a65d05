"""The accuracy rule, and the reference that it uses: transformers in fp32 and in bf16."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kogen.bench.choices import Agreement, Follower, Taken, agreement, following
from kogen.bench.reference_model import AS_PUBLISHED, Loading, load_config, load_model

ALLOWED_RATIO = 1.5
SHORTEST_RANGE = 16  # Fewer positions have too few roundings for two errors to be compared.
_LIFTED = 1e4  # A cap that is this many times higher does nothing.
Array = NDArray[np.float32]


@dataclass(frozen=True)
class Accuracy:
    """Relative L2 errors against the fp32 reference: kogen's, and that of the reference itself in bf16."""

    error: float
    bf16_error: float

    @property
    def limit(self) -> float:
        return ALLOWED_RATIO * self.bf16_error

    @property
    def passed(self) -> bool:
        return self.error <= self.limit < math.inf  # False for NaN.


@dataclass(frozen=True)
class Range:
    """The same errors over the positions from `first` to `last`."""

    first: int
    last: int
    error: float
    bf16_error: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit < math.inf

    @property
    def share_of_limit(self) -> float:
        if 0 < self.limit < math.inf and not math.isnan(self.error):
            return self.error / self.limit
        return 0.0 if self.passed else math.inf


def relative_error(found: Array, expected: Array) -> float:
    with np.errstate(all="ignore"):
        difference = np.linalg.norm((found - expected).astype(np.float64))
        return float(difference and difference / np.linalg.norm(expected.astype(np.float64)))


def judge(found: Array, fp32: Array, bf16: Array) -> Accuracy:
    return Accuracy(relative_error(found, fp32), relative_error(bf16, fp32))


def worst_range(found: Array, fp32: Array, bf16: Array, ratio: float, starts: Sequence[int] = ()) -> Range:
    """The range of positions, along the first axis, whose error is the largest share of `ratio` times that of bf16.

    Over the whole, sound positions would dilute a fault in a few. So the ranges are the first and the last 16, 32, 64
    and so on, and as many from each of `starts`.
    """
    count = len(fp32)
    lengths = [SHORTEST_RANGE << n for n in range(count.bit_length())]
    ranges = {(max(0, count - length), count) for length in lengths}
    for start in (0, *(start for start in starts if start + SHORTEST_RANGE <= count)):
        ranges |= {(start, min(start + length, count)) for length in lengths}
    with np.errstate(all="ignore"):
        sizes, errors, bf16_errors = _squares(fp32), _squares(found - fp32), _squares(bf16 - fp32)

        def over(first: int, end: int) -> Range:
            sums = (squares[first:end].sum() for squares in (errors, bf16_errors))
            error, bf16_error = (float(total and np.sqrt(total / sizes[first:end].sum())) for total in sums)
            return Range(first, end - 1, error, bf16_error, ratio * bf16_error)

        return max((over(*ends) for ends in sorted(ranges)), key=lambda one: one.share_of_limit)


def _squares(values: Array) -> NDArray[np.float64]:
    rows = values.reshape(len(values), -1)
    return np.asarray(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))


@dataclass(frozen=True)
class Reference:
    fp32: Array
    bf16: Array
    agreement: Agreement
    missing: list[str]  # The weights that transformers did not find, and so made up.


def transformers_logits(folder: Path, token_ids: Sequence[int]) -> tuple[Array, Array]:
    """In fp32 and in bf16, each with its own choices."""
    found = transformers_reference(folder, token_ids)
    return found.fp32, found.bf16


def transformers_reference(
    folder: Path, token_ids: Sequence[int], choices: Sequence[Taken] = (), loading: Loading = AS_PUBLISHED
) -> Reference:
    """On the CPU, with a kernel's `choices`."""
    fp32, exact, missing = _run(folder, load_config(folder), "float32", loading, token_ids, choices)
    bf16, rounded, _ = _run(folder, load_config(folder), "bfloat16", loading, token_ids, choices)
    return Reference(fp32, bf16, agreement(exact, rounded), missing)


def transformers_settings(folder: Path) -> dict[str, Any]:
    """config.json as transformers reads it, with the defaults of the keys that it leaves out."""
    return dict(load_config(folder).to_dict())


def transformers_uncapped(
    folder: Path,
    token_ids: Sequence[int],
    choices: Sequence[Taken],
    key: Sequence[str],
    loading: Loading = AS_PUBLISHED,
) -> Array | None:
    """The logits in fp32 without the soft cap or clamp under `key`, or None if that setting cannot be changed."""
    config = load_config(folder)
    try:
        owner = reduce(getattr, key[:-1], config)
        setattr(owner, key[-1], (np.asarray(getattr(owner, key[-1])) * _LIFTED).tolist())
    except (AttributeError, TypeError):
        return None
    return _run(folder, config, "float32", loading, token_ids, choices)[0]


def _run(
    folder: Path, config: Any, dtype: str, loading: Loading, token_ids: Sequence[int], choices: Sequence[Taken]
) -> tuple[Array, Follower, list[str]]:
    """The logits, the choices, and the names of the weights that it did not find."""
    import torch

    model, missing = load_model(folder, config, dtype, loading)
    if choices:
        model.set_experts_implementation("eager")  # The others restrict the experts' sizes.
    with torch.no_grad(), following(choices) as follower:
        logits = model(torch.tensor([list(token_ids)]), use_cache=False).logits[0]
    return np.asarray(logits.float()), follower, missing
