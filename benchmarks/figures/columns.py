"""What each column shows of its row's JSON. A column of another name holds words, and is kept."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

Figures = Mapping[str, Any]
Column = Callable[[Figures], str]
PLAN_ERROR = "Plan's error"


def _shown(form: str, *path: str | int, scale: float = 1) -> Column:
    """A figure that is null, as is the acceptance of no drafts, leaves its cell empty."""

    def cell(found: Any) -> str:
        value = reduce(lambda inner, key: inner[key], path, found)
        return "" if value is None else format(value * scale, form)

    return cell


def _whole(*path: str | int) -> Column:
    return _shown(",.0f", *path)


def _share(found: Figures, share: float) -> str:
    """Other work on the host can only lower a row's own read rate, which would raise its share."""
    return f"{share * found['read_gb_s'] / found['best_read_gb_s']:.1%}"


def _plan_error(found: Figures) -> str:
    plan = found["plan"]
    return f"{plan['predicted']['us_per_token'] / found['us_per_token'] - 1:+z.1%}" if plan else ""


COLUMNS: dict[str, Column] = {
    # `kogen bench`, and the figures that other commands name as it does.
    "Card": lambda found: str(found["card"]),
    "Read rate, GB/s": _whole("best_read_gb_s"),
    "us a token": _whole("us_per_token"),
    "tokens/s": _whole("tokens_per_s"),
    "Share": lambda found: _share(found, found["share"]),
    PLAN_ERROR: _plan_error,
    "Of one alone": lambda found: f"{found['tokens_per_s'] / found['alone_tokens_per_s']:.0%}",
    "ms": _shown(",.1f", "prompt", "first_token_s", scale=1e3),
    "Prompt tokens/s": lambda found: f"{round(found['prompt']['tokens_per_s'], -1):,.0f}",
    "us a round": _whole("draft_step", "us_per_step"),
    "Plain steps": _shown(".2f", "draft_step", "plain_steps"),
    "Round's share": lambda found: _share(found, found["draft_step"]["share"]),
    # The baselines, and long contexts.
    "PyTorch": lambda found: str(found["torch"]).partition("+")[0],
    "tokens/s for 2,048": _whole("prompts", 0, "tokens_per_s"),
    "For 32,768": _whole("prompts", 1, "tokens_per_s"),
    "us a token at 32,768": _whole("positions", -1, "us_per_token"),
    "GB/s": _whole("positions", -1, "extra_gb_s"),
    # The head filter, drafts and the all-reduce.
    "Tokens": _whole("tokens"),
    "Ratio": _shown(".2f", "ratio"),
    "Full head, tokens/s": _whole("full_tokens_per_s"),
    "Filtered": _whole("filtered_tokens_per_s"),
    "Survivors: median": _whole("survivors", "median"),
    "Most": _whole("survivors", "most"),
    "Accepted": _shown(".0%", "acceptance"),
    "Tokens a round": _shown(".2f", "tokens_per_round"),
    "In the less repetitive half": lambda found: f"{found['less_repetitive_half'][found['key']]['ratio']:.2f}",
    "Plain tokens/s": _whole("plain_tokens_per_s"),
    "With lookup": _whole("lookup_tokens_per_s"),
    "us an all-reduce": _shown(".2f", "us_per_round"),
    # The server.
    "tokens/s over HTTP": _whole("speed", "replies", 0, "http_tokens_per_s"),
    "Of the engine's": _shown(".1%", "speed", "replies", 0, "share"),
    "With 1,024 tokens": _shown(".1%", "speed", "replies", 1, "share"),
    "First token, ms": _shown(".1f", "speed", "replies", 0, "first_token_ms"),
    "Wrong replies": _whole("soak", "wrong"),
    "Growth of host memory, MB": _shown("z.1f", "soak", "host_growth_bytes", scale=1e-6),
    "Of a free reply": _shown(".0%", "share"),
    "Added to the first token, ms": lambda found: f"{found['first_token_ms'] - found['free_first_token_ms']:z.1f}",
    # Accuracy.
    "Error": _shown(".4f", "relative_error"),
    "Same top token": _shown(".1%", "top_1_agreement"),
    "KL": _shown("z.5f", "mean_kl"),
    "Perplexity": _shown(".3f", "perplexity"),
}
