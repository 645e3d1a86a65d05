"""DeepSeekMoE, which GLM has too: many small experts that are chosen in groups, beside shared ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveFloat

import kogen.dsl as kg
from kogen.models.decoder import check_activation, gated_mlp, mlp_modules
from kogen.models.mixture import Chosen, Experts, check_chosen

_RULED_OUT = -1e30


def experts_field(default: int, *first: str) -> Any:
    """For `n_routed_experts`, which transformers also takes under other names."""
    return Field(default, validation_alias=AliasChoices(*first, "num_local_experts", "n_routed_experts"))


class MoeSettings(kg.DecoderSettings):
    """With the defaults of V2."""

    mlp_bias: bool = False
    first_k_dense_replace: NonNegativeInt = 0
    moe_layer_freq: Literal[1] = 1
    moe_intermediate_size: kg.Size = 1407
    n_routed_experts: Experts = 64
    n_shared_experts: kg.Count = 2
    num_experts_per_tok: Chosen
    n_group: kg.Count | None = None
    topk_group: kg.Count | None = None
    topk_method: Literal["greedy", "group_limited_greedy", "noaux_tc"] = "greedy"
    scoring_func: Literal["softmax", "sigmoid"] = "softmax"
    routed_scaling_factor: PositiveFloat = 1.0
    norm_topk_prob: bool = False

    def is_dense(self, layer: int) -> bool:
        return layer < self.first_k_dense_replace


def feed_forward(h: kg.Tensor, w: kg.Parameter, index: int, c: MoeSettings) -> kg.Tensor:
    """The MLP or the experts of layer `index`."""
    if c.is_dense(index):
        return gated_mlp(h, mlp_modules(w), c.intermediate_size, c.hidden_act, c.mlp_bias)

    def expert(e: kg.Expert) -> kg.Tensor:
        return gated_mlp(h, mlp_modules(w.experts[e]), c.moe_intermediate_size, c.hidden_act)

    width = c.n_shared_experts * c.moe_intermediate_size
    return gated_mlp(h, mlp_modules(w.shared_experts), width, c.hidden_act, c.mlp_bias) + routed(h, w.gate, c, expert)


def routed(h: kg.Tensor, gate: kg.Parameter, c: MoeSettings, expert: Callable[[kg.Expert], kg.Tensor]) -> kg.Tensor:
    """The weighted sum of the experts that `gate` chooses for `h`."""
    logits, biased = kg.linear(h, gate.weight, c.n_routed_experts), c.topk_method == "noaux_tc"
    scores = kg.sigmoid(logits) if biased else kg.softmax(logits)
    ratings = scores + gate.e_score_correction_bias if biased else scores
    if c.topk_method != "greedy" and c.n_group and c.topk_group and c.topk_group < c.n_group:
        ratings = kg.where(kg.top_groups(ratings, c.n_group, c.topk_group, best=1 + biased), ratings, _RULED_OUT)
    chosen = kg.top_k(ratings, c.num_experts_per_tok)
    weights = scores / (kg.row_sum(scores * chosen) + 1e-20) if c.norm_topk_prob else scores
    return kg.experts(expert, chosen, weights * c.routed_scaling_factor)


def check_experts(config: kg.Config, c: MoeSettings) -> None:
    check_activation(config, c.hidden_act)
    check_chosen(config, c.num_experts_per_tok, c.n_routed_experts)
    if c.topk_method != "greedy":
        groups, kept = c.n_group or 0, c.topk_group or 0
        if not 0 < kept <= groups or c.n_routed_experts % groups:
            raise config.fault("n_group", f"{c.n_routed_experts} experts make no {groups} groups to take {kept} of")
        if kept * c.n_routed_experts // groups < c.num_experts_per_tok:
            raise config.fault("topk_group", f"{kept} groups have fewer than a token's {c.num_experts_per_tok} experts")
