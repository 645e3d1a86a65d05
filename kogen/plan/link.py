"""What the messages between ranks cost a token."""

from __future__ import annotations

from dataclasses import dataclass, replace

from kogen.ir.schedule import Schedule
from kogen.schedule.cost import Prediction


@dataclass(frozen=True)
class LinkCost:
    """`exposed_us` is what a token would gain if messages took no time. It `dominates` if no other loss is larger."""

    exposed_us: float
    dominates: bool


def with_instant_link(schedule: Schedule) -> Schedule:
    return replace(schedule, ranks=replace(schedule.ranks, link_ns=0.0, word_ns=0.0))


def link_cost(actual: Prediction, instant: Prediction) -> LinkCost:
    exposed, kinds = max(0.0, actual.us_per_token - instant.us_per_token), instant.by_kind
    slow_streaming = kinds["streaming"] - instant.memory_us
    others = max(kinds["attention"], kinds["waiting"], kinds["arithmetic"], slow_streaming)
    return LinkCost(exposed, actual.bottleneck != "memory" and exposed > others)
