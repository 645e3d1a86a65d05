"""The operators that move data between elements: projections, lookups, heads, RoPE and attention."""

from __future__ import annotations

from dataclasses import replace
from numbers import Real

from kogen.dsl.graph import Attention, Node, Pattern
from kogen.dsl.meaning import ELEMENTWISE
from kogen.dsl.rotary import Rope
from kogen.dsl.tensor import (
    Ids,
    Parameter,
    Tensor,
    flat,
    headed,
    make,
    names_of,
    natural,
    node_of,
    plain,
    positive,
    refuse,
    route_of,
    vector_node,
    weight_of,
)

GROUP_STEP = 8  # No tile of any target then lies in two groups.


def positions() -> Ids:
    """Each token's position, from 0, for a learned position table."""
    return Ids("positions")


def tied(*weights: Parameter) -> Parameter:
    """One tensor under several names. The checkpoint may hold any of them; those it holds must be equal."""
    names = [name for weight in weights for name in names_of(plain(weight, "tied"))]
    if any(weight._lanes for weight in weights):
        refuse("tie the weights first, and then give them to `own`")
    return Parameter(*names)


def vector(weight: Parameter, like: Tensor) -> Tensor:
    """A weight as long as the last axis of `like`, as a tensor: `1 + kg.vector(w.weight, like=x)`."""
    return Tensor(vector_node(weight, node_of(like, "vector"), "bias"))


def scalar(weight: Parameter, index: int = 0, count: int = 1) -> Tensor:
    """Element `index` of a weight that has `count`, as one number a row."""
    whole = weight_of(plain(weight, "scalar"), (positive(count, "count"),), "gain")
    if natural(index, "index") >= count:
        refuse(f"a weight of {count} elements has no element {index}")
    return make("scalar", (), 0, attribute=whole.piece(int(index), 1))


def embedding(ids: Ids, table: Parameter, count: int, width: int) -> Tensor:
    """Row `ids` of a [count, width] table."""
    if not isinstance(ids, Ids):
        refuse(f"embedding takes the model's tokens or kg.positions(), not {ids!r}")
    shape = (positive(count, "count"), positive(width, "width"))
    return make("embedding", (ids.node,), shape[1], attribute=weight_of(plain(table, "embedding"), shape, "matrix"))


def linear(x: Tensor, weight: Parameter, width: int, bias: Parameter | None = None, transposed: bool = False) -> Tensor:
    """`x @ weight.T + bias`. The weight is stored [width, x.width], or [x.width, width] if `transposed`."""
    source = flat(x, "linear")
    width = positive(width, "width")
    shape = (source.width, width) if transposed else (width, source.width)
    matrix = weight_of(weight, shape, "matrix", bool(transposed))
    product = make("linear", (source, *route_of(weight)), width, attribute=matrix)
    return product if bias is None else product + vector(bias, like=product)


def grouped_linear(
    x: Tensor, weight: Parameter, width: int, groups: int, transposed: bool = False, rows: tuple[int, int] | None = None
) -> Tensor:
    """Each of `groups` equal parts of `x` has a matrix of its own, and makes one part of the result.

    The matrices are stored one below the other, each [outputs, inputs], or [inputs, outputs] if `transposed`. With
    `rows=(first, period)`, a group has `period` stored rows, and its matrix starts at row `first` of them.
    """
    source, width, groups = flat(x, "grouped_linear"), positive(width, "width"), positive(groups, "groups")
    if source.width % (groups * GROUP_STEP) or width % (groups * GROUP_STEP):
        refuse(
            f"{groups} groups must each have a multiple of {GROUP_STEP} of {source.width} inputs and {width} outputs"
        )
    run, columns = (source.width // groups, width // groups)[:: 1 if transposed else -1]
    first, period = (natural(number, "each of rows") for number in rows or (0, run))
    if first + run > period:
        refuse(f"a group's {period} stored rows have no {run} from row {first} on")
    matrix = weight_of(plain(weight, "grouped_linear"), (groups * period, columns), "matrix")
    pattern = Pattern(period, first, run) if run < period else None
    matrix = replace(matrix, stop=width, pattern=pattern, turned=groups * bool(transposed))
    return make("linear", (source,), width, attribute=matrix)


def split(x: Tensor, *widths: int, repeats: int = 1) -> tuple[Tensor, ...]:
    """Cut the result of a fused projection into consecutive parts of these widths.

    If the parts take turns, `repeats` times, each result has all of its turns: `split(x, 1, 1, repeats=n)`.
    """
    source = flat(x, "split")
    sizes = [positive(width, "a part's width") for width in widths]
    if sum(sizes) * positive(repeats, "repeats") != source.width:
        refuse(f"split into {sizes}, which makes {sum(sizes) * repeats}, but the tensor's width is {source.width}")
    return tuple(Tensor(_part(source, Pattern(sum(sizes), sum(sizes[:n]), size), {})) for n, size in enumerate(sizes))


def _part(node: Node, part: Pattern, done: dict[Node, Node]) -> Node:
    """Columns of a projection's result are rows of its weights, so the cut moves into the weights."""
    if not node.width:
        return node
    if node not in done:
        width, weight = node.width // part.period * part.run, node.attribute
        if node.op in ELEMENTWISE:
            done[node] = replace(node, width=width, inputs=tuple(_part(x, part, done) for x in node.inputs))
        elif node.op not in ("linear", "vector") or node.groups > 1:
            refuse(f"split takes the result of kg.linear, or element-wise work on it; this comes from {node.op}")
        elif part.period == node.width:
            first = weight.start + part.first
            done[node] = replace(node, width=width, attribute=replace(weight, start=first, stop=first + width))
        elif weight.rows == weight.all_rows and not (weight.pattern or weight.turned):
            done[node] = replace(node, width=width, attribute=replace(weight, stop=width, pattern=part))
        else:
            refuse("a split with repeats takes a whole projection, not a part of one")
    return done[node]


def heads(x: Tensor, head_dim: int) -> Tensor:
    """View a vector as heads of `head_dim`. Norms and reductions then work on each head."""
    source = flat(x, "heads")
    head_dim = positive(head_dim, "head_dim")
    if source.width % head_dim:
        refuse(f"a width of {source.width} is not a whole number of heads of {head_dim}")
    return make("heads", (source,), head_dim, source.width // head_dim)


def rope(x: Tensor, settings: Rope) -> Tensor:
    """Rotate pairs of each head's elements by angles that grow with the position."""
    source = headed(x, "rope")
    if not isinstance(settings, Rope):
        refuse(f"rope takes a kg.Rope, not {settings!r}")
    if source.width % 2:
        refuse(f"rope rotates pairs, so it needs an even head size, not {source.width}")
    if not settings.fits(source.width):
        refuse(f"rope cannot rotate the last {settings.last} of {source.width} elements")
    return make("rope", (source,), source.width, source.heads, settings)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window: int | None = None,
    scale: float | None = None,
    sinks: Parameter | None = None,
) -> Tensor:
    """Causal grouped-query attention, with the heads joined again.

    A token sees itself and the `window - 1` tokens before it, or all of them. `scale` defaults to 1/sqrt(head size).
    `sinks` has a score for each query head, which takes its share of the softmax and has no value.
    """
    query, key, value = (headed(x, "attention") for x in (q, k, v))
    if key.shape != value.shape or query.width != key.width or query.heads % key.heads:
        refuse(
            f"attention of q {query.shape}, k {key.shape} and v {value.shape}: head sizes must be equal, "
            "k and v need the same heads, and q a multiple of them"
        )
    settings = Attention(None if window is None else positive(window, "window"), scale_of(scale, query.width))
    inputs = (query, key, value, *sinks_of(sinks, query.heads))
    return make("attention", inputs, query.heads * query.width, attribute=settings)


def scale_of(scale: float | None, head_dim: int) -> float:
    if scale is not None and not (isinstance(scale, Real) and abs(scale) < 1e30):
        refuse(f"scale must be a number of size below 1e30, not {scale!r}")
    return float(head_dim**-0.5 if scale is None else scale)


def sinks_of(sinks: Parameter | None, count: int) -> tuple[Node, ...]:
    if sinks is None:
        return ()
    return (make("sinks", (), 1, count, weight_of(plain(sinks, "attention"), (count,), "bias")).node,)
