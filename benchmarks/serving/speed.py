"""One streamed request over HTTP, against the kernel alone; and the most that the server can sustain."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

from benchmarks.serving.client import Client, started
from kogen.bench.speed import time_replies
from kogen.compiler.spec import BuildSpec
from kogen.engine.load_options import LoadOptions
from kogen.engine.loading import open_runner
from kogen.errors import KogenError
from kogen.runtime.launcher import Sampling

_PACED_RATES = (1800, 3300)  # About those of two small models on an H200.
_UNPACED_RATE, _UNPACED_TOKENS = 10**6, 32768


def time_stream(port: int, position: int, tokens: int, repeats: int) -> dict[str, Any]:
    """From the request's first byte to the reply's last. As in `kogen bench`, an untimed reply reads the prompt."""
    with closing(Client(port)) as client:
        body = {"model": client.card()["id"], "prompt": [n % 100 for n in range(position + 1)], "max_tokens": tokens}
        body |= {"temperature": 0, "stream": True, "ignore_eos": True, "return_token_ids": True}
        replies = [client.ask(body) for _ in range(repeats + 1)][1:]
    if short := [reply for reply in replies if len(reply.token_ids) != tokens]:
        raise KogenError(short[0].error or f"a reply had {len(short[0].token_ids)} tokens, not {tokens}; ask for fewer")
    return {
        "tokens": tokens,
        "http_tokens_per_s": tokens / statistics.median(reply.total_s for reply in replies),
        "first_token_ms": 1e3 * statistics.median(reply.first_s for reply in replies),
        "events": statistics.median(reply.events for reply in replies),
    }


def against_bench(model: str, device: str, position: int, lengths: Sequence[int], repeats: int) -> dict[str, Any]:
    """The engine is timed as in `kogen bench`. The simulator's time means nothing, so there it gives no share."""
    with started("kogen", "serve", model, "--port=0", f"--device={device}") as (_, port), closing(Client(port)) as one:
        card, rows = one.card(), [time_stream(port, position, tokens, repeats) for tokens in lengths]
    if card["device"] != "simulator":
        _, runner, _ = open_runner(BuildSpec.of(model), LoadOptions(device, position + max(lengths) + 1))
        with closing(runner):
            for row in rows:
                rate = 1 / time_replies(runner, position, row["tokens"], repeats, Sampling()).step_s
                row |= {"bench_tokens_per_s": rate, "share": row["http_tokens_per_s"] / rate}
    return {"device": card["device"], "position": position, "replies": rows}


def ceiling(model: str, position: int, lengths: Sequence[int], repeats: int, batch: int) -> dict[str, Any]:
    """With a stand-in for the kernel: the share of a GPU's rate that arrives, and the rate when tokens cost nothing."""
    paced = []
    for rate in _PACED_RATES:
        with started("benchmarks.serving.paced", model, str(rate), "1") as (_, port):
            rows = [time_stream(port, position, tokens, repeats) for tokens in lengths]
        paced += [{"kernel_tokens_per_s": rate, **row, "share": row["http_tokens_per_s"] / rate} for row in rows]
    rate = _PACED_RATES[0]
    with (
        started("benchmarks.serving.paced", model, str(rate), str(batch)) as (_, port),
        ThreadPoolExecutor(batch) as pool,
    ):
        rows = list(pool.map(lambda _: time_stream(port, position, max(lengths), repeats), range(batch)))
    total = sum(row["http_tokens_per_s"] for row in rows)
    together = {"streams": batch, "kernel_tokens_per_s": batch * rate, "share": total / (batch * rate)}
    with started("benchmarks.serving.paced", model, str(_UNPACED_RATE), "1") as (_, port):
        most = time_stream(port, position, _UNPACED_TOKENS, repeats)["http_tokens_per_s"]
    return {"device": "a stand-in", "paced": paced, "together": together, "most_tokens_per_s": most}
