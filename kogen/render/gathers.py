"""How a thread gathers what its element needs."""

from __future__ import annotations

from kogen.dsl.graph import Sinkhorn, Take
from kogen.render.spelling import address, channel, history_type, literal, row_start
from kogen.schedule.formula import Formula
from kogen.schedule.values import Gather, Packed


def polls(formula: Formula) -> list[str]:
    """One wait for all of its takes."""
    takes = formula.attributes("take")
    lines = [f"Awaited {_name(take, formula)}{{{channel(take.sources[0])}, {_index(take)}}};" for take in takes]
    return lines + [f"await_words(b, {', '.join(_name(take, formula) for take in takes)});"] * bool(takes)


def gathered(gather: Gather, formula: Formula) -> str:
    settings, sources = gather.settings, gather.sources
    if isinstance(settings, Take):
        value = f"payload({_name(gather, formula)}.word)"
        return value if settings.count == gather.width else f"({_place(settings)} < {settings.count} ? {value} : 0.0f)"
    if isinstance(settings, Sinkhorn):
        square = f"Square<{settings.size}>(b, {channel(sources[0])}, {row_start(sources[0])})"
        return f"{square}.balanced({settings.iterations}, {literal(settings.eps)}, column)"
    assert gather.history is not None
    past = history_type(gather.history)
    if isinstance(settings, Packed):
        sizes = f"{past}, {gather.width}, {sources[0].width // gather.width}, {settings.first.shape[0]}"
        return f"pool<{sizes}>(b, {', '.join(map(channel, sources))}, {address(settings, 'float')}, row, column)"
    return f"recall<{past}>(b, row, column)"


def _name(take: Gather, formula: Formula) -> str:
    return f"x{formula.attributes('take').index(take)}_{take.sources[0].name}"


def _place(take: Take) -> str:
    return f"u32(column - {take.at})" if take.at else "u32(column)"


def _index(gather: Gather) -> str:
    """Every thread waits, also one whose element is zero."""
    take = gather.settings
    assert isinstance(take, Take)
    place = _place(take) if take.count == gather.width else f"lesser({_place(take)}, {take.count - 1}u)"
    place += f" / {take.repeat}" * (take.repeat > 1) + f" % {take.span}" * (take.repeat * take.span < take.count)
    return row_start(gather.sources[0]) + f" + {take.first}" * bool(take.first) + f" + int({place})" * (take.span > 1)
