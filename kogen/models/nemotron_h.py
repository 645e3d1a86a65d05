"""Nemotron-H and Nemotron 3: each layer is Mamba-2, attention without RoPE, an MLP or experts."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, NonNegativeFloat

import kogen.dsl as kg
from kogen.models.decoder import project, qkv
from kogen.models.deepseek_moe import MoeSettings, check_experts, experts_field, routed
from kogen.models.hybrid import StateSize, Taps, check_groups, convolved
from kogen.models.mixture import Chosen, Experts

_LETTERS = {"linear_attention": "M", "mamba": "M", "full_attention": "*", "attention": "*", "mlp": "-", "moe": "E"}
# transformers spells an infinity in two ways.
_UNLIMITED = (float("inf"), {"__float__": "Infinity"})
Limit = Annotated[NonNegativeFloat | None, BeforeValidator(lambda limit: None if limit in _UNLIMITED else limit)]


def _either(default: Any, *keys: str) -> Any:
    return Field(default, validation_alias=AliasChoices(*keys))


class NemotronSettings(MoeSettings):
    num_hidden_layers: kg.Layers = 1  # The list of layers decides.
    layers_block_type: (
        list[Literal["linear_attention", "mamba", "full_attention", "attention", "mlp", "moe"]] | None
    ) = _either(None, "layer_types", "layers_block_type")
    hybrid_override_pattern: Annotated[str, Field(pattern=r"^[ME*-]+$")] = "ME*-"
    num_key_value_heads: kg.Size | None = 8
    head_dim: kg.Size | None = 128
    layer_norm_epsilon: kg.Epsilon = 1e-5
    mlp_hidden_act: Literal["relu2"] = "relu2"
    mamba_hidden_act: Literal["silu"] = "silu"
    mamba_num_heads: kg.Heads = 128
    mamba_head_dim: StateSize = 64
    ssm_state_size: StateSize = 128
    n_groups: kg.Heads = _either(8, "mamba_n_groups", "n_groups")
    conv_kernel: Taps = _either(4, "mamba_d_conv", "conv_kernel")
    use_conv_bias: bool = _either(True, "mamba_conv_bias", "use_conv_bias")
    use_bias: bool = False
    time_step_limit: Annotated[list[Limit], Field(min_length=2, max_length=2)] = _either(
        [0.0, None], "mamba_dt_limit", "time_step_limit"
    )
    n_routed_experts: Experts = experts_field(8)
    num_experts_per_tok: Chosen = 2
    moe_intermediate_size: kg.Size = 7688
    moe_shared_expert_intermediate_size: kg.Size = 7688
    moe_latent_size: kg.Size | None = None
    n_group: kg.Count = 1
    topk_group: kg.Count = 1
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    norm_topk_prob: bool = True


def _mamba(h: kg.Tensor, w: kg.Parameter, c: NemotronSettings) -> kg.Tensor:
    heads, states = c.mamba_num_heads, c.n_groups * c.ssm_state_size
    widths = (inner := heads * c.mamba_head_dim, inner, states, states, heads)
    gate, *xbc, step = kg.split(project(h, w.in_proj, sum(widths), c.use_bias), *widths)
    sizes = (c.mamba_head_dim, c.ssm_state_size, c.ssm_state_size)
    parts = convolved(xbc, w.conv1d, c.conv_kernel, c.use_conv_bias)
    v, k, q = (kg.silu(kg.heads(x, size)) for x, size in zip(parts, sizes, strict=True))
    step, (least, most) = kg.softplus(step + w.dt_bias), c.time_step_limit
    step = kg.maximum(step, least) if least else step
    step = kg.heads(step if most is None else kg.minimum(step, most), 1)
    log_decay = -kg.exp(kg.per_head(w.A_log, like=v)) * step
    y = kg.recurrence(q, k, v, log_decay, step, delta=False, skip=kg.per_head(w.D, like=v))
    gated = kg.heads(y, inner // c.n_groups) * kg.heads(kg.silu(gate), inner // c.n_groups)
    y = kg.join_heads(kg.rms_norm(gated, None, c.layer_norm_epsilon)) * w.norm.weight
    return project(y, w.out_proj, h.width, c.use_bias)


def _attend(h: kg.Tensor, w: kg.Parameter, c: NemotronSettings) -> kg.Tensor:
    q, k, v = (kg.heads(x, c.head_size) for x in qkv(h, w, c))
    return project(kg.attention(q, k, v), w.o_proj, h.width)


def _mlp(h: kg.Tensor, w: kg.Parameter, width: int, bias: bool) -> kg.Tensor:
    return project(kg.relu(project(h, w.up_proj, width, bias)) ** 2, w.down_proj, h.width, bias)


def _experts(h: kg.Tensor, w: kg.Parameter, c: NemotronSettings) -> kg.Tensor:
    latent = project(h, w.fc1_latent_proj, c.moe_latent_size, c.mlp_bias) if c.moe_latent_size else h
    mixed = routed(h, w.gate, c, lambda e: _mlp(latent, w.experts[e], c.moe_intermediate_size, bias=False))
    mixed = project(mixed, w.fc2_latent_proj, h.width, c.mlp_bias) if c.moe_latent_size else mixed
    return _mlp(h, w.shared_experts, c.moe_shared_expert_intermediate_size, c.mlp_bias) + mixed


def forward(tokens: kg.Ids, w: kg.Parameter, config: kg.Config) -> kg.Tensor:
    c = config.parse(NemotronSettings)
    pattern = [_LETTERS[kind] for kind in c.layers_block_type or ()] or c.hybrid_override_pattern
    check_groups(config, "n_groups", c.n_groups, c.mamba_num_heads)
    if "E" in pattern:
        check_experts(config, c)

    def block(x: kg.Tensor, index: int) -> kg.Tensor:
        layer = w.backbone.layers[index]
        h = kg.rms_norm(x, layer.norm.weight, c.layer_norm_epsilon)
        if pattern[index] == "-":
            return x + _mlp(h, layer.mixer, c.intermediate_size, c.mlp_bias)
        return x + {"M": _mamba, "*": _attend, "E": _experts}[pattern[index]](h, layer.mixer, c)

    table, head = w.backbone.embeddings.weight, w.lm_head.weight
    if c.tie_word_embeddings:
        table = head = kg.tied(table, head)
    x = kg.layers(block, kg.embedding(tokens, table, c.vocab_size, c.hidden_size), len(pattern))
    return kg.linear(kg.rms_norm(x, w.backbone.norm_f.weight, c.layer_norm_epsilon), head, c.vocab_size)
