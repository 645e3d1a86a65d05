"""The positions from which a model or its kernel computes differently, and the tokens that it takes to test each.

A port that forgot a window has none in its graph, so the checkpoint's settings are searched too.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from kogen.bench.accuracy import SHORTEST_RANGE
from kogen.ir.graph import Graph
from kogen.ir.op import COMPRESSION, INDEXER, ORIGINAL_CONTEXT, WINDOW
from kogen.ir.schedule import Schedule

KeyPath = tuple[str, ...]
KERNEL = "the kernel"  # The source of the thresholds that are not the model's.

_KINDS = {
    r"(\w+_)?window(_size|_sizes|_len|_length)?|local_attention|(\w+_)?attention_span|\w+_local_tokens": WINDOW,
    r"(\w+_)?(attention|attn)_chunk_(size|length)": "the attention chunk",
    r"(\w+_)?compress(ion)?_rat(e|io)s?|index_compression": COMPRESSION,
    r"index(er)?_top_?k": INDEXER,
    r"original_max_position_embeddings|initial_context_length": ORIGINAL_CONTEXT,
    r"floor_scale": "the attention temperature's step",
}
_OTHER_PARTS = re.compile(r"\w*(vision|visual|image|video|audio|speech|quantization)\w*_config")


@dataclass(frozen=True)
class Threshold:
    """It first matters at `position`. A fault in it is sure to show in `tokens` tokens."""

    name: str
    value: int
    source: str
    position: int
    tokens: int


def find_thresholds(
    graph: Graph, settings: Mapping[str, Any], schedule: Schedule, prefill_chunk: int | None
) -> list[Threshold]:
    """Nearest first. `settings` are those of config.json, with transformers' defaults."""
    merged: dict[tuple[str, int, int], Threshold] = {}
    for found in (*of_settings(settings), *of_graph(graph), *_of_kernels(schedule, prefill_chunk)):
        merged.setdefault((found.name, found.value, found.position), found)
    thresholds = sorted(merged.values(), key=lambda one: one.tokens)
    if rows := graph.table_rows("positions"):  # Such a model has no later positions.
        return [replace(one, tokens=min(one.tokens, rows)) for one in thresholds if one.position < rows]
    return thresholds


def of_graph(graph: Graph) -> Iterator[Threshold]:
    for node in graph.nodes:
        for onset in node.op.onsets(node):
            yield _threshold(onset.name, onset.value, node.where, onset.tokens_each)


def of_settings(settings: Mapping[str, Any]) -> Iterator[Threshold]:
    values = list(text_settings(settings))
    switched_off = {
        (*path[:-1], "sliding_window") for path, on in values if path[-1] == "use_sliding_window" and not on
    }
    counts = [(path, value) for path, value in values if type(value) is int and value > 0 and path not in switched_off]
    found = [(kind, value, path) for path, value in counts if (kind := _kind(path))]
    # An indexer chooses among compressed entries, and it is the lightly compressed layers that have one.
    ratio = min((value for kind, value, _ in found if kind == COMPRESSION and value > 1), default=1)
    for kind, value, path in found:
        yield _threshold(kind, value, key_name(path), ratio if kind == INDEXER else 1)
    if any(path[-1] in ("rope_type", "type") and value == "dynamic" for path, value in values):
        for path, value in counts:
            if path[-1] == "max_position_embeddings":
                yield _threshold("dynamic RoPE's base context", value, key_name(path))


def text_settings(settings: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Each value of the language model, however deep. The items of a list share its path."""
    if isinstance(settings, Mapping):
        for key, value in settings.items():
            if not _OTHER_PARTS.fullmatch(str(key)):
                yield from text_settings(value, (*path, str(key)))
    elif isinstance(settings, list | tuple):
        for value in settings:
            yield from text_settings(value, path)
    else:
        yield path, settings


def key_name(path: Iterable[str]) -> str:
    return f"{'.'.join(path)} in config.json"


def _kind(path: KeyPath) -> str | None:
    """A setting may be a mapping from the type of layer to its value, so the key above counts too."""
    keys = path[-2:] if "attention" in path[-1] else path[-1:]
    return next((kind for pattern, kind in _KINDS.items() for key in keys if re.fullmatch(pattern, key)), None)


def _threshold(name: str, value: int, source: str, tokens_each: int = 1) -> Threshold:
    """Just past a window, only one key in many differs, and rounding hides that. At twice the window, half do."""
    position = value * tokens_each
    beyond = SHORTEST_RANGE if name == ORIGINAL_CONTEXT else max(SHORTEST_RANGE, position)
    return Threshold(name, value, source, position, position + beyond)


def _of_kernels(schedule: Schedule, prefill_chunk: int | None) -> Iterator[Threshold]:
    if schedule.cache.is_paged:
        span = schedule.grid.warps * schedule.grid.lanes
        yield Threshold("attention's span", span, KERNEL, span, span + SHORTEST_RANGE)
    if prefill_chunk:  # Prefill leaves the last tokens to the decode kernel.
        yield Threshold("prefill's chunk", prefill_chunk, KERNEL, prefill_chunk, prefill_chunk + 2 * SHORTEST_RANGE)
