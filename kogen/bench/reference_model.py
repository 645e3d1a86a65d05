"""Loads a checkpoint into transformers, on the CPU, as the reference."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from kogen.checkpoint.names import in_text_model, is_of_other_part
from kogen.errors import CheckpointError


@dataclass(frozen=True)
class Loading:
    """`tensors` take the place of the folder's files. peft applies the `adapter`, which needs this `vocabulary`.

    With `text_only`, the checkpoint is multimodal, and only its text model is built.
    """

    tensors: Mapping[str, NDArray[Any]] | None = None
    adapter: Path | None = None
    vocabulary: int | None = None
    text_only: bool = False


AS_PUBLISHED = Loading()


def load_config(folder: Path) -> Any:
    import transformers

    try:
        settings, _ = transformers.PreTrainedConfig.get_config_dict(folder)
        if settings.get("model_type") == "kimi_k2":  # transformers has the architecture, but not this name for it.
            return transformers.DeepseekV3Config.from_dict({**settings, "model_type": "deepseek_v3"})
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as cause:  # Its checks of a configuration raise errors of many types.
        raise _cannot_load(folder, cause) from None


def load_model(folder: Path, config: Any, dtype: str, loading: Loading) -> tuple[Any, list[str]]:
    """The model, and the names of the weights that transformers did not find."""
    import torch
    import transformers

    settings = {
        "config": config,
        "dtype": getattr(torch, dtype),
        # Its default attention leaves out a soft cap on the scores without a word.
        "attn_implementation": "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None,
        "output_loading_info": True,
    }
    try:
        if loading.tensors is None:
            load = transformers.AutoModelForCausalLM.from_pretrained
            model, report = load(folder, use_safetensors=True, trust_remote_code=False, **settings)
        else:
            vars(config).pop("quantization_config", None)
            tensors = {name: torch.from_numpy(values) for name, values in loading.tensors.items()}
            if loading.text_only:
                tensors = {in_text_model(name): x for name, x in tensors.items() if not is_of_other_part(name)}
                settings["config"] = config = config.get_text_config()
                config.tie_word_embeddings = "lm_head.weight" not in tensors
            load = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained
            model, report = load(None, state_dict=tensors, **settings)
        _mend(model)
        if loading.adapter:
            model = _adapted(model, loading.adapter, loading.vocabulary)
    except Exception as cause:
        raise _cannot_load(loading.adapter or folder, cause) from None
    return model, sorted(report["missing_keys"])


def _adapted(model: Any, adapter: Path, vocabulary: int | None) -> Any:
    import peft

    if vocabulary != model.config.get_text_config().vocab_size:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    return peft.PeftModel.from_pretrained(model, adapter, torch_device="cpu")


def _mend(model: Any) -> None:
    """Makes transformers 5.17 compute what 5.27 does, for which this changes nothing."""
    for module in model.modules():
        if type(module).__name__ == "GptOssExperts":  # It ignores these two settings.
            module.limit = getattr(model.config, "swiglu_limit", module.limit)
            module.alpha = getattr(model.config, "swiglu_alpha", module.alpha)
        elif type(module).__name__ == "DeepseekV4RMSNorm":  # It hands fp32 to projections in bf16, which raise.
            module.forward = lambda x, norm=module.forward: norm(x.float()).to(x.dtype)


def _cannot_load(folder: Path, cause: Exception) -> CheckpointError:
    return CheckpointError(f"transformers cannot load {folder}: {str(cause).partition(chr(10))[0]}")
