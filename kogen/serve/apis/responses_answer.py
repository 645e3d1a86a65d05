"""The reply of `/v1/responses`: an output item for each block."""

from __future__ import annotations

import itertools
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from kogen.serve.apis.answers import Block, Blocks, Step, Usage, listed_logprobs, named_event, new_id
from kogen.serve.backend import Update
from kogen.serve.refusals import ApiError

_ID_PREFIXES = {"reasoning": "rs_", "text": "msg_", "call": "fc_"}
_EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class ResponseAnswer:
    """`settings` are the request's, which a response repeats. `names` has the parts of each name with a namespace."""

    def __init__(self, settings: dict[str, Any], names: Mapping[str, dict[str, str]]) -> None:
        self._head = {"id": new_id("resp_"), "object": "response", "created_at": int(time.time()), **settings}
        self._names, self._blocks, self._usage = names, Blocks(), Usage()
        self._numbers, self._begun, self._cut = itertools.count(), False, False
        self._logprobs: dict[Block, list[dict[str, Any]]] = defaultdict(list)
        self._unsent: list[dict[str, Any]] = []  # The log-probabilities of tokens whose text is held back.

    def whole(self, updates: Sequence[Update]) -> dict[str, Any]:
        for update in updates:
            self._take(update)
        self._blocks = Blocks.of(updates)
        if text := next((block for block in self._blocks.all if block.kind == "text"), None):
            self._logprobs[text] = self._unsent
        return self._finished()

    def events(self, update: Update) -> bytes:
        events = []
        if not self._begun:
            events += [self._event(name, response=self._response("in_progress")) for name in ("created", "in_progress")]
        self._take(update)
        for step in self._blocks.add(update.deltas, update.finish_reason):
            events += self._step_events(step)
        if update.finish_reason:
            response = self._finished()
            events.append(self._event(response["status"], response=response))
        return b"".join(events)

    def failure(self, error: ApiError) -> bytes:
        """The official client raises for the first event, and others wait for the second."""
        body, number = error.openai_body(), next(self._numbers)
        first = named_event("error", sequence_number=number, code=error.code, message=str(error), param=None, **body)
        response = self._response("failed") | {"error": {"code": "server_error", "message": str(error)}}
        return first + self._event("failed", response=response)

    def _take(self, update: Update) -> None:
        self._usage.add(update, with_prompt=not self._begun)
        self._begun, self._cut = True, update.finish_reason == "length"
        self._unsent += listed_logprobs(update.logprobs)

    def _event(self, name: str, /, **fields: Any) -> bytes:
        return named_event(f"response.{name}", sequence_number=next(self._numbers), **fields)

    def _step_events(self, step: Step) -> list[bytes]:
        block, is_call = step.block, step.block.kind == "call"
        name, place = _EVENTS[block.kind], {"item_id": _item_id(block), "output_index": block.index}
        if not is_call:
            place["content_index"] = 0
        if step.kind == "grow":
            fresh = {}
            if block.kind == "text":
                fresh["logprobs"], self._unsent = self._unsent, []
                self._logprobs[block] += fresh["logprobs"]
            return [self._event(f"{name}.delta", **place, delta=step.text, **fresh)]
        if step.kind == "start":
            added = self._event("output_item.added", output_index=block.index, item=self._item(block, done=False))
            part = _part(block, "", [])
            return [added] if is_call else [added, self._event("content_part.added", **place, part=part)]
        item = self._item(block, done=True)
        if is_call:
            events = [self._event(f"{name}.done", **place, name=item["name"], arguments=item["arguments"])]
        else:
            (part,) = item["content"]
            fields = {key: part[key] for key in ("text", "logprobs") if key in part}
            events = [self._event(f"{name}.done", **place, **fields)]
            events.append(self._event("content_part.done", **place, part=part))
        return [*events, self._event("output_item.done", output_index=block.index, item=item)]

    def _item(self, block: Block, done: bool) -> dict[str, Any]:
        cut = self._cut and block is self._blocks.all[-1] and block.kind != "call"
        status = "in_progress" if not done else "incomplete" if cut or not block.complete else "completed"
        item, text = {"id": _item_id(block), "status": status}, block.text if done else ""
        if block.kind == "call":
            names = self._names.get(block.name, {"name": block.name})
            return {**item, "type": "function_call", "call_id": f"call_{block.id}", **names, "arguments": text}
        content = [_part(block, text, self._logprobs[block])] if done else []
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": content}
        return {**item, "type": "message", "role": "assistant", "content": content}

    def _response(self, status: str) -> dict[str, Any]:
        return {**self._head, "status": status, "output": [], "error": None, "incomplete_details": None, "usage": None}

    def _finished(self) -> dict[str, Any]:
        usage = self._usage
        return self._response("incomplete" if self._cut else "completed") | {
            "output": [self._item(block, done=True) for block in self._blocks.all],
            "incomplete_details": {"reason": "max_output_tokens"} if self._cut else None,
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.completion,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.prompt + usage.completion,
            },
        }


def _item_id(block: Block) -> str:
    return _ID_PREFIXES[block.kind] + block.id


def _part(block: Block, text: str, logprobs: list[dict[str, Any]]) -> dict[str, Any]:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}
