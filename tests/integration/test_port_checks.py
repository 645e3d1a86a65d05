"""The architecture check of `kogen verify`, on checkpoints that transformers cannot be given as they are."""

import shutil

import pytest
from adapters import ATTENTION, save_adapter
from checkpoints import random_ids

from kogen.bench import budget
from kogen.bench.port import Transformers
from kogen.models.families import FAMILIES
from kogen.models.source import open_model


def check(folder, base=None, arch=None):
    reference = Transformers(open_model(folder, arch, weights=True))
    port, _ = reference.check_port(random_ids(base or folder, 16), (), None)
    assert port, reference.obstacle
    return port


def with_another_epsilon(tokens, w, config):
    return FAMILIES[config.model_type](tokens, w, config.changed("rms_norm_eps", 0.5))


@pytest.mark.parametrize(
    "case",
    [
        "fp8-blocks",
        "mxfp4",
        *(
            pytest.param(case, marks=pytest.mark.full)
            for case in ("fp8-channels", "fp8-whole", "fp8-with-fp4-experts", "v3-fp8", "v4-fp8-fp4")
        ),
    ],
)
def test_a_wrong_port_of_a_quantised_checkpoint_fails(tiny_quantised, case):
    folder = tiny_quantised(case)[0]
    assert check(folder).passed and not check(folder, arch=with_another_epsilon).passed


@pytest.mark.parametrize("beside", [False, True])
def test_a_wrong_port_with_an_adapter_fails(tiny, tmp_path, beside):
    base = tiny("llama")
    adapter = save_adapter(tmp_path, base, target_modules=ATTENTION)
    if beside:
        shutil.copytree(base, adapter, dirs_exist_ok=True)
    assert check(adapter, base).passed and not check(adapter, base, with_another_epsilon).passed


def test_an_adapter_with_more_tokens_is_compared(tiny, tmp_path):
    base = tiny("llama")
    vocabulary = open_model(base, None, weights=False).graph.vocabulary + 8
    settings = {"target_modules": ATTENTION, "modules_to_save": ["embed_tokens", "lm_head"]}
    assert check(save_adapter(tmp_path, base, vocabulary, **settings), base).passed


def test_weights_that_the_host_cannot_hold_in_fp32_are_not_loaded(tiny, monkeypatch):
    monkeypatch.setattr(budget, "_physical_bytes", lambda: 1000)
    reference = Transformers(open_model(tiny("llama"), None, weights=True))
    assert reference.run([1, 2], ()) is None and "GB of host memory" in reference.obstacle
