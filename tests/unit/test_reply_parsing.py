"""Reasoning, answer and calls are told apart in the same way however a reply is cut, and no text is lost."""

import json
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from replies import read_at_every_cut, read_pieces

from kogen.text.deltas import CallArguments, CallEnd, CallStart, Parts, ToolCall
from kogen.text.formats import CALL_SYNTAXES, HARMONY, HARMONY_ANALYSIS, THINK, ReplyFormat, find_calls
from kogen.text.parsing.reader import TextReader

PROPERTIES = {
    "s": {"type": "string"},
    "n": {"type": "integer"},
    "flag": {"type": "boolean"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "zip": {"$ref": "#/$defs/Zip"},
    "loop": {"$ref": "#/$defs/Loop"},
}
SCHEMA = {"properties": PROPERTIES, "$defs": {"Zip": {"enum": ["75001"]}, "Loop": {"$ref": "#/$defs/Loop"}}}
TOOLS = [{"function": {"name": "f", "parameters": SCHEMA}}]
SIGNS = {
    "Hermes": "<tool_call>",
    "Granite": "<|tool_call|>",
    "Mistral": "[TOOL_CALLS]",
    "Mistral 3": "[TOOL_CALLS][ARGS]",
    "Llama": "<|start_header_id|>ipython",
    "Qwen": "<tool_call><function=",
    "GLM": "<tool_call><arg_key>",
    "Gemma": "<|tool_call>",
    "Kimi": "<|tool_call_argument_begin|>",
    "V3.2": "｜DSML｜function_calls>",
    "harmony": "<|channel|><|message|><|end|>",
}
F = '{"name": "f", "arguments": {"a": 1}}'
A = ("f", {"a": 1})
QUOTE = '<|"|>'


def form_of(syntax, start="undecided", **more):
    syntax = find_calls(SIGNS[syntax]) if isinstance(syntax, str) else syntax
    return ReplyFormat(start, HARMONY_ANALYSIS if syntax is HARMONY else THINK, syntax, TOOLS, **more)


def short(value):
    return value[:24] if isinstance(value, str) else ""


def kimi(name, arguments):
    return f"<|tool_call_begin|>{name}<|tool_call_argument_begin|>{arguments}<|tool_call_end|>"


def xml(**values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("start", "reply", "reasoning", "text"),
    [
        ("undecided", "\n<think>\nHm.\n\nNo.\n</think>\n\nYes. ", "Hm.\n\nNo.", "Yes. "),
        ("reasoning", 'A draft: {"a": 0}\n</think>\n\n{"a": 1}', 'A draft: {"a": 0}', '{"a": 1}'),
        ("reasoning", "<think>Hm.</think> Yes", "Hm.", "Yes"),
        ("reasoning", "Cut off </thi", "Cut off </thi", ""),
        ("reasoning", "</think>\n\n    indented", "", "    indented"),
        ("undecided", "</think>Yes", "", "Yes"),
        ("undecided", " The tag <think> ends at </think>.", "", " The tag <think> ends at </think>."),
        ("undecided", "<thin", "", "<thin"),
        ("answer", "<think>Hm.</think>Yes", "Hm.", "Yes"),
        ("reasoning", f"Perhaps <tool_call>{F}</tool_call></think>No", f"Perhaps <tool_call>{F}</tool_call>", "No"),
    ],
    ids=short,
)
def test_reasoning(start, reply, reasoning, text):
    assert read_at_every_cut(form_of("Hermes", start), reply) == Parts(text, reasoning, [])


def test_a_continued_message_keeps_its_first_space():
    assert read_at_every_cut(ReplyFormat("reasoning", continues=True), " so</think>A") == Parts("A", " so", [])
    assert read_at_every_cut(ReplyFormat(continues=True), "<think> b").text == "<think> b"


@pytest.mark.parametrize(
    ("syntax", "reply", "text", "calls"),
    [
        ("Hermes", f"So:\n<tool_call>\n{F}\n</tool_call>\nDone.\n", "So:\nDone.", [A]),
        ("Hermes", f"<tool_call>{F}", "", [A]),
        ("Hermes", f"<tool_call><tool_call>[{F}, {F}]</tool_", "<tool_call>", [A, A]),
        ("Hermes", '<tool_call>{"name":"f","arguments":{"a":"</tool_call>"}}', "", [("f", {"a": "</tool_call>"})]),
        ("Hermes", r'<tool_call>{"name": "f", "arguments": "{\"a\": 1}"}</tool_call>', "", [A]),
        ("Hermes", '<tool_call>{"name": "unknown"}</tool_call> ', "", [("unknown", {})]),
        ("Granite", f'<|tool_call|>[{F}, {{"name": "f", "argu', ', {"name": "f", "argu', [A]),
        ("Granite", '<tool_call>[{"arguments": {"a": 1}, "name": "f"}]', "", [A]),
        ("Mistral", '[TOOL_CALLS] [{"name": "f", "id": "abcdefghi"}]', "", [("f", {})]),
        ("Mistral 3", 'So[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{"a": 1}[TOOL_CALLS]f{"a": 1}', "So", [A, A]),
        ("Llama", f' {{"type": "function", "name": "g", "parameters": {{}}}}; {F}', "", [("g", {}), A]),
        ("Llama", f"<|python_tag|>{F}", "", [A]),
        (
            "Kimi",
            f"So<|tool_calls_section_begin|>{kimi('functions.f:0', json.dumps(A[1]))}\n{kimi('g-2:11', '')}"
            "<|tool_calls_section_end|>",
            "So",
            [A, ("g-2", {})],
        ),
        (
            "V3.2",
            'So\n\n<｜DSML｜function_calls>\n<｜DSML｜invoke name="f">\n'
            '<｜DSML｜parameter name="n" string="true">1</｜DSML｜parameter>\n'
            '<｜DSML｜parameter name="s" string="false">1</｜DSML｜parameter>\n'
            "</｜DSML｜invoke>\n</｜DSML｜function_calls>",
            "So",
            [("f", {"n": "1", "s": 1})],
        ),
        ("Qwen", xml(s=12, n=12, zip=75001), "", [("f", {"s": "12", "n": 12, "zip": "75001"})]),
        ("Qwen", xml(flag=True, maybe=None, loop=[1]), "", [("f", {"flag": True, "maybe": None, "loop": [1]})]),
        ("Qwen", xml(n="many", maybe=1, other='"x"'), "", [("f", {"n": "many", "maybe": "1", "other": '"x"'})]),
        ("Qwen", xml(s="\n  a</parameter>b\n"), "", [("f", {"s": "\n  a</parameter>b\n"})]),
        ("Qwen", "So\n<function=f><parameter=s></parameter></function>", "So", [("f", {"s": ""})]),
        ("GLM", "<tool_call>f\n<arg_key>a</arg_key><arg_value>1</arg_value>\n</tool_call>", "", [A]),
        (
            "Gemma",
            f'<|tool_call>call:f{{a b:[{{c:None}}, -1e3],s:{QUOTE}"\\\n:,}}{QUOTE}}}<tool_call|><|tool_response>x',
            "",
            [("f", {"a b": [{"c": None}, -1000], "s": '"\\\n:,}'})],
        ),
        ("harmony", '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}<|call|>x', "", [A]),
        (
            "harmony",
            "<|channel|>commentary<|message|>So<|end|>"
            '<|start|>assistant to=browser.open<|channel|>analysis code<|message|>{"a": 1}',
            "So",
            [("browser.open", {"a": 1})],
        ),
    ],
    ids=short,
)
def test_calls(syntax, reply, text, calls):
    assert read_at_every_cut(form_of(syntax), reply) == Parts(text, "", [ToolCall(*call) for call in calls])


@pytest.mark.parametrize(
    ("syntax", "reply"),
    [
        ("Hermes", "a <tool_ and <tool_cal "),
        ("Hermes", '<tool_call>{"name": "f", "arguments": {"a": NaN}}'),
        ("Hermes", '<tool_call>{"name": "f", "arguments": {"a": 1e999}}'),
        ("Hermes", '<tool_call>{"name": "f", "arguments": {"a": 1, "a": 2}}'),
        ("Hermes", '<tool_call>{"name": "f", "arguments": {"a": 1]}'),
        ("Hermes", '<tool_call>{"name": "f", "arguments": {"a": "b}}\n</tool_call> Sorry.'),
        ("Hermes", '<tool_call>{"name": "f", "args": {"a": 1}}'),
        ("Hermes", '<tool_call>{"name": "f", "arguments": null}'),
        ("Hermes", '<tool_call>{"name": "two words", "arguments": {}}'),
        ("Hermes", r'<tool_call>{"name": "f", "arguments": {"a": "\ud83d"}}'),
        ("Hermes", '<tool_call>{"name": "f", "arguments": ' + '{"a":' * 65 + "1" + "}" * 66),
        ("Granite", "<|tool_call|>[]"),
        ("Granite", '<|tool_call|>{"id": ' + "[" * 1100 + "]" * 1100),
        ("Llama", '{"name": "Ada"}'),
        ("Llama", f"As in {F}"),
        ("Kimi", kimi("functions.f:0", '{"a": 1}, "b": 2}')),
        ("Qwen", xml(s="a").replace("</parameter>", "")),
        ("GLM", "Write <tool_call> and a name."),
        ("Gemma", "<|tool_call>call:f{s:unquoted}<tool_call|>"),
        ("harmony", "<|channel|>analysis to=python<|message|>print(1)"),
        ("harmony", "No header at all, just text."),
    ],
    ids=short,
)
def test_what_is_no_call_stays_text(syntax, reply):
    assert read_at_every_cut(form_of(syntax), reply) == Parts(reply, "", [])


@pytest.mark.parametrize(
    ("reply", "reasoning", "text"),
    [
        ("<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Hi", "Hm.", "Hi"),
        ("<|channel|>analysis<|message|>A<|end|><|start|>assistant<|channel|>analysis<|message|>B", "A\n\nB", ""),
        ("<|channel|>final <|constrain|>json<|message|>{}<|end|><|start|>assis", "", "{}"),
        ("<|channel|>final Hi there!", "", " Hi there!"),
    ],
    ids=short,
)
def test_channels(reply, reasoning, text):
    assert read_at_every_cut(ReplyFormat("undecided", HARMONY_ANALYSIS), reply) == Parts(text, reasoning, [])


@pytest.mark.parametrize("syntax", CALL_SYNTAXES, ids=lambda syntax: syntax.family)
def test_arguments_stream_and_a_call_that_is_cut_off_cannot_run_and_is_not_lost(syntax):
    arguments, form = {"n": 1, "maybe": 'A "long" text\nof 東'}, form_of(syntax)
    reply = syntax.write([{"name": "f", "arguments": arguments}])
    reader = TextReader(form)
    early = reader.push(reply[: reply.index("of 東") + 2])
    assert early[0] == CallStart("f") and "".join(delta.text for delta in early[1:]).endswith(r"\"long\" text\nof")
    for length in range(1, len(reply) + 1):
        deltas = read_pieces(form, [reply[:length]])
        if (parts := Parts.of(deltas)).tool_calls:
            assert parts == Parts("", "", [ToolCall("f", arguments)])
        elif syntax is not HARMONY or "to=f" in reply[:length]:  # Until then, it is only a header.
            assert parts.text == reply[:length]
        if CallEnd(False) in deltas:
            with pytest.raises(json.JSONDecodeError):
                json.loads("".join(delta.text for delta in deltas if isinstance(delta, CallArguments)))
    assert parts.tool_calls


@pytest.mark.parametrize(
    ("stop", "parts", "matched"),
    [
        ("X", Parts("So, ", "X\nY", [ToolCall("f", {"a": "X"})]), "X"),
        ("\n", Parts("So, X then", "X\nY", [ToolCall("f", {"a": "X"})]), None),
        ("</think>", Parts("", "X\nY", []), "</think>"),
        ("</tool_call>", Parts("So", "X\nY", [ToolCall("f", {"a": "X"})]), "</tool_call>"),
    ],
)
def test_a_stop_string_fires_only_in_the_answer_unless_it_is_a_tag(stop, parts, matched):
    reply = 'X\nY</think>\nSo\n<tool_call>\n{"name": "f", "arguments": {"a": "X"}}\n</tool_call>, X then'
    assert read_at_every_cut(form_of("Hermes", "reasoning"), reply, [stop]) == parts
    reader = TextReader(form_of("Hermes", "reasoning"), [stop])
    reader.push(reply, last=True)
    assert reader.stop_string == matched


def test_without_parallel_calls_the_reply_ends_after_the_first():
    form = form_of("Hermes", parallel_calls=False)
    assert read_at_every_cut(form, f"<tool_call>{F}</tool_call>b<tool_call>{F}") == Parts("", "", [ToolCall(*A)])


def test_an_answer_in_json_is_not_held_up_as_a_bare_call():
    assert Parts.of(TextReader(form_of("Llama")).push('{"city": "Os')).text == '{"city": "Os'


@settings(max_examples=400)
@given(data=st.data(), syntax=st.sampled_from(CALL_SYNTAXES), start=st.sampled_from(["undecided", "reasoning"]))
def test_the_cut_makes_no_difference_to_any_reply(data, syntax, start):
    form = form_of(syntax, start)
    call = syntax.write([{"name": "f", "arguments": {"s": "a b", "n": [1]}}])
    fragments = st.builds(lambda a, b: call[a:b], st.integers(0, len(call)), st.integers(0, len(call)))
    words = st.sampled_from([call, form.reasoning.opening, form.reasoning.closing, " ", "\n", "ab", "b", ";", '"'])
    pieces, stops = data.draw(st.lists(words | fragments, max_size=7)), data.draw(st.sampled_from([[], ["ab;", "b"]]))
    whole = Parts.of(read_pieces(form, ["".join(pieces)], stops))
    assert Parts.of(read_pieces(form, [*pieces, ""], stops)) == whole
    assert Parts.of(read_pieces(form, [*"".join(pieces), ""], stops)) == whole


@pytest.mark.parametrize(
    ("syntax", "start", "piece"),
    [
        ("Hermes", "", " "),
        ("Hermes", "", '<tool_call>["'),
        ("Hermes", "", '<tool_call>{"name": "f"}</tool_call>'),
        ("Hermes", '<tool_call>{"name": "f", "arguments": {"a": "', "a"),
        ("Qwen", "<function=f><parameter=n>", "</parameter> "),
        ("harmony", "", "<|channel|>"),
    ],
)
def test_replies_are_read_in_linear_time(syntax, start, piece):
    taken = []
    for count in (500, 5000):
        began = time.thread_time()
        read_pieces(form_of(syntax), [start, *[piece] * count])
        taken.append(time.thread_time() - began)
    assert taken[1] < 25 * max(taken[0], 0.005)
