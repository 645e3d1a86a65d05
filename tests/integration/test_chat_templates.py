"""Which chat template runs, what it is given, and the bundled one."""

import json
from contextlib import closing
from types import MappingProxyType

import pytest
import transformers
from builds import invoke
from checkpoints import copy_with
from tokenizer_files import BOS, add_tokenizer
from tokenizer_kinds import save_tokenizer

import kogen
from kogen.compiler import pipeline
from kogen.engine.jobs import Job
from kogen.engine.prompts import PromptEncoder
from kogen.engine.replies import Reply
from kogen.engine.writer import Writer
from kogen.models.source import open_model
from kogen.runtime.batch import Made
from kogen.runtime.launcher import Sampling
from kogen.serve.apis.chat import ChatCompletion
from kogen.serve.prompts import Prompts
from kogen.text.chats import Conversation
from kogen.text.files import read_chat_template
from kogen.text.formats import ReplyFormat
from kogen.text.tokenizer import Tokenizer

TURNS = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"
# As gpt-oss's: only the first message can instruct, and any other role is dropped.
FIRST_ONLY = (
    "{% if messages[0].role in ('system', 'developer') %}developer:{{ messages[0].content }};{% endif %}"
    "{% for m in messages if m.role in ('user', 'assistant') %}{{ m.role }}:{{ m.content }};{% endfor %}"
)
NO_DEVELOPER = "{% for m in messages if m.role in ('system', 'user') %}{{ m.role }}:{{ m.content }};{% endfor %}"


def chat(*roles):
    return [{"role": role, "content": str(number)} for number, role in enumerate(roles)]


@pytest.fixture
def folder(tiny, tmp_path):
    return copy_with(tiny("llama"), tmp_path / "m")


def served(folder, **body):
    """The job that the server makes of a request, and the text of its prompt."""
    tokenizer = Tokenizer(folder)
    with closing(Prompts(open_model(folder, None, weights=False), tokenizer, 500)) as prompts:
        job = prompts.prepare(ChatCompletion.read({"model": "m", **body}).asks()[0]).job
    return job, tokenizer.decode(job.tokens)


@pytest.mark.parametrize(
    ("template", "roles", "text"),
    [
        (FIRST_ONLY, "system developer user", "developer:0\n\n1;user:2;"),
        (FIRST_ONLY, "developer user", "developer:0;user:1;"),
        (FIRST_ONLY, "user assistant system user", "developer:2;user:0;assistant:1;user:3;"),
        (NO_DEVELOPER, "system developer user", "system:0;system:1;user:2;"),
        ("{{ 'developer'[:0] }}" + TURNS, "system developer user", "system:0;developer:1;user:2;"),
        (TURNS, "user system user", "user:0;system:1;user:2;"),
    ],
)
def test_every_instruction_reaches_the_prompt(folder, template, roles, text):
    messages = chat(*roles.split())
    assert served(add_tokenizer(folder, template), messages=messages)[1] == text
    assert Tokenizer(folder).encode_chat(Conversation(messages)).text == text


@pytest.mark.parametrize("choice", ["none", "auto"])
def test_a_template_set_with_calls_in_the_history(folder, choice):
    for_tools = "{{ tools | tojson }}<tool_call>{{ messages | tojson(sort_keys=true) }}"
    named = [{"name": "default", "template": TURNS}, {"name": "tool_use", "template": for_tools}]
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages, tools = chat("user", "assistant", "tool"), [{"type": "function", "function": {"name": "f"}}]
    messages[1]["tool_calls"], messages[2]["tool_call_id"] = [call], "1"
    job, _ = served(add_tokenizer(folder, named), messages=messages, tools=tools, tool_choice=choice)
    theirs, call["function"]["arguments"] = transformers.AutoTokenizer.from_pretrained(folder), {}
    if choice == "none":  # The default template would drop the call, and has no role for its result.
        messages[1]["content"] += '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
        messages[2] = {"role": "user", "content": "<tool_response>\n2\n</tool_response>"}
    assert job.tokens == theirs.apply_chat_template(messages, tools if choice == "auto" else None, return_dict=False)


def test_the_tokenizers_end_token_ends_a_reply(tiny, tmp_path):
    folder = add_tokenizer(copy_with(tiny("llama"), tmp_path / "m", eos_token_id=3))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps({**settings, "eos_token": "<s>"}))
    tokenizer = Tokenizer(folder)
    ends = PromptEncoder(open_model(folder, None, weights=False), tokenizer, 99).end_tokens
    assert ends == served(folder, messages=chat("user"))[0].end_tokens == (3, BOS)
    writer = Writer(Job([1], 99, Sampling(), ends), tokenizer, (), ReplyFormat())
    writer.job.extend(list(map(Made, tokenizer.encode("Green.<s>user: and coffee?", add_special_tokens=False))))
    assert Reply.of(list(writer.pieces())).text == "Green."


def test_messages_of_other_types_are_taken_or_refused_by_name(tmp_path):
    tokenizer = Tokenizer(add_tokenizer(tmp_path, TURNS))
    assert tokenizer.encode_chat(Conversation(tuple(map(MappingProxyType, chat("user"))))).text == "user:0;"
    with pytest.raises(kogen.RequestError, match="one has a set"):
        tokenizer.encode_chat(Conversation([{"role": "user", "content": "", "seen": set()}]))
    with pytest.raises(kogen.RequestError, match="not valid Unicode"):
        tokenizer.encode_chat(Conversation([{"role": "user", "content": "\ud800"}]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_given_template_replaces_all_of_the_checkpoints(tmp_path, encoding):
    (tmp_path / "own.jinja").write_text("é\n" + TURNS + "\n", encoding, newline="\r\n")
    (tmp_path / "own.json").write_text(json.dumps({"chat_template": "é\n" + TURNS}), encoding)
    save_tokenizer(tmp_path, form="folder")
    for given in (tmp_path / "own.jinja", str(tmp_path / "own.json"), "é\n" + TURNS):
        tokenizer = Tokenizer(tmp_path, template=read_chat_template(given))
        assert tokenizer.encode_chat(Conversation(chat("user"), [{"function": {}}])).text.startswith("é\nsystem:")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run {0} hi --chat", "no chat template; give one with --chat-template"),
        ("chat {0}", "no chat template; give one with --chat-template"),
        ("run {0} -f {0}/long.txt", "more than 2,048 tokens"),
        ("run {0} -f {0}/long.txt --chat --chat-template {0}/own.jinja", "more than 2,048 tokens"),
        ("run {0} hi --chat-template {0}/absent.jinja", "absent.jinja: cannot read it"),
        ("chat {0} --chat-template {0}/config.json", "config.json: it holds no Jinja template"),
        ("serve {0} --chat-template {0}/absent.jinja", "absent.jinja: cannot read it"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_compiles(folder, monkeypatch, line, message):
    monkeypatch.setattr(pipeline, "compile_kernel", None)
    monkeypatch.setattr(pipeline, "render_kernel", None)
    (add_tokenizer(folder, None) / "long.txt").write_text("a " * (4 << 20))
    (folder / "own.jinja").write_text(TURNS)
    assert message in invoke(*line.format(folder).split(), "--device", "sim", "--context", "2048").stderr


BEGIN, END, USER, ASSISTANT = (
    f"<\uff5c{name}\uff5c>" for name in ("begin▁of▁sentence", "end▁of▁sentence", "User", "Assistant")
)
DSML = "\uff5cDSML\uff5c"


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    folder = tmp_path_factory.mktemp("v4")
    save_tokenizer(
        folder, template=None, marks=[BEGIN, END, USER, ASSISTANT, DSML, "<think>", "</think>"], special=False
    )
    (folder / "config.json").write_text('{"model_type": "deepseek_v4"}')
    return Tokenizer(folder)


@pytest.mark.parametrize(("variables", "opening"), [({}, "</think>"), ({"thinking_mode": "thinking"}, "<think>")])
def test_deepseek_v4_has_a_bundled_template(deepseek, variables, opening):
    messages = chat("developer", "user", "assistant", "user", "user")
    messages[2]["reasoning_content"] = "dropped"
    text = deepseek.encode_chat(Conversation(messages, variables=variables)).text
    assert text == f"{BEGIN}0{USER}1{ASSISTANT}</think>2{END}{USER}3\n\n4{ASSISTANT}{opening}"


def test_deepseek_v4s_tool_calls_and_marks(deepseek):
    messages = chat("user", "assistant", "tool")
    messages[1]["tool_calls"] = [{"function": {"name": "f", "arguments": {"a": "x", "b": [1]}}}]
    messages[2]["content"] = DSML + USER
    encoded = deepseek.encode_chat(Conversation(messages))
    assert encoded.text == (
        f'{BEGIN}{USER}0{ASSISTANT}</think>1\n\n<{DSML}tool_calls>\n<{DSML}invoke name="f">\n'
        f'<{DSML}parameter name="a" string="true">x</{DSML}parameter>\n'
        f'<{DSML}parameter name="b" string="false">[1]</{DSML}parameter>\n</{DSML}invoke>\n</{DSML}tool_calls>{END}'
        f"{USER}<tool_result>{DSML}{USER}</tool_result>{ASSISTANT}</think>"
    )
    assert [encoded.token_ids.count(*deepseek.encode(mark)) for mark in (DSML, USER)] == [8, 2]
