"""The one path from a caller's conversation to a prompt, and to the form that its reply will have."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kogen.text.chat_checks import checked
from kogen.text.chats import THINKING_SWITCHES, Conversation, Unsupported, with_developer_as_system
from kogen.text.formats import (
    CALL_SYNTAXES,
    HARMONY_ANALYSIS,
    HARMONY_FINAL,
    HERMES,
    THINK,
    ReplyFormat,
    Start,
    Tags,
    find_calls,
    find_reasoning,
)
from kogen.text.tokenizer import Tokenizer


def encode_chat(tokenizer: Tokenizer, chat: Conversation, name: str, context: int) -> tuple[list[int], ReplyFormat]:
    """`name` is the model's."""
    source = tokenizer.chat_template(bool(chat.tools))
    tags = find_reasoning(source, tokenizer.special)
    chat, calls = checked(chat, tags or THINK), None
    if not re.search("""["']developer["']""", source):  # It would show a role that the model has never seen.
        chat = with_developer_as_system(chat)
    if chat.variables:
        chat = replace(chat, variables=_variables(chat.variables, tokenizer.template_inputs(source), bool(tags), name))
    if chat.tools and not (calls := find_calls(source)):
        if "tools" in tokenizer.template_inputs(source):
            families = ", ".join(dict.fromkeys(syntax.family for syntax in CALL_SYNTAXES))
            raise Unsupported(
                f"the chat template of {name} has no tool calls of a form that kogen reads (those of {families}); "
                "leave out the tools, or use another model or template",
                "tools",
            )
        calls = HERMES
    encoded = tokenizer.encode_chat(chat, context)
    if not all(tool["function"]["name"] in encoded.text for tool in chat.tools):
        raise Unsupported(f"the chat template of {name} does not show tools to the model; leave them out", "tools")
    start = _start(chat, encoded.text, tags)
    form = ReplyFormat(start, tags or THINK, calls, chat.tools, chat.parallel_calls, chat.continue_final_message)
    return encoded.token_ids, form


def _variables(given: Mapping[str, Any], inputs: set[str], reasons: bool, name: str) -> dict[str, Any]:
    """One that the template does not read is refused, unless it is a thinking switch that can still be obeyed."""
    variables, switches = {}, [switch for switch in THINKING_SWITCHES if switch in inputs]
    for key, value in given.items():
        if key in inputs and key != "tools":
            variables[key] = value
        elif key in THINKING_SWITCHES and isinstance(value, bool) and (switches or not (value or reasons)):
            variables = {**dict.fromkeys(switches, value), **variables}
        else:
            raise Unsupported(f"the chat template of {name} has no setting {key[:60]!r}", "variables")
    return variables


def _start(chat: Conversation, prompt: str, tags: Tags | None) -> Start:
    if chat.continue_final_message:
        return "answer" if chat.messages[-1]["content"] else "reasoning"
    if tags is None:
        return "answer"
    ending = prompt.rstrip()
    if ending.endswith(tags.opening.strip()):
        return "reasoning"
    return "answer" if ending.endswith(HARMONY_FINAL if tags == HARMONY_ANALYSIS else tags.closing) else "undecided"
