"""An adapter merged at load, in the kernel."""

import numpy as np
import pytest
import torch
from adapters import meaning_logits, peft_logits, save_adapter
from checkpoints import random_ids

import kogen
from kogen.bench.accuracy import judge, relative_error


@pytest.mark.parametrize("tp", [pytest.param(1, marks=pytest.mark.full), 2])
def test_the_logits_are_those_of_peft(tiny, tmp_path, device, tp):
    base, settings = tiny("llama"), {"target_modules": "all-linear", "use_dora": True, "modules_to_save": ["lm_head"]}
    adapter, ids = save_adapter(tmp_path, base, **settings), random_ids(base, 12)
    with kogen.load(adapter, device=device, tp=tp, shared_gpu=tp > 1 and device != "sim") as engine:
        logits = engine.logits(ids)
    assert judge(logits, peft_logits(adapter, base, ids), peft_logits(adapter, base, ids, dtype=torch.bfloat16)).passed


@pytest.mark.full
def test_merged_weights_are_quantised_on_each_rank(tiny_quantised, tmp_path, device):
    base = tiny_quantised("fp8-channels")[1]
    adapter, ids = save_adapter(tmp_path, base, target_modules="all-linear"), random_ids(base, 12)
    with kogen.load(adapter, device=device, tp=2, shared_gpu=device != "sim", weights="fp8") as engine:
        logits, rounded = engine.logits(ids), meaning_logits(engine._model, ids)
    expected = peft_logits(adapter, base, ids)
    assert relative_error(logits, rounded) < relative_error(rounded, expected) / 3
    # What is left is FP8's rounding, which is far less than the adapter's change.
    assert np.isfinite(logits).all() and relative_error(logits, expected) < 0.15
