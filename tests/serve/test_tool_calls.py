"""Finding calls in replies, and showing tools to templates."""

import json
from contextlib import closing

import pytest
from checkpoints import copy_with
from hypothesis import given
from hypothesis import strategies as st
from servers import HELLO
from tokenizer_files import add_tokenizer
from tokenizers import Tokenizer as Backend

from kogen.models.source import open_model
from kogen.serve.backend import Ask, Chat
from kogen.serve.prompts import Prompts
from kogen.serve.refusals import ApiError
from kogen.serve.tools import FORMATS, CallReader, find_format
from kogen.text.tokenizer import Tokenizer

F = '{"name": "f", "arguments": {"a": 1}}'
THOUGHT = f"<think>Perhaps <tool_call>{F}</tool_call>?</think>"


def read(form, pieces):
    reader = CallReader(FORMATS[form], {"f"})
    sent = "".join(map(reader.push, pieces))
    rest, calls = reader.finish()
    return sent + rest, [json.loads(call.arguments) for call in calls]


@pytest.mark.parametrize(
    ("form", "reply", "text", "calls"),
    [
        ("Qwen", f"So:\n<tool_call>\n{F}\n</tool_call>\nDone.", "So:\nDone.", [{"a": 1}]),
        ("Qwen", f"<tool_call>{F}", "", [{"a": 1}]),
        ("Qwen", '<tool_call>{"name":"f","arguments":{"a":"</tool_call>"}}</tool_call>', "", [{"a": "</tool_call>"}]),
        ("Qwen", r'<tool_call>{"name": "f", "arguments": "{\"a\": 2}"}</tool_call>', "", [{"a": 2}]),
        ("Granite", f"<|tool_call|>[{F}, {F}]", "", [{"a": 1}] * 2),
        ("Granite", '<tool_call>[{"arguments": {"city": "Oslo"}, "name": "f"}]', "", [{"city": "Oslo"}]),
        ("Qwen", f"{THOUGHT}\n<tool_call>{F}", THOUGHT, [{"a": 1}]),
        ("Mistral", '[TOOL_CALLS] [{"name": "f"}]', "", [{}]),
        ("Llama 3", f' {{"name": "f", "parameters": {{}}}}; {F}', "", [{}, {"a": 1}]),
        ("Llama 3", f"<|python_tag|>{F}", "", [{"a": 1}]),
    ],
)
def test_calls(form, reply, text, calls):
    assert read(form, [reply]) == read(form, reply) == (text, calls)


@pytest.mark.parametrize(
    ("form", "reply"),
    [
        ("Qwen", "a <tool_ and <tool_cal"),
        ("Qwen", 'a <tool_call>{"name": "f", "argu'),
        ("Qwen", '<tool_call>{"name": "g"}</tool_call> '),
        ("Qwen", '<tool_call>{"name": "f", "arguments": {"a": NaN}}'),
        ("Qwen", '<tool_call>{"name": "f", "args": {"a": 1}}'),
        ("Qwen", '<tool_call>{"name": "f", "arguments": null}'),
        ("Qwen", r'<tool_call>{"name": "f", "arguments": {"a": "\ud83d"}}'),
        ("Qwen", '<tool_call>{"name": "f", "arguments": ' + '{"a":' * 65 + "1" + "}" * 66),
        ("Qwen", f"{THOUGHT} No."),
        ("Qwen", THOUGHT.removesuffix("</think>")),
        ("Granite", "<|tool_call|>[]"),
        ("Granite", "<|tool_call|>" + "[" * 5000),
        ("Llama 3", '{"name": "Ada"}'),
        ("Llama 3", f"As in {F}"),
    ],
    ids=lambda value: value[:30],
)
def test_what_is_no_call_stays_text(form, reply):
    assert read(form, [reply]) == read(form, reply) == (reply, [])


@pytest.mark.parametrize("form", FORMATS)
@given(data=st.data())
def test_the_split_makes_no_difference(form, data):
    marks = [*FORMATS[form].openings, FORMATS[form].openings[0][:3], FORMATS[form].closing, "<think>", "</think>"]
    parts = data.draw(st.lists(st.sampled_from([*marks, F, f"[{F}]", " ", "a"]), max_size=7))
    assert read(form, parts) == read(form, "".join(parts)) == read(form, ["".join(parts)])


@pytest.mark.parametrize(("opening", "calls"), [("<think>\n", 0), ("", 1)])
def test_a_thought_that_the_prompt_opens(tiny, tmp_path, opening, calls):
    folder = add_tokenizer(copy_with(tiny("llama"), tmp_path / "m"), "<tool_call>{{ tools }}" + opening)
    with closing(Prompts(open_model(folder, None, weights=False), Tokenizer(folder), 200)) as prompts:
        _, reader = prompts.prepare(Ask(Chat(HELLO, [{"function": {"name": "f"}}])))
    reader.push(THOUGHT.removeprefix("<think>"))
    assert len(reader.finish()[1]) == calls


def test_another_syntax_behind_a_known_opening_is_not_taken_for_it():
    assert find_format("<tool_call>{}") is FORMATS["Qwen"] and find_format("<tool_call><function=f>") is None


def test_special_marks_are_read_and_earlier_calls_are_not_dropped(tiny, tmp_path):
    template = "<|tool_call|>{{ tools[0].function.name if tools }}{% for m in messages %};{{ m.content }}{% endfor %}"
    folder = add_tokenizer(copy_with(tiny("llama"), tmp_path / "m", vocab_size=258), template)
    backend = Backend.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens(["<|tool_call|>"])
    backend.save(str(folder / "tokenizer.json"))
    tokenizer, tools = Tokenizer(folder), [{"function": {"name": name}} for name in ("f", "unshown")]
    called = {"role": "assistant", "content": "", "tool_calls": [{"function": json.loads(F)}]}
    with closing(Prompts(open_model(folder, None, weights=False), tokenizer, 200)) as prompts:
        writer, _ = prompts.prepare(Ask(Chat([*HELLO, called], tools[:1])))
        with pytest.raises(ApiError, match="does not show tools"):
            prompts.prepare(Ask(Chat(HELLO, tools)))
    assert writer.job.tokens == tokenizer.encode(f"<|tool_call|>f;Hi;<|tool_call|>[{F}]", add_special_tokens=False)
    assert tokenizer.decoder_showing(["<|tool_call|>"])(tokenizer.encode("<|tool_call|>[")) == "<|tool_call|>["
