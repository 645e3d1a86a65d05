"""The helpers with which a port reads its config.json."""

import json
from typing import Literal

import pytest

import kogen
import kogen.dsl as kg
from kogen.checkpoint.config import read_config

LINEAR = {"rope_type": "linear", "factor": 8.0}
BY_TYPE = {"full_attention": {**LINEAR, "rope_theta": 5e5}, "sliding_attention": {"rope_theta": 2e4}}


@pytest.fixture
def config(tmp_path):
    def written(**keys):
        (tmp_path / "config.json").write_text(json.dumps(keys, indent=1))
        return read_config(tmp_path / "config.json")

    return written


@pytest.mark.parametrize(
    "keys",
    [
        {"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 8}},
        {"rope_parameters": {**LINEAR, "rope_theta": 5e5}},
        {"rope_theta": 5e5, "rope_scaling": None, "rope_parameters": LINEAR},
    ],
)
def test_both_spellings_give_the_same_rope_for_any_layer_type(config, keys):
    for layer_type in (None, "sliding_attention"):
        assert kg.read_rope(config(**keys), layer_type, theta=1e6) == kg.Rope(5e5, scaling="linear", factor=8.0)


def test_a_familys_defaults_fill_what_the_file_lacks(config):
    assert kg.read_rope(config()) == kg.Rope(1e4)
    assert kg.read_rope(config(rope_theta=None), theta=1e6) == kg.Rope(1e6)
    yarn = {"rope_scaling": {"rope_type": "yarn", "factor": 4}}
    assert kg.read_rope(config(**yarn), max_positions=512).original_context == 512
    assert kg.read_rope(config(**yarn, max_position_embeddings=64), max_positions=512).original_context == 64


@pytest.mark.parametrize(
    "keys", [{"rope_parameters": BY_TYPE}, {"rope_theta": 5e5, "rope_scaling": LINEAR, "rope_local_base_freq": 2e4}]
)
def test_layer_types_differ_in_both_spellings(config, keys):
    given = config(**keys)
    assert kg.read_rope(given, "full_attention") == kg.Rope(5e5, scaling="linear", factor=8.0)
    assert kg.read_rope(given, "sliding_attention", theta_key="rope_local_base_freq", scaled=False) == kg.Rope(2e4)


@pytest.mark.parametrize(
    ("keys", "layer_type", "message"),
    [
        ({"rope_parameters": BY_TYPE}, None, "full_attention has settings of its own"),
        ({"rope_parameters": BY_TYPE}, "local", "no settings for 'local', only for full_attention, sliding_attention"),
        ({"rope_parameters": BY_TYPE, "rope_scaling": LINEAR}, "full_attention", "settings for each layer type; merge"),
        ({"rope_parameters": {"main": {"rope_type": "dynamic"}}}, "main", "rope_type"),
        ({"rope_parameters": {"main": {"partial_rotary_factor": 0.5}}}, "main", "a part of each head"),
        ({"rope_parameters": {"rope_theta": 1e4}, "rope_theta": 5e5}, None, "has another, 10000; keep one"),
        ({"rope_theta": "large"}, None, "rope_theta"),
        ({"rope_scaling": "linear"}, None, "rope_scaling"),
        ({"rope_thetaa": 5e5}, None, "did you mean rope_theta"),
    ],
)
def test_rope_settings_that_would_be_misread_are_refused(config, keys, layer_type, message):
    with pytest.raises(kogen.CheckpointError, match=f"config.json.*{message}"):
        kg.read_rope(config(**keys), layer_type)


class Settings(kg.DecoderSettings):
    head_dim: kg.Size | None = 256
    attention_bias: Literal[False] = False


SIZES = {"vocab_size": 9, "hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 4}


def test_settings_have_the_decoders_defaults_under_the_familys(config):
    c = config(**SIZES).parse(Settings)
    assert (c.head_size, c.kv_heads, c.rms_norm_eps) == (256, 4, 1e-6)
    assert config(**SIZES, head_dim=None).parse(Settings).head_size == 16


@pytest.mark.parametrize("keys", [{"attention_bias": True}, {"head_dim": 0}, {"head_dims": 8}, {"rms_norm_eps": True}])
def test_a_wrong_setting_is_refused_by_its_line(config, keys):
    with pytest.raises(kogen.CheckpointError, match=f"config.json:7.*{next(iter(keys))}"):
        config(**SIZES, **keys).parse(Settings)
