"""Adapters written by peft, and the logits that peft gives with them."""

import warnings

import numpy as np
import pytest
import torch
import transformers

from kogen.ir.meaning import Interpreter

ATTENTION = ["q_proj", "v_proj", "o_proj"]


def _load(folder, vocabulary, dtype=torch.float32):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    if hasattr(model.config, "num_experts_per_tok"):
        model.set_experts_implementation("eager")
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    return model


def save_adapter(folder, base, vocabulary=None, **settings):
    """Every trained tensor is moved far enough from its start to show."""
    peft = pytest.importorskip("peft")
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "task_type": "CAUSAL_LM", **settings})
        model = peft.get_peft_model(_load(base, vocabulary), config)
        for weight in model.parameters():
            if weight.requires_grad:
                weight += 0.1 * torch.randn(weight.shape)
        model.save_pretrained(folder)
    return folder


def peft_logits(adapter, base, ids, vocabulary=None, dtype=torch.float32):
    """Of the saved adapter, not merged."""
    peft = pytest.importorskip("peft")
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = peft.PeftModel.from_pretrained(_load(base, vocabulary, dtype), adapter)
        model = model.merge_and_unload() if dtype != torch.float32 else model
        return np.asarray(model(torch.tensor([ids]), use_cache=False).logits[0].float())


def meaning_logits(model, ids):
    return Interpreter(ids, model.files.read).logits(model.graph)
