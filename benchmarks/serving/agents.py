"""How much of their prompts the server reads for agents that share a system prompt."""

from __future__ import annotations

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

from benchmarks.serving.client import Client
from kogen.errors import KogenError

AGENTS, TURNS, SYSTEM_TOKENS, TURN_TOKENS, REPLY_TOKENS = 4, 8, 10_000, 2000, 64
_WORDS = ("the", "and", "for", "was", "not", "but", "you", "all", "can", "one")  # Alike in length and in tokens.
_SAMPLE_WORDS = 200


def take_turns(port: int, system_tokens: int = SYSTEM_TOKENS, turn_tokens: int = TURN_TOKENS) -> dict[str, Any]:
    """All agents start at once, and name no scope. Each turn adds a message to the last reply."""
    draw, tokens_per_word = random.Random(0), _tokens_per_word(port)

    def text_of(tokens: int) -> str:
        return " ".join(draw.choices(_WORDS, k=round(tokens / tokens_per_word)))

    system = {"role": "system", "content": text_of(system_tokens)}
    texts = [[text_of(turn_tokens) for _ in range(TURNS)] for _ in range(AGENTS)]

    def converse(own: list[str]) -> list[tuple[int, int, float]]:
        messages, turns = [system], []
        with closing(Client(port)) as client:
            for text in own:
                messages.append({"role": "user", "content": text})
                got = client.ask({"model": "m", "messages": messages, "max_tokens": REPLY_TOKENS, "temperature": 0})
                if got.error:
                    raise KogenError(f"a turn failed: {got.error}")
                messages.append({"role": "assistant", "content": got.text})
                turns.append((got.prompt_tokens, got.cached_tokens, got.total_s))
        return turns

    start = time.perf_counter()
    with ThreadPoolExecutor(AGENTS) as pool:
        prompts, cached, seconds = zip(*(turn for turns in pool.map(converse, texts) for turn in turns), strict=True)
    return {
        "prompt_tokens": sum(prompts),
        "read_tokens": sum(prompts) - sum(cached),
        "slowest_turn_s": max(seconds),
        "total_s": time.perf_counter() - start,
    }


def _tokens_per_word(port: int) -> float:
    """As the server counts them."""
    counts = []
    with closing(Client(port)) as client:
        for words in (_SAMPLE_WORDS, 2 * _SAMPLE_WORDS):
            message = {"role": "user", "content": " ".join(_WORDS * (words // len(_WORDS)))}
            got = client.ask({"path": "/v1/messages/count_tokens", "model": "m", "messages": [message]})
            if got.error:
                raise KogenError(f"agents need a model that can chat: {got.error}")
            counts.append(got.prompt_tokens)
    return (counts[1] - counts[0]) / _SAMPLE_WORDS
