"""The reply of `/v1/messages`: a content block for each block."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import pydantic_core

from kogen.serve.apis.answers import Block, Blocks, Step, Usage, named_event, new_id
from kogen.serve.backend import Update
from kogen.serve.refusals import ApiError

_SIGNATURE = "unsigned"  # Clients send thinking back only if it has a signature. The server checks none.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageAnswer:
    def __init__(self, model: str, max_tokens: int | None) -> None:
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}
        self._max_tokens, self._blocks, self._usage, self._begun = max_tokens, Blocks(), Usage(), False

    def whole(self, updates: Sequence[Update]) -> dict[str, Any]:
        for number, update in enumerate(updates):
            self._usage.add(update, with_prompt=number == 0)
        self._blocks = Blocks.of(updates)
        content = [_content(block, done=True) for block in self._blocks.all]
        return {**self._head, "content": content, **self._ending(updates[-1]), "usage": self._usage_fields()}

    def events(self, update: Update) -> bytes:
        events = []
        self._usage.add(update, with_prompt=not self._begun)
        if not self._begun:
            self._begun = True
            message: dict[str, Any] = {**self._head, "content": [], "stop_reason": None, "stop_sequence": None}
            events.append(named_event("message_start", message={**message, "usage": self._usage_fields()}))
        for step in self._blocks.add(update.deltas, update.finish_reason):
            if step.kind == "stop" and not step.block.complete and update.finish_reason != "length":
                _check_unreadable(step.block)
            events.append(_step_events(step))
        if update.finish_reason:
            events.append(named_event("message_delta", delta=self._ending(update), usage=self._usage_fields()))
            events.append(named_event("message_stop"))
        return b"".join(events)

    def failure(self, error: ApiError) -> bytes:
        return named_event("error", error=error.anthropic_body()["error"])

    def _ending(self, last: Update) -> dict[str, Any]:
        if last.finish_reason == "length":
            reason = "max_tokens" if self._usage.completion == self._max_tokens else "model_context_window_exceeded"
        elif self._blocks.called:
            reason = "tool_use"
        else:
            reason = "stop_sequence" if last.stop_string else "end_turn"
        return {"stop_reason": reason, "stop_sequence": last.stop_string if reason == "stop_sequence" else None}

    def _usage_fields(self) -> dict[str, Any]:
        """Here `input_tokens` does not include the cached ones."""
        usage = self._usage
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion,
            "output_tokens_details": {"thinking_tokens": usage.reasoning},
        }


def _check_unreadable(call: Block) -> None:
    """The official client takes a missing comma for the end of the arguments, whatever follows, and runs the call."""
    try:
        pydantic_core.from_json(call.text, allow_partial=True)
    except ValueError:
        return
    raise ApiError(f"the model's call of {call.name} is malformed; try again, or make the tool strict", status=500)


def _content(block: Block, done: bool) -> dict[str, Any]:
    text = block.text if done else ""
    if block.kind == "call":
        return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": json.loads(text or "{}")}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if done else ""}
    return {"type": "text", "text": text}


def _step_events(step: Step) -> bytes:
    block = step.block

    def delta(kind: str, key: str, text: str) -> bytes:
        return named_event("content_block_delta", index=block.index, delta={"type": kind, key: text})

    if step.kind == "start":
        return named_event("content_block_start", index=block.index, content_block=_content(block, done=False))
    if step.kind == "grow":
        return delta(*_DELTAS[block.kind], step.text)
    signature = delta("signature_delta", "signature", _SIGNATURE) if block.kind == "reasoning" else b""
    return signature + named_event("content_block_stop", index=block.index)
