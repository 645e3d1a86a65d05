"""Reading `generation_config.json`, and joining it with a request's settings."""

import json
import time

import pytest

from kogen import CheckpointError, RequestError
from kogen.checkpoint.config import read_config
from kogen.checkpoint.generation import read_generation_config
from kogen.engine.sampling import SamplingOptions


@pytest.fixture
def read(tmp_path):
    def read(settings, in_model_config=None):
        (tmp_path / "config.json").write_text(json.dumps(in_model_config or {}))
        file = tmp_path / "generation_config.json"
        file.write_text(json.dumps(settings, indent=1))
        return read_generation_config(None if settings is None else file, read_config(tmp_path / "config.json"))

    return read


@pytest.mark.parametrize(
    ("settings", "defaults"),
    [
        ({"eos_token_id": 2, "max_length": 20, "transformers_version": "5.0.0", "temperature": None}, {}),
        ({"do_sample": True}, {"temperature": 1.0}),
        ({"do_sample": False, "temperature": 0.6}, {"temperature": 0.0}),
        ({"temperature": 0.6, "top_k": 20.0, "top_p": 0.95}, {"temperature": 0.6, "top_k": 20, "top_p": 0.95}),
        ({"top_k": -1, "num_beams": 1, "no_repeat_ngram_size": 0, "typical_p": 1.0}, {"top_k": 0}),
    ],
    ids=str,
)
def test_sampling_defaults(read, settings, defaults):
    assert read(settings).sampling_defaults == defaults


def test_config_json_counts_only_without_the_file(read):
    assert read(None, {"repetition_penalty": 1.2}).repetition_penalty == 1.2
    assert read({}, {"repetition_penalty": 1.2}).repetition_penalty is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"no_repeat_ngram_size": 3}, ":2: no_repeat_ngram_size: kogen cannot apply.*--no-generation-config"),
        ({"num_beams": 4}, "num_beams: kogen cannot apply"),
        ({"bad_words_ids": [[4, 5]]}, "bad_words_ids: .*single tokens.*--no-generation-config"),
        ({"sequence_bias": [[[4, 5], 1.0]]}, "sequence_bias: .*single tokens"),
        ({"repetition_penalty": 0}, "repetition_penalty: input should be greater than 0"),
        ({"repetition_penalty": float("nan")}, "repetition_penalty: "),
        ({"repetition_penalty": True}, "repetition_penalty: expected a number"),
        ({"repetiton_penalty": 1.1}, "did you mean repetition_penalty"),
        ({"min_p": 1.5}, "min_p: "),
        ({"suppress_tokens": [1, "x"]}, "suppress_tokens.1: "),
    ],
    ids=str,
)
def test_a_setting_that_cannot_be_applied_is_named(read, settings, message):
    with pytest.raises(CheckpointError, match=message):
        read(settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"min_p": -0.1}, "min_p must be a number from 0 to 1"),
        ({"min_p": float("nan")}, "min_p must be"),
        ({"repetition_penalty": 0}, "repetition_penalty must be above 0"),
        ({"presence_penalty": 3}, "presence_penalty must be a number from -2 to 2"),
        ({"frequency_penalty": "1"}, "frequency_penalty must be"),
        ({"logit_bias": [1]}, "logit_bias must map"),
        ({"logit_bias": {1: 101}}, "the logit_bias of token 1 must be"),
        ({"logit_bias": {10: 1}}, "a token of logit_bias must be an integer from 0 to 9"),
        ({"suppress_tokens": "12"}, "suppress_tokens must be a list"),
        ({"suppress_tokens": [-1]}, "a token of suppress_tokens"),
        ({"suppress_tokens": range(10)}, "all 10 tokens are suppressed"),
    ],
    ids=str,
)
def test_a_bad_request_is_named(settings, message):
    with pytest.raises(RequestError, match=message):
        SamplingOptions(**settings).resolve(10)


def test_a_long_list_of_bad_tokens_is_refused_quickly(read):
    began = time.process_time()
    with pytest.raises(CheckpointError, match=r"suppress_tokens\.0"):
        read({"suppress_tokens": [-1] * 100_000})
    assert time.process_time() - began < 1
