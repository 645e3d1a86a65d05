"""Chat templates and the tokenizer's settings, through the engine and the commands."""

import json
import pickle

import pytest
from builds import invoke
from checkpoints import copy_with
from runners import split_options
from servers import serving
from tokenizer_files import TEMPLATE, add_tokenizer

import kogen
from kogen.serve.local import LocalBackend
from kogen.text.files import read_chat_template
from kogen.text.tokenizer import Tokenizer

pytestmark = pytest.mark.usefixtures("few_blocks")
HI = [{"role": "user", "content": "hi"}]


@pytest.fixture
def folder(tiny, tmp_path):
    return add_tokenizer(copy_with(tiny("llama"), tmp_path / "m"), None)


def test_a_given_template_serves_the_engine_the_commands_and_the_server(folder):
    (folder / "own.jinja").write_text(TEMPLATE)
    with kogen.load(folder, device="sim", chat_template=TEMPLATE) as engine:
        reply = engine.generate(HI, 4)
        assert reply.token_ids == engine.generate("u:hi;a:", 4).token_ids
    flags = ("--chat-template", folder / "own.jinja", "--max-tokens", 4, "--device", "sim")
    assert invoke("run", folder, "hi", "--chat", *flags).stdout_bytes.decode() == reply.text + "\n"
    assert invoke("chat", folder, *flags, input="hi\n").stdout_bytes.decode() == reply.text + "\n"
    sent = pickle.dumps(split_options(folder, device="sim", chat_template=read_chat_template(folder / "own.jinja")))
    (folder / "own.jinja").unlink()  # A replica gets these options, and may lack the file.
    with serving(LocalBackend.load(*pickle.loads(sent))) as site:
        assert site.chat(HI, max_tokens=4, temperature=0).choices[0].message.content == reply.text


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% for _ in range(99999) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}", "limit of 0.7 s"),
        ("\n{% if %}", "own.jinja: chat template, line 2"),
    ],
)
def test_a_faulty_template_ends_run_before_the_weights_load(folder, monkeypatch, template, message):
    monkeypatch.setattr("kogen.engine.loading.ModelMemory", None)
    (folder / "own.jinja").write_text(template)
    result = invoke("run", folder, "hi", "--chat", "--chat-template", folder / "own.jinja", "--device", "sim")
    assert result.exit_code == 1 and message in result.stderr


def test_the_kernel_stops_at_the_tokenizers_end_token(folder):
    with kogen.load(folder, device="sim") as engine:
        whole = engine.generate("hi", 30, 2.0, seed=1).token_ids
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    pieces = {number: piece for piece, number in vocabulary.items()}
    end = next(token for token in whole[2:] if token not in Tokenizer(folder).encode("hi"))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps({**settings, "eos_token": pieces[end]}))
    with kogen.load(folder, device="sim") as engine:
        reply = engine.generate("hi", 30, 2.0, seed=1)
    assert (reply.token_ids, reply.finish_reason) == (whole[: whole.index(end) + 1], "stop")
