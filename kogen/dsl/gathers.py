"""The operators whose elements come from other places of a vector, or from earlier tokens."""

from __future__ import annotations

import math
from functools import reduce
from itertools import accumulate
from numbers import Real

from kogen.dsl.graph import Sinkhorn, Take
from kogen.dsl.tensor import Parameter, Tensor, flat, make, natural, plain, positive, refuse, weight_of

MAX_SINKHORN_SIZE = 8


def take(x: Tensor, width: int, first: int = 0, span: int | None = None, repeat: int = 1) -> Tensor:
    """`width` elements, of which the nth is `x[first + n // repeat % span]`. By default the span is not repeated."""
    source, width, repeat = flat(x, "take"), positive(width, "width"), positive(repeat, "repeat")
    span = -(-width // repeat) if span is None else positive(span, "span")
    if natural(first, "first") + span > source.width:
        refuse(f"take reads elements {first} to {first + span - 1}, but the tensor has {source.width}")
    return make("take", (source,), width, attribute=Take(int(first), span, repeat, 0, width))


def concat(*parts: Tensor) -> Tensor:
    """The vectors, end to end."""
    sources = [flat(part, "concat") for part in parts] or refuse("concat takes at least one tensor")
    *starts, width = accumulate((source.width for source in sources), initial=0)
    places = (Take(0, source.width, 1, at, source.width) for source, at in zip(sources, starts, strict=True))
    return reduce(Tensor.__add__, (make("take", (x,), width, 0, at) for x, at in zip(sources, places, strict=True)))


def sinkhorn(x: Tensor, iterations: int, eps: float) -> Tensor:
    """A square matrix, row by row, whose rows and columns each sum to nearly 1.

    It starts as `eps` plus the softmax of each row of `x`. Then columns and rows are divided by `eps` plus their sums
    in turn, the columns `iterations` times.
    """
    source = flat(x, "sinkhorn")
    if (size := math.isqrt(source.width)) ** 2 != source.width or size > MAX_SINKHORN_SIZE:
        refuse(f"sinkhorn takes a square of up to {MAX_SINKHORN_SIZE} rows, not {source.width} elements")
    if not (isinstance(eps, Real) and 0 <= float(eps) <= 1):
        refuse(f"eps must be a number from 0 to 1, not {eps!r}")
    return make("sinkhorn", (source,), source.width, 0, Sinkhorn(size, positive(iterations, "iterations"), float(eps)))


def pool(values: Tensor, gates: Tensor, bias: Parameter, every: int, overlap: bool = False) -> Tensor:
    """At the last of `every` tokens, each element's mean over them, weighted by the softmax of its gate. Else zero.

    `bias` is [every, width], and adds to the gates by their place in the group. With `overlap` the result is half as
    wide: it pools the group's second halves together with the first halves of the group before.
    """
    sources = flat(values, "pool"), flat(gates, "pool")
    if sources[0].width != sources[1].width or (overlap and sources[0].width % 2):
        refuse(f"pool of {sources[0].shape} by {sources[1].shape}: widths must be equal, and even for an overlap")
    table = weight_of(plain(bias, "pool"), (positive(every, "every"), sources[0].width), "table")
    return make("pool", sources, sources[0].width // (2 if overlap else 1), attribute=table)


def recalled(width: int) -> Tensor:
    """In a model's `mtp`, before its layers: what the model's own last layer gave for the token before this one.

    There, a token has the position of the one before it, and the first token is left out.
    """
    return make("recalled", (), positive(width, "width"))
