"""The names under which checkpoints store a tensor.

The built-in families use the publishers' names. transformers has others in memory, and fuses the experts of a layer.
Those reach files through `save_original_format=False`, and through adapters.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

# For each model_type: parts of a published name, and transformers' for them. They are replaced in this order.
_RENAMED = {
    "mixtral": {"block_sparse_moe": "mlp"},
    "nemotron_h": {"backbone": "model"},
    "kimi_linear": {
        **{f"block_sparse_moe.{part}": f"mlp.{part}" for part in ("experts", "gate", "shared_experts")},
        **{part: f"forget_gate.{part}" for part in ("f_a_proj", "f_b_proj", "dt_bias", "A_log")},
    },
    "granitemoe": {
        "input_linear.weight": "experts.gate_up_proj",
        "output_linear.weight": "experts.down_proj",
        "router.layer": "router",
    },
    "deepseek_v4": {
        "indexer.compressor.norm": "compressor.indexer.kv_norm",
        "indexer.compressor": "compressor.indexer",
        "indexer.weights_proj": "compressor.indexer.scorer.weights_proj",
        "indexer.wq_b": "compressor.indexer.q_b_proj",
        "compressor.norm": "compressor.kv_norm",
        "ape": "position_bias",
        "attn": "self_attn",
        "attn_norm": "input_layernorm",
        "attn_sink": "sinks",
        "ffn": "mlp",
        "ffn_norm": "post_attention_layernorm",
        "gate.bias": "gate.e_score_correction_bias",
        "q_norm": "q_a_norm",
        "w1": "gate_proj",
        "w2": "down_proj",
        "w3": "up_proj",
        "wgate": "gate_proj",
        "wkv": "kv_proj",
        "wo_a": "o_a_proj",
        "wo_b": "o_b_proj",
        "wq_a": "q_a_proj",
        "wq_b": "q_b_proj",
        **{f"hc_{half}_{part}": f"{half}_hc.{part}" for half in ("attn", "ffn") for part in ("fn", "base", "scale")},
    },
}
GATE_UP, DOWN = "gate_up_proj", "down_proj"
# For each matrix of an expert: the tensor that fuses it, its place there, and how many an expert has in that tensor.
_FUSED = {
    **dict.fromkeys(("gate_proj", "w1"), (GATE_UP, 0, 2)),
    **dict.fromkeys(("up_proj", "w3"), (GATE_UP, 1, 2)),
    **dict.fromkeys(("down_proj", "w2"), (DOWN, 0, 1)),
}
_EXPERT_MATRIX = re.compile(r"((?:.*\.)?experts)\.\d+\.(\w+)\.weight")
_FILTERS = re.compile(r"(.*\.)?([qkv])_conv1d\.weight")
_OTHER_PART = re.compile(
    r"(model\.)?(vision_tower|vision_model|visual|audio_tower|embed_vision|embed_audio|multi_modal_projector)\."
)
# Where multimodal checkpoints have their text model, and the start that a text-only one gives the same names.
_TEXT_PREFIXES = {
    "language_model.model.": "model.",
    "language_model.lm_head.": "lm_head.",
    "model.language_model.": "model.",
    "language_model.": "model.",
}


@dataclass(frozen=True)
class FusedTensor:
    """The tensor `name` is [experts, parts * rows, columns], and a matrix is one `part` of its expert's rows."""

    name: str
    part: int
    parts: int


def spellings(family: str, name: str) -> Iterator[str]:
    """A checkpoint of the bare model, saved without its head, lacks the first part of each name."""
    yield name
    yield name.partition(".")[2]
    renamed = f".{name}."
    for published, own in _RENAMED.get(family, {}).items():
        renamed = renamed.replace(f".{published}.", f".{own}.")
    if (renamed := renamed[1:-1]) != name:
        yield renamed
        yield renamed.partition(".")[2]
    yield from text_spellings(name)[1:]


def text_spellings(name: str) -> list[str]:
    """The name itself, and then those that it may have in a multimodal checkpoint."""
    return [name, *(prefix + name.removeprefix(own) for prefix, own in _TEXT_PREFIXES.items() if name.startswith(own))]


def is_of_other_part(name: str) -> bool:
    """Whether the tensor serves only the images or the sound of a multimodal model."""
    return bool(_OTHER_PART.match(name))


def in_text_model(name: str) -> str:
    """The name that a tensor of a multimodal checkpoint would have in a text-only one."""
    found = (own + name.removeprefix(prefix) for prefix, own in _TEXT_PREFIXES.items() if name.startswith(prefix))
    return next(found, name)


def fused(name: str) -> FusedTensor | None:
    """Where transformers keeps an expert's matrix of this name."""
    if not (match := _EXPERT_MATRIX.fullmatch(name)) or match[2] not in _FUSED:
        return None
    tensor, part, parts = _FUSED[match[2]]
    return FusedTensor(f"{match[1]}.{tensor}", part, parts)


def fused_without_gate(name: str) -> FusedTensor | None:
    """The same, if the experts have no gate."""
    match = _EXPERT_MATRIX.fullmatch(name)
    return FusedTensor(f"{match[1]}.up_proj", 0, 1) if match and match[2] == "up_proj" else None


def joined_filters(name: str) -> tuple[str, int, int] | None:
    """The tensor in which transformers keeps the filters of q, k and v, this one's place there, and their count."""
    match = _FILTERS.fullmatch(name)
    return (f"{match[1] or ''}conv1d.weight", "qkv".index(match[2]), 3) if match else None


def unfused(name: str, expert: int) -> list[str]:
    """The names of one expert's matrices in the fused tensor `name`, as ModelOpt writes them when it takes it apart."""
    module, _, tensor = name.rpartition(".")
    matrices = {GATE_UP: ["gate_proj", "up_proj"], DOWN: ["down_proj"]}.get(tensor, [])
    return [f"{module}.{expert}.{matrix}.weight" for matrix in matrices]
