"""What can become of a candidate."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from kogen.ir.knobs import KnobSettings

Outcome = Literal[
    "timed",
    "refused",
    "duplicate",
    "predicted_slow",
    "not_compiled",
    "crashed",
    "hung",
    "wrong",
    "unfinished",
    "running",
]
PRUNED: tuple[Outcome, ...] = ("refused", "duplicate", "predicted_slow")
FAULTS: tuple[Outcome, ...] = ("not_compiled", "crashed", "hung", "wrong")


class Failure(Exception):
    """The end of one candidate. The sweep goes on."""

    def __init__(self, outcome: Outcome, detail: str) -> None:
        super().__init__(outcome, detail)
        self.outcome, self.detail = outcome, detail


@dataclass(frozen=True)
class Trial:
    """`schedule` is a digest, empty if there is none. `ratio` is its time over the default's on the same card."""

    number: int
    knobs: KnobSettings
    schedule: str
    outcome: Outcome
    detail: str = ""
    ratio: float | None = None
