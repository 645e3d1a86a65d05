"""Reasoning and tools through the Python API and the commands, on a stand-in for the kernel."""

import json
from contextlib import closing, nullcontext

import pytest
from builds import invoke
from checkpoints import copy_with
from replies import tokenizer_for
from servers import Speaker
from tokenizer_files import BOS, add_tokenizer

import kogen
from kogen.engine.launches import Kernels
from kogen.engine.runner import Runner
from kogen.models.source import open_model
from kogen.text.formats import HARMONY_ANALYSIS, HARMONY_FINAL, ReplyFormat
from kogen.text.parsing.reader import ReplyReader
from kogen.text.tokenizer import Tokenizer

TEMPLATE = (
    "{{ mood }}{% for m in messages %}{{ m.role }}:"
    "{{ '<think>' ~ m.reasoning_content ~ '</think>' if m.reasoning_content }}{{ m.content }};{% endfor %}"
    "{{ 'assistant:' ~ ('' if enable_thinking is false else '<think>') if add_generation_prompt }}"
)
HI, TOOLS = [{"role": "user", "content": "Hi"}], [{"name": "weather"}]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "東京"}}\n</tool_call>'


@pytest.fixture(scope="module")
def engine(tiny, tmp_path_factory):
    folder = add_tokenizer(copy_with(tiny("llama"), tmp_path_factory.mktemp("m") / "m", eos_token_id=BOS), TEMPLATE)
    kernel = Speaker(folder, 2)
    with kogen.Engine(
        open_model(folder, None, weights=True), Runner(Kernels(kernel, kernel)), Tokenizer(folder)
    ) as made:
        made.kernel, made.folder = kernel, folder
        yield made


def test_a_tool_loop(engine):
    engine.kernel.say(f"Hm. STOP</think>\nSo.\n{CALL}", rate=1e5)
    pieces = list(engine.stream(HI, 200, tools=TOOLS, stop="STOP"))
    reply = engine.generate(HI, 200, tools=TOOLS, stop="STOP")
    assert reply == kogen.Reply.of(pieces) == engine.generate_batch([HI], 200, tools=TOOLS, stop="STOP")[0]
    assert (
        (reply.text, reply.reasoning) == ("So.", "Hm. STOP") == ("".join(pieces), "".join(p.reasoning for p in pieces))
    )
    assert reply.tool_calls == [kogen.ToolCall("weather", {"city": "東京"})]
    assert sum(piece.in_reasoning for piece in pieces) == len("Hm. STOP</think>\n")
    assert sum(isinstance(delta, kogen.CallArguments) for piece in pieces for delta in piece.deltas) > 10

    engine.kernel.say("</think>Rain. STOP here", rate=1e5)
    *_, last = engine.stream([*HI, reply.message, {"role": "tool", "content": "wet"}], 200, tools=TOOLS, stop="STOP")
    assert (last.finish_reason, last.stop_string) == ("stop", "STOP")
    assert f"assistant:<think>Hm. STOP</think>So.{CALL};user:<tool_response>\nwet\n" in engine.kernel.prompts[0]


def test_settings_reach_the_template_and_a_message_is_continued(engine):
    engine.kernel.say(" is", rate=1e5)
    assert engine.generate(HI, reasoning_effort="none", chat_template_kwargs={"mood": "calm;"}).text == " is"
    assert engine.generate([*HI, {"role": "assistant", "content": "It"}], continue_final_message=True).text == " is"
    opened = [*HI, {"role": "assistant", "content": "<think>It"}]
    assert engine.generate(opened, continue_final_message=True).reasoning == " is"
    assert engine.kernel.prompts == [
        f"{m}user:Hi;assistant:{e}" for m, e in (("calm;", ""), ("", "It"), ("", "<think>It"))
    ]


def test_no_tool_is_offered_or_read_if_none_is_the_choice(engine):
    engine.kernel.say(f"</think>{CALL}", rate=1e5)
    assert engine.generate(HI, 200, tools=TOOLS, tool_choice="none").text == CALL
    assert "weather" not in engine.kernel.prompts[0]


@pytest.mark.parametrize(
    ("form", "before"),
    [
        (ReplyFormat("reasoning"), "\nHm.</think>\n\n"),
        (ReplyFormat("undecided", HARMONY_ANALYSIS), f"Hm.{HARMONY_ANALYSIS.closing}{HARMONY_FINAL}"),
    ],
    ids=["think", "harmony"],
)
def test_the_tokens_outside_the_reasoning_are_those_of_the_answer(tmp_path, form, before):
    tokenizer = tokenizer_for(tmp_path, f"<think>{HARMONY_ANALYSIS.opening}{before}")
    before = form.reasoning.opening + before if form.harmony else before
    with closing(tokenizer):
        reader, kept = ReplyReader(tokenizer, [], form, []), []
        for token in tokenizer.encode(f"{before}東 is", add_special_tokens=False):
            reader.push(token)
            kept += [] if reader.in_reasoning else [token]
        assert tokenizer.decode(kept) == "東 is"


def test_the_reply_to_a_plain_prompt_is_not_split(engine):
    engine.kernel.say("<think>a</think>b", rate=1e5)
    assert engine.generate("Hi").text == "<think>a</think>b"


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([{"role": "user"}], {}, 'needs a "role" and a "content"'),
        ([{"role": "user", "content": None}], {}, '"content" of a chat message must be text'),
        ("Hi", {"tools": TOOLS}, "tools needs a prompt of chat messages"),
        (HI, {"tools": TOOLS[0]}, "tools must be a list"),
        (HI, {"tools": [print]}, r'tools\[0\] must be a mapping with a "name"'),
        (HI, {"tools": [{"name": "f", "parameters": '{"type": "object"}'}]}, '"parameters" of .* a mapping, not str'),
        (HI, {"reasoning_effort": "lots"}, "must be one of none, minimal"),
        (HI, {"chat_template_kwargs": {"moody": 1}}, "has no setting 'moody'"),
        (HI, {"chat_template_kwargs": ["mood"]}, "must be a mapping"),
        (HI, {"continue_final_message": True}, "only an assistant's message"),
        ([*HI, {"role": "assistant", "tool_calls": [{}]}], {}, 'needs a "function"'),
        ([*HI, {"role": "assistant", "content": "", "reasoning": 1}], {}, "reasoning of a chat message must be text"),
    ],
)
def test_bad_options_are_refused(engine, prompt, options, message):
    with pytest.raises(kogen.RequestError, match=message):
        engine.generate(prompt, **options)


def test_the_commands_keep_reasoning_out_of_standard_output(engine, monkeypatch):
    monkeypatch.setattr("kogen.cli.generate.open_engine", lambda *given: nullcontext(engine))
    engine.kernel.say("Hm.</think>Yes", rate=1e5)
    result = invoke("chat", engine.folder, input="Hi\nAnd?\n")
    assert result.stdout == "Yes\nYes\n" and result.stderr.count("Hm.\n\n") == 2
    assert engine.kernel.prompts[1] == "user:Hi;assistant:<think>Hm.</think>Yes;user:And?;assistant:<think>"
    printed = json.loads(invoke("run", engine.folder, "Hi", "--chat", "--json").stdout)
    assert (printed["text"], printed["reasoning"]) == ("Yes", "Hm.")
    assert "still reasoning" in invoke("run", engine.folder, "Hi", "--chat", "--max-tokens", 2).stderr
    invoke("run", engine.folder, "Hi", "--chat", "--reasoning-effort", "none")
    assert engine.kernel.prompts[-1] == "user:Hi;assistant:"
    assert "needs --chat" in invoke("run", engine.folder, "Hi", "--reasoning-effort", "low").stderr
