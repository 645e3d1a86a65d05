"""Makes transformers take the experts and the cache entries that a kernel took, and checks that it could have.

Near a tie, rounding decides a choice, and the two outcomes differ by far more than rounding. So the references follow
the kernel, and each of its choices must be one that bf16's own error in the scores explains.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float32]


@dataclass(frozen=True)
class Taken:
    """[tokens, count] of the `among` experts; or without that, of a cache's entries, with -1 for none.

    A token whose experts are -1 is left to choose its own.
    """

    numbers: NDArray[np.int64]
    among: int = 0


@dataclass(frozen=True)
class Agreement:
    """Of the kernel's choices for a token, how many differ from those in fp32, and how many by more than a near-tie."""

    choices: int = 0
    near_ties: int = 0
    unexplained: int = 0


@dataclass
class Follower:
    """Stands in for `topk`. `seen` has each call's scores, [tokens, candidates], and what was taken instead."""

    waiting: list[Taken]
    seen: list[tuple[Array, NDArray[np.int64]]] = field(default_factory=list)

    def take(self, scores: Array, count: int) -> NDArray[np.int64] | None:
        if not self.waiting:
            return None
        taken, width = self.waiting[0], scores.shape[-1]
        tokens = len(taken.numbers)
        if scores.shape[:-1] != ((tokens,) if taken.among else (1, tokens)):
            return None
        scores = scores.reshape(-1, width)
        if width < taken.among:  # Groups of experts: those that hold the chosen, and then the best others.
            held = (taken.numbers[..., None] // (taken.among // width) == np.arange(width)).any(axis=1)
            numbers = np.lexsort((-scores, ~held))[:, :count]
        else:
            numbers = self.waiting.pop(0).numbers[:, :count]
            # It drops entries that are yet to come, so any will do.
            others = np.argsort(-scores, kind="stable")[:, :count] if taken.among else np.arange(count)
            numbers = np.where(numbers < 0, others, numbers)
        self.seen.append((scores, numbers))
        return numbers


@contextmanager
def following(choices: Sequence[Taken]) -> Iterator[Follower]:
    import torch

    follower = Follower(list(choices))

    class Mode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(self, function: Callable[..., Any], _: Any, given: Any = (), named: Any = None) -> Any:
            result = function(*given, **named or {})
            if function in (torch.topk, torch.Tensor.topk):
                numbers = follower.take(given[0].float().numpy(), result.indices.shape[-1])
                if numbers is not None:
                    indices = torch.from_numpy(numbers).reshape(result.indices.shape)
                    return type(result)((given[0].gather(-1, indices), indices))
            return result

    with Mode():
        yield follower


def shortfall(scores: Array, numbers: NDArray[np.int64]) -> Array:
    """For each token, how far the best score that was passed over lies above the worst that was taken."""
    taken = (numbers[..., None] == np.arange(scores.shape[-1])).any(axis=-2)
    with np.errstate(invalid="ignore"):
        gap = np.where(taken, -np.inf, scores).max(axis=-1) - np.where(taken, scores, np.inf).min(axis=-1)
    return np.asarray(np.where(gap > 0, gap, 0), np.float32)


def agreement(fp32: Follower, bf16: Follower) -> Agreement:
    """Two scores may each be off by as much as any is in bf16."""
    choices = differing = unexplained = 0
    for (scores, numbers), (rounded, _) in zip(fp32.seen, bf16.seen, strict=True):
        finite, gaps = np.isfinite(scores) & np.isfinite(rounded), shortfall(scores, numbers)
        noise = np.abs(scores[finite] - rounded[finite]).max(initial=0)
        choices, differing = choices + len(gaps), differing + int((gaps > 0).sum())
        unexplained += int((gaps > 2 * noise).sum())
    return Agreement(choices, differing - unexplained, unexplained + len(fp32.waiting))
