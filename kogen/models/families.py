"""The built-in families, by the `model_type` of config.json."""

from __future__ import annotations

from kogen.checkpoint.config import Config
from kogen.checkpoint.drafter_kinds import refuse_as_model
from kogen.dsl.settings import DecoderSettings
from kogen.dsl.tracing import Forward
from kogen.models import (
    deepseek,
    deepseek_v4,
    deepseek_v32,
    gemma,
    gemma4,
    glm4_moe,
    gpt_neox,
    gpt_oss,
    granitemoe,
    kimi_linear,
    laneformer,
    lfm2,
    llama,
    ministral3,
    mistral,
    mixtral,
    nemotron_h,
    olmo2,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
)

FAMILIES: dict[str, Forward] = {
    "deepseek_v2": deepseek.forward,
    "deepseek_v3": deepseek.forward,
    "deepseek_v32": deepseek_v32.deepseek_v32,
    "deepseek_v4": deepseek_v4.forward,
    "gemma2": gemma.gemma2,
    "gemma3_text": gemma.gemma3,
    "gemma4_text": gemma4.forward,
    "glm4_moe": glm4_moe.forward,
    "glm_moe_dsa": deepseek_v32.glm5,
    "gpt_neox": gpt_neox.forward,
    "gpt_oss": gpt_oss.forward,
    "granitemoe": granitemoe.forward,
    "kimi_k2": deepseek.forward,
    "kimi_linear": kimi_linear.forward,
    "laneformer": laneformer.forward,
    "laneformer_tp": laneformer.forward,
    "lfm2": lfm2.forward,
    "llama": llama.forward,
    "ministral3": ministral3.forward,
    "mistral": mistral.forward,
    "mixtral": mixtral.forward,
    "nemotron_h": nemotron_h.forward,
    "olmo2": olmo2.forward,
    "phi3": phi3.forward,
    "qwen2": qwen2.forward,
    "qwen3": qwen3.forward,
    "qwen3_5_moe_text": qwen3_5.moe,
    "qwen3_5_text": qwen3_5.dense,
    "qwen3_moe": qwen3_moe.forward,
    "qwen3_next": qwen3_5.qwen3_next,
}
MTP_LAYERS: dict[Forward, Forward] = {
    deepseek.forward: deepseek.mtp,
    glm4_moe.forward: glm4_moe.mtp,
    **dict.fromkeys((deepseek_v32.deepseek_v32, deepseek_v32.glm5), deepseek_v32.mtp),
    **dict.fromkeys((qwen3_5.dense, qwen3_5.moe, qwen3_5.qwen3_next), qwen3_5.mtp),
}
# Multimodal models that give text to their text model unchanged, each with that one's usual model_type. Others, such
# as PaliGemma, change its mask or its positions.
MULTIMODAL = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
# Keys of the whole model, which transformers does not read from text_config if they are beside it.
_OUTER_KEYS = (
    "tie_word_embeddings",
    "quantization_config",
    "eos_token_id",
    "dtype",
    "torch_dtype",
    "transformers_weights",
)
_OWN_CONTEXT: dict[str, type[DecoderSettings]] = {
    "gemma3_text": gemma.Gemma3Settings,
    "kimi_linear": kimi_linear.KimiSettings,
}
_LACKING = {"kimi_k3": "attention residuals across layers, its activation and its variants of KDA and latent attention"}


def is_built_in(config: Config) -> bool:
    return str(config.get("model_type")) in (*FAMILIES, *MULTIMODAL)


def text_settings(config: Config, built_in: bool) -> Config:
    """Those of the text model, if the checkpoint is multimodal. An architecture file still sees every outer key."""
    if not built_in:
        return config.merged_with("text_config", None) if isinstance(config.get("text_config"), dict) else config
    if not (usual := MULTIMODAL.get(str(config.get("model_type")))):
        return _with_context(config)
    if not isinstance(config.get("text_config"), dict):
        raise config.fault("text_config", "a multimodal checkpoint needs the settings of its text model here")
    text = config.merged_with("text_config", _OUTER_KEYS)
    if usual == "gemma3_text" and text.get(key := "final_logit_softcapping") is not None:
        raise text.fault(
            key, "transformers applies it to Gemma 3's text model alone, but not within this one; remove it"
        )
    return _with_context(text.changed("model_type", text.get("model_type", usual)))


def _with_context(config: Config) -> Config:
    """Gemma 3's published settings leave the context to the default, and Kimi Linear's have another key for it."""
    key, schema = "max_position_embeddings", _OWN_CONTEXT.get(str(config.get("model_type")))
    return config.changed(key, getattr(config.parse(schema), key)) if schema else config


def find_family(config: Config) -> Forward:
    refuse_as_model(config)
    family = config.get("model_type")
    if isinstance(family, str) and family in FAMILIES:
        return FAMILIES[family]
    if isinstance(family, str) and family in _LACKING:
        raise config.fault("model_type", f"{family!r} is not built in, because no family has {_LACKING[family]}")
    if family is None:
        raise config.fault("model_type", "this key is missing; add it, or pass your architecture with --arch FILE.py")
    known = ", ".join(sorted([*FAMILIES, *MULTIMODAL]))
    raise config.fault(
        "model_type", f"{family!r} is not built in ({known}); write it in the DSL and pass --arch FILE.py"
    )
