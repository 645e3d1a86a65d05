"""Tokenizers, chat templates, streamed text and stop strings."""

import json

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizer_files import BOS, add_tokenizer
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers

import kogen
from kogen.engine.jobs import Job
from kogen.engine.replies import Reply
from kogen.engine.writer import Writer
from kogen.runtime.batch import Made
from kogen.runtime.launcher import Sampling
from kogen.text.chats import Conversation
from kogen.text.formats import ReplyFormat
from kogen.text.streaming import Detokenizer, StopFilter
from kogen.text.tokenizer import Tokenizer

MESSAGES = [{"role": "user", "content": "café?"}, {"role": "assistant", "content": "oui"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return add_tokenizer(tmp_path_factory.mktemp("tokenizer"))


def streamed(decode, ids):
    decoder = Detokenizer(decode)
    return [*map(decoder.push, ids), decoder.rest()]


def test_ids_equal_those_of_transformers_with_one_bos(folder):
    ours, theirs = Tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)
    chat = ours.encode_chat(Conversation(MESSAGES)).token_ids
    assert chat == theirs.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert chat.count(BOS) == 1
    assert ours.encode("a long prompt") == theirs("a long prompt")["input_ids"]


@pytest.mark.parametrize(
    ("template", "error", "message"),
    [
        (None, kogen.RequestError, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", kogen.RequestError, "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", kogen.RequestError, "unsafe"),
        ([{"name": "tools", "template": "a"}], kogen.RequestError, "no chat template named default, only tools"),
        pytest.param("{{" + "(" * 999 + "1" + ")" * 999 + "}}", kogen.CheckpointError, "too deeply", id="nested"),
        ("\n{% if %}", kogen.CheckpointError, "line 2"),
    ],
)
def test_faulty_templates(tmp_path, template, error, message):
    with pytest.raises(error, match=message):
        Tokenizer(add_tokenizer(tmp_path, template)).encode_chat(Conversation(MESSAGES))


def test_a_tokenizer_that_names_an_absent_token(tmp_path):
    settings = json.loads((add_tokenizer(tmp_path) / "tokenizer.json").read_text())
    settings["post_processor"]["special_tokens"] = {}
    (tmp_path / "tokenizer.json").write_text(json.dumps(settings))
    with pytest.raises(kogen.CheckpointError, match=r"tokenizer\.json: not a valid tokenizer"):
        Tokenizer(tmp_path).encode("hi")


def test_a_character_split_over_tokens_comes_out_whole(folder):
    tokenizer = Tokenizer(folder)
    assert streamed(tokenizer.decode, tokenizer.encode("é€", add_special_tokens=False)) == ["", "é", "", "", "€", ""]


@given(ids=st.lists(st.integers(0, BOS), max_size=30))
def test_pieces_join_to_a_one_shot_decode(folder, ids):
    decode = Tokenizer(folder).decode
    assert "".join(streamed(decode, ids)) == decode(ids)


@given(st.lists(st.integers(0, 3), max_size=12))
def test_pieces_keep_the_spaces_that_a_decoder_strips_at_the_start(ids):
    backend = Backend(models.WordLevel({"▁a": 0, "b": 1, "▁": 2, "<s>": 3}, "<s>"))
    backend.add_special_tokens(["<s>"])
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)])
    assert "".join(streamed(backend.decode, ids)) == backend.decode(ids)


def written(tokenizer, prompt, reply, chat, stops=()):
    prompt, reply = (tokenizer.encode(text, add_special_tokens=False) for text in (prompt, reply))
    writer = Writer(Job(prompt, len(prompt + reply), Sampling(), ()), tokenizer, stops, ReplyFormat() if chat else None)
    writer.job.extend(list(map(Made, reply)))
    return Reply.of(list(writer.pieces())).text


@pytest.fixture(scope="module")
def sentence_pieces(tmp_path_factory):
    """As Llama 2's and Mistral's: a word brings its space, and other characters are bytes."""
    pieces = ["<s>", "▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Backend(models.BPE({piece: n for n, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True))
    backend.add_special_tokens(["<s>"])
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    folder = tmp_path_factory.mktemp("pieces")
    backend.save(str(folder / "tokenizer.json"))
    return Tokenizer(folder)


@given(prompt=st.text("a 東🙂", max_size=4), reply=st.text("a 東", min_size=1, max_size=4))
def test_a_prompt_and_its_continuation_join_with_every_space(sentence_pieces, prompt, reply):
    assert written(sentence_pieces, f"<s>a{prompt}", reply, chat=False) == reply


def test_the_first_space_is_no_part_of_a_chats_reply_and_may_be_part_of_a_stop(sentence_pieces):
    assert written(sentence_pieces, "a", " a a", chat=True) == "a a"
    assert written(sentence_pieces, "a", " a a", chat=False, stops=[" a"]) == ""


def test_a_special_token_can_be_a_stop_string(folder):
    assert [written(Tokenizer(folder), "a", "b<s>c", True, stops) for stops in (["<s>"], ["d"])] == ["b", "bc"]


@pytest.mark.parametrize(("second", "shown", "stopped"), [("b", "", True), ("c", "ac", False)])
def test_a_stop_string_across_tokens(second, shown, stopped):
    text = StopFilter(["ab"])
    assert (text.push("a"), text.push(second), text.stopped) == ("", shown, stopped)


@given(st.lists(st.text("ab", max_size=3), max_size=8), st.text("ab", min_size=1, max_size=4))
def test_text_is_cut_at_the_first_stop_however_it_is_split(pieces, stop):
    text = StopFilter([stop])
    shown = "".join(text.push(piece) for piece in pieces if not text.stopped)
    assert shown + text.held == "".join(pieces).partition(stop)[0]
