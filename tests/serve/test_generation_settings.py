"""In `serve` and `chat`, a sampling setting that is left out comes from generation_config.json."""

import json

import pytest
from builds import invoke
from checkpoints import copy_with
from runners import split_options
from servers import HELLO, serving
from tokenizer_files import add_tokenizer

import kogen
from kogen.serve.apis.request import MAX_LISTED_TOKENS
from kogen.serve.local import LocalBackend

pytestmark = pytest.mark.usefixtures("few_blocks")
CHECKPOINT = {"do_sample": True, "temperature": 3.0, "top_k": 1, "repetition_penalty": 0.2}


def with_settings(source, target, **settings):
    folder = add_tokenizer(copy_with(source, target / "m"))
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    return with_settings(tiny("llama"), tmp_path_factory.mktemp("settings"), **CHECKPOINT)


@pytest.fixture(scope="module")
def engine(folder, device):
    with kogen.load(folder, device=device, generation_config=False) as engine:
        yield engine


@pytest.fixture(scope="module")
def site(folder, device):
    with serving(LocalBackend.load(*split_options(str(folder), device=device))) as site:
        yield site


def served(site, **settings):
    body = {"messages": HELLO, "max_tokens": 5, "return_token_ids": True, **settings}
    return site.fetch("/v1/chat/completions", body)[1]["choices"][0]["token_ids"]


def test_requests_that_set_nothing_get_one_reply(site, engine):
    expected = engine.generate(HELLO, 5, repetition_penalty=0.2).token_ids
    assert [served(site) for _ in range(3)] == [expected] * 3
    assert expected != engine.generate(HELLO, 5).token_ids


def test_a_request_overrides_only_what_it_sets(site, engine):
    expected = engine.generate(HELLO, 5, 3.0, repetition_penalty=0.2, seed=1).token_ids
    assert served(site, top_k=-1, seed=1) == expected
    own = {"repetition_penalty": 1.0, "min_p": 0.3, "frequency_penalty": 1.5, "presence_penalty": 1, "seed": 2}
    expected = engine.generate(HELLO, 5, 0.5, logit_bias={65: 4, 66: 9}, suppress_tokens=[66], **own).token_ids
    assert (
        served(site, temperature=0.5, top_k=0, logit_bias={"65": 4, "66": 9}, suppress_tokens=[66], **own) == expected
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"logit_bias": {"x": 1}}, "logit_bias"),
        ({"logit_bias": {"257": 1}}, "from 0 to 256"),
        ({"logit_bias": dict.fromkeys(map(str, range(MAX_LISTED_TOKENS + 1)), "x")}, "the limit is 16,384"),
        ({"suppress_tokens": list(range(257))}, "all 257 tokens are suppressed"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
    ],
)
def test_bad_settings_are_refused(site, settings, message):
    status, body = site.fetch("/v1/chat/completions", {"messages": HELLO, **settings})
    assert status == 400 and message in body["error"]["message"]


def test_chat_samples_as_the_checkpoint_says_and_run_stays_greedy(tiny, engine, device, tmp_path):
    folder = with_settings(tiny("llama"), tmp_path, do_sample=True, temperature=3.0, top_k=9)
    flags = ("--max-tokens", 5, "--seed", 1, "--device", device)
    sampled, greedy = engine.generate(HELLO, 5, 3.0, top_k=9, seed=1).text, engine.generate(HELLO, 5).text
    chat = invoke("chat", folder, *flags, input="Hi\n")
    assert chat.stdout_bytes.decode() == sampled + "\n" != greedy + "\n" and "greedy" not in chat.stderr
    assert "do nothing to a greedy reply" in invoke("chat", folder, *flags, "--no-generation-config", input="").stderr
    assert invoke("run", folder, "Hi", "--chat", *flags).stdout_bytes.decode() == greedy + "\n"


def test_the_checkpoints_stop_strings_end_a_reply(tiny, device, tmp_path):
    with kogen.load(with_settings(tiny("llama"), tmp_path, stop_strings=["AA"]), device=device) as engine:
        reply = engine.generate("x", 5, logit_bias={engine._tokenizer.encode("A")[-1]: 100})
    assert (reply.text, len(reply.token_ids), reply.finish_reason) == ("", 2, "stop")


def test_an_unsupported_setting_is_refused_before_the_load(tiny, tmp_path):
    folder = with_settings(tiny("llama"), tmp_path, no_repeat_ngram_size=2)
    assert "--no-generation-config" in invoke("run", folder, "Hi", "--device", "sim").stderr
    assert invoke("run", folder, "Hi", "--device", "sim", "--max-tokens", 1, "--no-generation-config").exit_code == 0
