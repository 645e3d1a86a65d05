"""Attention in which all heads share one cached vector, and the choice of the summaries that it sees."""

from __future__ import annotations

from collections.abc import Sequence

from kogen.dsl.graph import Latent, Node, Selection
from kogen.dsl.operators import heads, scale_of, sinks_of
from kogen.dsl.rotary import Rope
from kogen.dsl.tensor import Parameter, Tensor, flat, headed, make, node_of, positive, refuse

MAX_ENTRY, MAX_SELECTING, MAX_SELECTED = 1024, 256, 1 << 16
Parts = Tensor | Sequence[Tensor]


def latent_attention(
    q: Parts,
    entry: Parts,
    scale: float | None = None,
    window: int | None = None,
    sinks: Parameter | None = None,
    summary: Parts | None = None,
    every: int | None = None,
    chosen: Tensor | None = None,
    unturn: Rope | None = None,
) -> Tensor:
    """Causal attention with one `entry` a token, which is every head's key. Its first part is also the value.

    Each part is split into heads: one for an entry or a summary. A token also sees the `summary` of the last of
    `every` tokens, for each such group that is whole, or only those `chosen` by `kg.select`. `unturn` takes the
    token's own rotation off the result, for values that were rotated as keys. The rest is as in `kg.attention`.
    """
    queries, entries, summaries = _parts(q), _parts(entry), () if summary is None else _parts(summary)
    widths, count = [part.width for part in queries], queries[0].heads
    for parts, wanted in ((queries, count), (entries, 1), (summaries or entries, 1)):
        if [(part.heads, part.width) for part in parts] != [(wanted, width) for width in widths]:
            shapes = " and ".join(part.shape for part in parts)
            refuse(f"latent_attention needs {wanted} head(s) of {widths} elements here, not {shapes}")
    if sum(widths) > MAX_ENTRY:
        refuse(f"an entry has up to {MAX_ENTRY} elements, not {sum(widths)}")
    if (summary is None) != (every is None):
        refuse("a summary and `every` go together")
    selection = () if chosen is None else (node_of(chosen, "latent_attention"),)
    if any(node.op != "select" or node.attribute.every != every for node in selection):
        refuse("`chosen` takes the result of a kg.select with the same `every`")
    if unturn is not None and not (isinstance(unturn, Rope) and unturn.pairs == "adjacent" and unturn.fits(widths[0])):
        refuse(f"`unturn` takes a kg.Rope of adjacent pairs within the value's {widths[0]} elements, not {unturn!r}")
    seen, step = (None if n is None else positive(n, name) for n, name in ((window, "window"), (every, "every")))
    settings = Latent(seen, scale_of(scale, sum(widths)), len(widths), step or 0, unturn)
    inputs = (*queries, *entries, *summaries, *selection, *sinks_of(sinks, count))
    return make("attention", inputs, count * widths[0], attribute=settings)


def select(q: Tensor, weights: Tensor, key: Tensor, every: int, count: int) -> Tensor:
    """The `count` best of the whole groups of `every` tokens so far, the first among equals, for `latent_attention`.

    A group has the `key` of its last token. Its score is the sum over the heads of `weights * relu(q . key)`.
    """
    query, own, shares = headed(q, "select"), headed(key, "select"), flat(weights, "select")
    if (own.heads, own.width, shares.width) != (1, query.width, query.heads):
        refuse(f"select by {query.shape} takes a weight a head and one key, not {shares.shape} and {own.shape}")
    if max(query.heads, query.width) > MAX_SELECTING or positive(count, "count") > MAX_SELECTED:
        refuse(f"select takes up to {MAX_SELECTING} heads of {MAX_SELECTING}, and chooses up to {MAX_SELECTED:,}")
    settings = Selection(int(count), positive(every, "every"))
    return make("select", (query, heads(weights, query.heads).node, own), int(count), attribute=settings)


def _parts(x: Parts) -> tuple[Node, ...]:
    return tuple(headed(part, "latent_attention") for part in (x if isinstance(x, Sequence) and x else [x]))
