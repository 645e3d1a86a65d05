"""What the families with experts share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated

from pydantic import Field

import kogen.dsl as kg
from kogen.ops.experts.choices import MAX_CHOSEN, MAX_EXPERTS

Experts = Annotated[int, Field(gt=0, le=MAX_EXPERTS)]
Chosen = Annotated[int, Field(gt=0, le=MAX_CHOSEN)]


def check_chosen(config: kg.Config, chosen: int, experts: int) -> None:
    if chosen > experts:
        raise config.fault("num_experts_per_tok", f"a token cannot take {chosen} of {experts} experts")


def softmax_mixture(
    body: Callable[[kg.Expert], kg.Tensor], logits: kg.Tensor, count: int, renormalise: bool = True
) -> kg.Tensor:
    """The weights are the softmax over the chosen experts, or without `renormalise` over all."""
    chosen = kg.top_k(logits, count)
    return kg.experts(body, chosen, softmax_weights(logits, chosen if renormalise else None))


def softmax_weights(logits: kg.Tensor, chosen: kg.Tensor | None) -> kg.Tensor:
    """They add up to 1 over the `chosen` experts, or over all."""
    raised = kg.exp(logits - kg.row_max(logits))
    return raised / kg.row_sum(raised if chosen is None else raised * chosen)
