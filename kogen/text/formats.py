"""How each family of models spells its reasoning and its tool calls.

The same strings serve to read a reply, to write a call for a template that cannot, and to build a grammar. They are
spelled as the models are trained to write them. The reader takes any amount of space where they have some.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

TOOL_NAME = r"[A-Za-z0-9_.-]{1,128}"
NUMBERED_ID = "call{number:05}"  # Nine letters or digits, as Mistral's templates demand.
HARMONY_MARKS = ("<|channel|>", "<|message|>", "<|end|>")


@dataclass(frozen=True)
class Tags:
    opening: str
    closing: str


@dataclass(frozen=True)
class ParameterSyntax:
    """Arguments as a tag for each. A string is written as it is, and any other value as JSON.

    `head` has `{key}`. It may also have `{string}`, which is `true` or `false`; otherwise only the tool's schema
    tells the string "1" from the number.
    """

    head: str
    tail: str

    def head_of(self, key: str, is_string: bool) -> str:
        return self.head.replace("{string}", json.dumps(is_string)).replace("{key}", key)

    def write(self, key: str, value: object) -> str:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return self.head_of(key, isinstance(value, str)) + text + self.tail


@dataclass(frozen=True)
class CallSyntax:
    """A reply's calls are `opening`, then for each a head, its arguments and `tail` with `separator` between, then
    `closing`.

    A head has `{name}`, and may have `{id}`, which is letters or digits. Models are trained on the first of `heads`.
    A template that has all of `signs` teaches this syntax.
    """

    family: str
    signs: tuple[str, ...]
    heads: tuple[str, ...]
    tail: str = ""
    opening: str = ""
    separator: str = ""
    closing: str = ""
    parameters: ParameterSyntax | None = None  # Without them, the arguments are a JSON object.
    quote: str = ""  # If it is set, that object has bare keys, and strings between these with nothing escaped.
    # If there are any, the name is a member of a JSON object, which follows one of these alone or in a list.
    json_after: tuple[str, ...] = ()
    bare: bool = False  # That object may also be the whole reply.
    ends: tuple[str, ...] = ()  # Marks by which the model hands over to the tools.
    history_id: str = ""  # The form that the ids of earlier calls must have, from their `name` and `number`.

    @property
    def triggers(self) -> tuple[str, ...]:
        """The words with which calls may begin."""
        firsts = (spelling.split()[0].partition("{")[0] for spelling in (self.opening, *self.heads) if spelling)
        return self.json_after or tuple(dict.fromkeys(firsts))

    def write(self, functions: Sequence[Mapping[str, Any]]) -> str:
        """The calls of `functions`, which each have a `name` and `arguments`."""
        calls = []
        for number, function in enumerate(functions):
            if self.parameters:
                arguments = "".join(self.parameters.write(*item) for item in function["arguments"].items())
            else:
                arguments = json.dumps(function["arguments"], ensure_ascii=False)
            calls.append(self.heads[0].replace("{id}", str(number)).replace("{name}", function["name"]) + arguments)
        return self.opening + self.separator.join(call + self.tail for call in calls) + self.closing


def _dsml(sign: str, block: str, space: str = "") -> CallSyntax:
    mark = f"｜DSML｜{space}"
    return CallSyntax(
        "DeepSeek",
        ("｜DSML｜", sign),
        (f'<{mark}invoke name="{{name}}">\n',),
        f"</{mark}invoke>\n",
        opening=f"<{mark}{block}>\n",
        closing=f"</{mark}{block}>",
        parameters=ParameterSyntax(f'<{mark}parameter name="{{key}}" string="{{string}}">', f"</{mark}parameter>\n"),
    )


def _glm(sign: str, space: str) -> CallSyntax:
    parameters = ParameterSyntax(f"<arg_key>{{key}}</arg_key>{space}<arg_value>", f"</arg_value>{space}")
    heads = (f"<tool_call>{{name}}{space}",)
    return CallSyntax("GLM", (sign,), heads, "</tool_call>", separator=space, parameters=parameters)


_JSON_HEAD = '{"name": "{name}", "arguments": '

HERMES = CallSyntax(
    "Hermes",
    ("<tool_call>",),
    (f"<tool_call>\n{_JSON_HEAD}",),
    "}\n</tool_call>",
    "",
    "\n",
    json_after=("<tool_call>",),
)
HARMONY = CallSyntax(
    "gpt-oss",
    HARMONY_MARKS,
    ("<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>",),
    ends=("<|call|>",),
)
# The first that fits a template counts, so a syntax stands before any whose signs it shares.
CALL_SYNTAXES = (
    HARMONY,
    _dsml("｜DSML｜ calls>", "calls", " "),
    _dsml("function_calls>", "function_calls"),
    _dsml("tool_calls>", "tool_calls"),
    CallSyntax(
        "DeepSeek",
        ("<｜tool▁sep｜>", "```json"),
        ("<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n",),
        "\n```<｜tool▁call▁end｜>",
        opening="<｜tool▁calls▁begin｜>",
        separator="\n",
        closing="<｜tool▁calls▁end｜>",
    ),
    CallSyntax(
        "DeepSeek",
        ("<｜tool▁sep｜>",),
        ("<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>",),
        "<｜tool▁call▁end｜>",
        opening="<｜tool▁calls▁begin｜>",
        closing="<｜tool▁calls▁end｜>",
    ),
    CallSyntax(
        "Kimi",
        ("<|tool_call_argument_begin|>",),
        (
            "<|tool_call_begin|>functions.{name}:{id}<|tool_call_argument_begin|>",
            "<|tool_call_begin|>{name}:{id}<|tool_call_argument_begin|>",
        ),
        "<|tool_call_end|>",
        opening="<|tool_calls_section_begin|>",
        closing="<|tool_calls_section_end|>",
        history_id="functions.{name}:{number}",
    ),
    CallSyntax(
        "Gemma",
        ("<|tool_call>",),
        ("<|tool_call>call:{name}",),
        "<tool_call|>",
        quote='<|"|>',
        ends=("<|tool_response>",),
    ),
    _glm("</arg_key>\n<arg_value>", "\n"),
    _glm("<arg_key>", ""),
    CallSyntax(
        "Qwen",
        ("<tool_call>", "<function="),
        ("<tool_call>\n<function={name}>\n", "<function={name}>\n"),  # Qwen3-Coder often leaves out the first tag.
        "</function>\n</tool_call>",
        separator="\n",
        parameters=ParameterSyntax("<parameter={key}>\n", "\n</parameter>\n"),
    ),
    CallSyntax(
        "Mistral",
        ("[TOOL_CALLS]", "[ARGS]"),
        ("[TOOL_CALLS]{name}[ARGS]", "[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]", "[TOOL_CALLS]{name}"),
        history_id=NUMBERED_ID,
    ),
    HERMES,
    # Granite 3.1 writes the second opening, although its template asks for the first.
    CallSyntax(
        "Granite",
        ("<|tool_call|>",),
        (_JSON_HEAD,),
        "}",
        opening="<|tool_call|>[",
        separator=", ",
        closing="]",
        json_after=("<|tool_call|>", "<tool_call>"),
    ),
    CallSyntax(
        "Mistral",
        ("[TOOL_CALLS]",),
        (_JSON_HEAD,),
        "}",
        opening="[TOOL_CALLS][",
        separator=", ",
        closing="]",
        json_after=("[TOOL_CALLS]",),
        history_id=NUMBERED_ID,
    ),
    CallSyntax(
        "Llama 3",
        ("<|start_header_id|>ipython",),
        ('{"name": "{name}", "parameters": ',),
        "}",
        separator="; ",
        json_after=("<|python_tag|>",),
        bare=True,
    ),
)

THINK = Tags("<think>", "</think>")
TOOL_RESPONSE = Tags("<tool_response>", "</tool_response>")  # Hermes', for a template that shows no results.
MISTRAL_THINK = Tags("[THINK]", "[/THINK]")
HARMONY_ANALYSIS = Tags("<|channel|>analysis<|message|>", "<|end|><|start|>assistant")
HARMONY_FINAL = "<|channel|>final<|message|>"
_REASONING_TAGS = (Tags("<|channel>thought\n", "<channel|>"), MISTRAL_THINK, THINK)

Start = Literal["undecided", "reasoning", "answer"]


@dataclass(frozen=True)
class ReplyFormat:
    """The form of the reply to one chat. `calls` is None unless the chat offers `tools`.

    `start` says where the prompt leaves off. The model may still open its reasoning if it is `undecided`. The prompt
    has opened it if it is `reasoning`. With `answer`, the model does not reason, or the prompt has ended its reasoning.
    A reply that `continues` the last message goes on in the middle of its text.
    """

    start: Start = "answer"
    reasoning: Tags = THINK
    calls: CallSyntax | None = None
    tools: Sequence[Mapping[str, Any]] = ()
    parallel_calls: bool = True
    continues: bool = False

    @property
    def harmony(self) -> bool:
        """Whether the reply is messages that each name a channel, with `HARMONY_FINAL` before the answer."""
        return self.reasoning == HARMONY_ANALYSIS


def find_calls(template: str) -> CallSyntax | None:
    return next((syntax for syntax in CALL_SYNTAXES if all(sign in template for sign in syntax.signs)), None)


def find_reasoning(template: str, special: Collection[str] = ()) -> Tags | None:
    """None if neither the template nor the `special` tokens show that the model reasons."""
    if all(mark in template or mark in special for mark in HARMONY_MARKS):
        return HARMONY_ANALYSIS
    return next((tags for tags in _REASONING_TAGS if tags.opening in template or tags.closing in template), None)
