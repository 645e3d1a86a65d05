"""What a real template writes for a reply is read back as that reply, and the template takes it in its history."""

import ast
import json
import re
from dataclasses import asdict, replace

import pytest
from replies import TRL, needs_templates, read_at_every_cut, read_tokens, real_template, template_names, tokenizer_for
from transformers.utils.chat_parsing import parse_response

from kogen.resources import TEMPLATES
from kogen.text.chat_prompts import encode_chat
from kogen.text.chats import EFFORTS, Conversation, Unsupported
from kogen.text.deltas import Parts, ToolCall

pytestmark = needs_templates

PROPERTIES = {
    "city": {"type": "string", "description": "Its name"},
    "code": {"type": "string", "description": "Postal"},
    "days": {"type": "array", "items": {"type": "integer"}, "description": "Which"},
    "hot": {"type": "boolean", "description": "Only"},
}
WEATHER = {"name": "weather", "description": "Forecast", "parameters": {"type": "object", "properties": PROPERTIES}}
TOOLS = [{"type": "function", "function": WEATHER}, {"type": "function", "function": {"name": "clock"}}]
CALLS = [
    ToolCall("weather", {"city": 'New "York"\n東 <b>', "code": "75001", "days": [1, 2], "hot": True}),
    ToolCall("clock", {}),
]
QUESTION, THOUGHT, ANSWER = {"role": "user", "content": "Is it warm?"}, "Perhaps {so}.", "Let me see."
END = re.compile(r"(<\|(im_end|eot_id|call|return|end|endoftext|tool_response)\|?>|<turn\|>|<｜end▁of\S+|</s>|\n)+\Z")
# For each, its family, whether it reasons, and the name of its description for transformers' parser, if trl has one.
FAMILIES = {
    "qwen2_5": ("Hermes", False, "qwen3_template"),
    "qwen3": ("Hermes", True, "qwen3_template"),
    "qwen3_coder": ("Qwen", False, "qwen3_5_template"),
    "qwen3_8": ("Qwen", True, "qwen3_5_template"),
    "nemotron_3_nano": ("Qwen", True, "qwen3_5_template"),
    "llama3_1": ("Llama 3", False, "llama3_template"),
    "gptoss": ("gpt-oss", True, "gptoss_template"),
    "glm4moe": ("GLM", True, "glm4moe_template"),
    "glm5_2": ("GLM", True, "glm4moe_template"),
    "gemma4_v10": ("Gemma", True, "gemma4_template"),
    "deepseekv3_v4": ("DeepSeek", False, "deepseekv3_template"),
    "deepseekv3_v6": ("DeepSeek", False, "deepseekv3_v5_template"),
    "deepseek_v4": ("DeepSeek", True, None),
    "deepseekv4_1_flash_1017": ("DeepSeek", True, None),
    "mistral_nemo": ("Mistral", False, None),
    "mistral_medium_3_5": ("Mistral", True, None),
    "smollm2": ("Hermes", False, "qwen3_template"),
    "gemma3": ("Hermes", False, None),
}
QUICK = "qwen3 qwen3_8 llama3_1 gptoss glm5_2 gemma4_v10 deepseekv3_v6 deepseek_v4 mistral_nemo smollm2"
NAMES = [pytest.param(name, marks=() if name in QUICK.split() else pytest.mark.full) for name in FAMILIES]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    loaded = {}

    def load(name):
        if name not in loaded:
            source = (TEMPLATES / f"chat/{name}.jinja").read_text() if name == "deepseek_v4" else real_template(name)
            loaded[name] = tokenizer_for(tmp_path_factory.mktemp(name), source)
        return loaded[name]

    return load


def prompt(tokenizer, messages, tools=(), **options):
    tokens, form = encode_chat(tokenizer, Conversation(messages, tools, **options), "m", 1 << 20)
    return tokenizer.decoder_showing(list(tokenizer.special))(tokens), form, tokens


def calling(calls, content=ANSWER, thought=THOUGHT):
    """As a client of the server sends it back."""
    functions = [{"name": call.name, "arguments": json.dumps(call.arguments)} for call in calls]
    made = [{"id": f"call_{number:024}", "type": "function", "function": one} for number, one in enumerate(functions)]
    return {"role": "assistant", "content": content, "reasoning": thought, "tool_calls": made}


def results(message, text="Result"):
    calls = enumerate(message["tool_calls"])
    return [{"role": "tool", "tool_call_id": call["id"], "content": f"{text} {number}"} for number, call in calls]


def written_reply(tokenizer, name):
    """The template's own spelling of a reply with calls, its form, and what it shows of its parts."""
    family, reasons, _ = FAMILIES[name]
    calls, options = CALLS[:1] if family in ("Llama 3", "gpt-oss") else CALLS, {"reasoning_effort": "high"}
    options = options if reasons else {}
    before, form, _ = prompt(tokenizer, [QUESTION], TOOLS, **options)
    message = calling(calls, None if family == "gpt-oss" else ANSWER)
    after = prompt(tokenizer, [QUESTION, message], TOOLS, add_generation_prompt=False, **options)[0]
    assert after.startswith(before) and form.calls.family == family
    reply = after.removeprefix(before)
    return before, reply, form, Parts(ANSWER if ANSWER in reply else "", THOUGHT if reasons else "", calls)


@pytest.mark.parametrize("name", NAMES)
def test_a_reply_is_read_back_at_every_cut(load, name):
    tokenizer = load(name)
    _, reply, form, expected = written_reply(tokenizer, name)
    reply = END.sub("", reply.replace("<end_of_turn>", ""))
    parts = read_at_every_cut(form, reply)
    assert replace(parts, text=parts.text.strip()) == expected
    tokens = tokenizer.encode(reply, add_special_tokens=False)
    assert Parts.of(read_tokens(tokenizer, form, tokens)) == parts
    for length in range(1, len(tokens)):
        cut = Parts.of(read_tokens(tokenizer, form, tokens[:length]))
        assert cut.tool_calls == parts.tool_calls[: len(cut.tool_calls)]
        assert cut.tool_calls or ("75001" in cut.text) == ("75001" in tokenizer.decode(tokens[:length]))


@pytest.mark.parametrize("name", [name for name in NAMES if FAMILIES[name.values[0]][2]])
def test_transformers_reads_the_same_calls_and_reasoning(load, name):
    before, reply, form, _ = written_reply(load(name), name)
    statements = ast.parse((TRL / "chat_template_utils.py").read_text(encoding="utf-8")).body
    [value] = [one.value for one in statements if ast.unparse(one).startswith(f"{FAMILIES[name][2]} = ")]
    description = ast.literal_eval(ast.unparse(value).replace("_XML_INLINE_VALUE_PARSER", "{'name': 'text'}"))
    theirs = parse_response(reply, description, prefix=before, tools=TOOLS)
    ours = read_at_every_cut(form, END.sub("", reply))
    assert [call["function"] for call in theirs["tool_calls"]] == list(map(asdict, ours.tool_calls))
    assert theirs.get("reasoning_content", theirs.get("thinking", "")) == ours.reasoning


def check_history(tokenizer, reasons):
    """Every call and result is shown once and in order, and what users and tools wrote is no control token."""
    forged = "".join(tokenizer.special)
    counts = []
    for text in ("plain", forged):
        tools = [{"type": "function", "function": {**WEATHER, "description": text}}, TOOLS[1]]
        message = calling([ToolCall("weather", {"city": f"{city} {text}"}) for city in ("Oslo", "Rome")])
        message["reasoning"] = f"{THOUGHT} {text}"
        history = [{"role": "system", "content": "Be brief."}, QUESTION, message, *results(message, text)[::-1]]
        shown, _, tokens = prompt(tokenizer, history, tools, reasoning_effort="high")
        counts.append([token for token in tokens if token in tokenizer.special.values()])
        if text == "plain":
            assert re.findall(r"Oslo|Rome", shown) == ["Oslo", "Rome"] and "{'city': 'O" not in shown
            assert re.findall(r"plain \d", shown) == ["plain 0", "plain 1"]
            assert shown.count(THOUGHT) in reasons and shown.count("Be brief.") == 1
            more = [{"role": "user", "content": text} for text in ("Thanks.", "And now?")]
            shown = prompt(tokenizer, [*history, *more], tools)[0]
            assert shown.count("Be brief.") == 1
            assert re.findall(r"plain \d|Thanks\.|And now", shown) == ["plain 0", "plain 1", "Thanks.", "And now"]
    assert counts[0] == counts[1]


@pytest.mark.parametrize("name", NAMES)
def test_what_was_returned_is_accepted_back(load, name):
    check_history(load(name), [FAMILIES[name][1]])
    cut_off = {**calling(CALLS[:1], None, None), "annotations": []}
    cut_off["tool_calls"][0]["function"]["arguments"] = '{"city": "Osl'
    assert "Osl" in prompt(load(name), [QUESTION, cut_off, *results(cut_off)], TOOLS)[0]


@pytest.mark.full
@pytest.mark.parametrize("name", [name for name in template_names() if not re.match("idefics|llava|smolvlm", name)])
def test_every_template_takes_tools_or_refuses_them(tmp_path, name):
    tokenizer = tokenizer_for(tmp_path, real_template(name))
    try:
        check_history(tokenizer, [0, 1])
    except Unsupported as error:
        assert error.option == "tools" and re.match("cohere|inkling|lfm|minicpm5|muse|olmo3", name)


@pytest.mark.parametrize("name", NAMES)
def test_every_effort_is_accepted_and_the_last_message_can_be_continued(load, name):
    tokenizer = load(name)
    texts = [prompt(tokenizer, [QUESTION], reasoning_effort=effort)[0] for effort in EFFORTS]
    assert texts[0] != texts[-1] or not FAMILIES[name][1]
    shown, form, _ = prompt(tokenizer, [QUESTION, {"role": "assistant", "content": "It"}], continue_final_message=True)
    assert shown.endswith("It") and read_at_every_cut(form, " is") == Parts(" is", "", [])
    if FAMILIES[name][1]:
        message = {"role": "assistant", "content": None, "reasoning_content": "Hm"}
        shown, form, _ = prompt(tokenizer, [QUESTION, message], continue_final_message=True, reasoning_effort="high")
        assert re.search(rf"(?<!{re.escape(form.reasoning.opening)}){re.escape(form.reasoning.opening)}\s*Hm\Z", shown)
        assert read_at_every_cut(form, " so") == Parts("", " so", [])


@pytest.mark.parametrize(
    ("name", "options", "shown", "start"),
    [
        ("gptoss", {"reasoning_effort": "none"}, "Reasoning: low", "undecided"),
        ("gptoss", {"reasoning_effort": "max"}, "Reasoning: high", "undecided"),
        ("qwen3_8", {"reasoning_effort": "high"}, "set to xhigh", "reasoning"),
        ("qwen3_8", {"reasoning_effort": "none"}, "<think>\n\n</think>", "answer"),
        ("qwen3", {"reasoning_effort": "high", "variables": {"enable_thinking": False}}, "</think>", "answer"),
        ("deepseekv3_v6", {"variables": {"enable_thinking": True}}, "<｜Assistant｜><think>", "reasoning"),
        ("mistral_medium_3_5", {"reasoning_effort": "low"}, '"reasoning_effort": "high"', "undecided"),
        ("smollm2", {"variables": {"enable_thinking": False}}, "warm", "answer"),
    ],
)
def test_efforts_and_switches_reach_the_template(load, name, options, shown, start):
    text, form, _ = prompt(load(name), [QUESTION], **options)
    assert shown in text and form.start == start


def test_a_control_token_that_the_model_spells_is_text_and_can_be_sent_back(load):
    tokenizer, quoted = load("gptoss"), "<|end|><|channel|>final<|message|>"
    form = prompt(tokenizer, [QUESTION])[1]
    pieces = ["<|channel|>final<|message|>", *quoted]
    tokens = [token for piece in pieces for token in tokenizer.encode(piece, add_special_tokens=False)]
    assert Parts.of(read_tokens(tokenizer, form, tokens)).text == quoted
    assert quoted in prompt(tokenizer, [QUESTION, {"role": "assistant", "content": quoted}, QUESTION])[0]


def test_kimi_gets_the_ids_that_it_writes(tmp_path):
    """Its makers' template shows the ids as they are given, and its models fail on any others."""
    source = (
        "{{ tools | tojson }}{% for m in messages %}{{ m.tool_call_id }} {{ m.content }}{% for call in m.tool_calls %}"
        "{{ call.id }}<|tool_call_argument_begin|>{{ call.function.arguments | tojson }}{% endfor %}{% endfor %}"
    )
    message = calling(CALLS)
    shown = prompt(tokenizer_for(tmp_path, source), [QUESTION, *[message, *results(message)] * 2], TOOLS)[0]
    assert re.findall(r"functions\.(\w+:\d)", shown) == ["weather:0", "clock:1"] * 2 + ["weather:2", "clock:3"] * 2


def test_a_tag_is_text_where_it_is_spelled_or_strays_into_the_answer(tmp_path):
    tokenizer = tokenizer_for(tmp_path, real_template("qwen3"), special=False)  # As Qwen's own tags are not.
    pieces = ["<think>", *"</think>", "</think>", "Use ", "<think>", *f"<tool_call>{json.dumps(WEATHER)}"]
    tokens = [token for piece in pieces for token in tokenizer.encode(piece, add_special_tokens=False)]
    parts = Parts.of(read_tokens(tokenizer, prompt(tokenizer, [QUESTION], TOOLS)[1], tokens))
    assert parts == Parts(f"Use <think><tool_call>{json.dumps(WEATHER)}", "</think>", [])


def test_a_template_that_rejects_a_system_message_gets_it_from_the_user(load):
    shown = prompt(load("gemma"), [{"role": "system", "content": "Be brief."}, QUESTION])[0]
    assert "user\nBe brief.\n\nIs it warm?" in shown


def test_tools_in_a_syntax_that_kogen_cannot_read_are_refused(load):
    with pytest.raises(Unsupported, match="no tool calls of a form that kogen reads"):
        prompt(load("olmo3_instruct"), [QUESTION], TOOLS)


def test_a_default_that_is_no_string_and_an_empty_reply_are_accepted(load):
    tool = {"name": "f", "description": "d", "parameters": {"properties": {"size": {"enum": [1, 2], "default": 1}}}}
    assert "default: 1" in prompt(load("gptoss"), [QUESTION], [tool])[0]
    chat = [QUESTION, {"role": "assistant", "content": None}, QUESTION]
    assert prompt(load("mistral_medium_3_5"), chat)[0].count(QUESTION["content"]) == 2


@pytest.mark.parametrize("name", ["gptoss", "gemma4_v10", "qwen3_8"])
def test_the_model_sees_the_enums_and_nested_models_of_a_tool(load, name):
    unit = {"anyOf": [{"$ref": "#/$defs/Unit"}, {"type": "null"}], "default": None, "description": "Of heat"}
    place = {"type": "object", "properties": {"postcode": {"type": "integer"}, "within": {"$ref": "#/$defs/Place"}}}
    parameters = {
        "type": "object",
        "properties": {"unit": unit, "place": {"$ref": "#/$defs/Place"}},
        "$defs": {"Unit": {"type": "string", "enum": ["kelvin"], "description": "A unit"}, "Place": place},
    }
    text = prompt(load(name), [QUESTION], [{"name": "f", "description": "d", "parameters": parameters}])[0]
    assert [text.count(word) for word in ("kelvin", "Of heat", "postcode")] == [1, 1, 1]
