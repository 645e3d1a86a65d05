"""One conversation through each chat API and its official client, whose types check every reply and event."""

import json
from dataclasses import dataclass, field

import anthropic

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "東京"]}}, "required": ["city"]}
CITY["additionalProperties"] = False


def call_text(name, **arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {json.dumps(arguments, ensure_ascii=False)}}}\n</tool_call>'


def checked(reply):
    """The clients themselves check nothing."""
    type(reply).model_validate(reply.to_dict(warnings=False))
    return reply


@dataclass
class Said:
    """`finish` is spelt as in chat completions. `usage` counts the prompt, the reply and its reasoning."""

    reasoning: str
    text: str
    calls: list
    finish: str
    usage: tuple = field(default=(), compare=False)
    cached: int = field(default=0, compare=False)
    ids: list = field(default_factory=list, compare=False)
    history: list = field(default_factory=list, compare=False)  # As the client returned it.


class Api:
    """`fields` go into the request as they are."""

    def __init__(self, site, stream):
        self.site, self.stream = site, stream


class Chat(Api):
    PATH, PROMPT, LIMIT, REQUIRED = "/v1/chat/completions", "messages", "max_completion_tokens", "required"

    def tool(self, name, schema=CITY, **more):
        return {"type": "function", "function": {"name": name, "parameters": schema, **more}}

    def forcing(self, name):
        return {"type": "function", "function": {"name": name}}

    def one_call(self):
        return {"parallel_tool_calls": False}

    def schema(self, schema):
        return {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}}

    def effort(self, effort):
        return {"reasoning_effort": effort}

    def user(self, name):
        return {"user": name}

    def results(self, texts):
        return [{"role": "tool", "tool_call_id": call, "content": text} for call, text in texts.items()]

    def ask(self, history, **fields):
        if self.stream:
            options = {"stream_options": {"include_usage": True}, "extra_body": fields}
            with self.site.client.chat.completions.stream(model="m", messages=history, **options) as stream:
                for event in stream:
                    assert event.type != "chunk" or checked(event.chunk)
                reply = stream.current_completion_snapshot
        else:
            reply = checked(self.site.chat(history, extra_body=fields))
        (choice,), usage = reply.choices, reply.usage
        message, calls = choice.message, choice.message.tool_calls or []
        assert getattr(message, "reasoning", "") == getattr(message, "reasoning_content", "")
        return Said(
            getattr(message, "reasoning", ""),
            message.content or "",
            [(call.function.name, _parsed(call.function.arguments)) for call in calls],
            choice.finish_reason,
            (usage.prompt_tokens, usage.completion_tokens, usage.completion_tokens_details.reasoning_tokens),
            usage.prompt_tokens_details.cached_tokens,
            [call.id for call in calls],
            [message],
        )


class Responses(Chat):
    PATH, PROMPT, LIMIT = "/v1/responses", "input", "max_output_tokens"

    def tool(self, name, schema=CITY, **more):
        return {"type": "function", "name": name, "parameters": schema, **more}

    def forcing(self, name):
        return {"type": "function", "name": name}

    def schema(self, schema):
        return {"text": {"format": {"type": "json_schema", "name": "s", "schema": schema}}}

    def effort(self, effort):
        return {"reasoning": {"effort": effort}}

    def results(self, texts):
        return [{"type": "function_call_output", "call_id": call, "output": text} for call, text in texts.items()]

    def ask(self, history, **fields):
        reply = self.site.client.responses.create(model="m", input=history, stream=self.stream, extra_body=fields)
        reply = _final_response(list(map(checked, reply))) if self.stream else checked(reply)
        calls, usage = [item for item in reply.output if item.type == "function_call"], reply.usage
        return Said(
            "".join(item.content[0].text for item in reply.output if item.type == "reasoning"),
            reply.output_text,
            [(call.name, _parsed(call.arguments)) for call in calls],
            {"incomplete": "length", "completed": "tool_calls" if calls else "stop"}[reply.status],
            (usage.input_tokens, usage.output_tokens, usage.output_tokens_details.reasoning_tokens),
            usage.input_tokens_details.cached_tokens,
            [call.call_id for call in calls],
            reply.output,
        )


def _final_response(events):
    """It must be what the events add up to."""
    response = events[-1].response
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{response.status}")
    assert [event.item for event in events if event.type == "response.output_item.done"] == response.output
    for index, item in enumerate(response.output):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        assert (own[0].type, own[0].item.id) == ("response.output_item.added", item.id)
        sent = "".join(event.delta for event in own if event.type.endswith(".delta"))
        assert sent == (item.arguments if item.type == "function_call" else item.content[0].text)
    return response


class Messages(Api):
    PATH, PROMPT, LIMIT = "/v1/messages", "messages", "max_tokens"
    REQUIRED = {"type": "any"}  # noqa: RUF012

    def tool(self, name, schema=CITY, **more):
        return {"name": name, "input_schema": schema, **more}

    def forcing(self, name):
        return {"type": "tool", "name": name}

    def one_call(self):
        return {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}

    def schema(self, schema):
        return {"output_config": {"format": {"type": "json_schema", "schema": schema}}}

    def effort(self, effort):
        return {"output_config": {"effort": effort}}

    def user(self, name):
        return {"metadata": {"user_id": name}}

    def results(self, texts):
        blocks = [{"type": "tool_result", "tool_use_id": call, "content": text} for call, text in texts.items()]
        return [{"role": "user", "content": blocks}]

    def ask(self, history, **fields):
        request = {"model": "m", "messages": history, "max_tokens": 4000, "extra_body": fields}
        if self.stream:
            with anthropic_client(self.site).messages.stream(**request) as stream:
                reply = stream.get_final_message()
        else:
            reply = checked(anthropic_client(self.site).messages.create(**request))
        calls, usage = [block for block in reply.content if block.type == "tool_use"], reply.usage
        prompt = usage.input_tokens + usage.cache_read_input_tokens
        return Said(
            "".join(block.thinking for block in reply.content if block.type == "thinking"),
            "".join(block.text for block in reply.content if block.type == "text"),
            [(call.name, call.input) for call in calls],
            {"end_turn": "stop", "tool_use": "tool_calls", "max_tokens": "length"}[reply.stop_reason],
            (prompt, usage.output_tokens, usage.output_tokens_details.thinking_tokens),
            usage.cache_read_input_tokens,
            [call.id for call in calls],
            [{"role": reply.role, "content": reply.content}],
        )


def anthropic_client(site):
    if not hasattr(site, "anthropic"):
        site.anthropic = anthropic.Anthropic(base_url=site.url, api_key=site.client.api_key, max_retries=0, timeout=120)
    return site.anthropic


def _parsed(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


APIS = {"chat": Chat, "responses": Responses, "messages": Messages}
