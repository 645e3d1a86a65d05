"""Speed against the number of GPUs, in words, a table and JSON."""

from __future__ import annotations

from typing import Any

from kogen.io.terminal import printable
from kogen.models.quantising import describe
from kogen.pages.tables import ReportTable, Row
from kogen.plan import report
from kogen.plan.scaling import SCHEMES, Point, Scaling, Scheme

_MEANINGS: dict[Scheme, str] = {
    "TP": "tensor parallelism, where every all-reduce is awaited at once",
    "DTP": "Delayed Tensor Parallelism, where sums arrive layers later",
}
_CHANGES: dict[Scheme, str] = {
    "TP": "the model was trained for its delay",
    "DTP": "the model would have to be trained for a delay",
}


def title(scaling: Scaling) -> str:
    plan = scaling.largest
    model = describe(plan.model, plan.weights)
    return printable(f"{model} on {plan.schedule.target.name}, {report.where(plan.positions)}")


def label(scaling: Scaling, scheme: Scheme) -> str:
    return f"{scheme} ({'as written' if scheme == scaling.as_written else 'changed'})"


def speed(point: Point, scheme: Scheme) -> str:
    return f"{point.tokens_per_s(scheme):,.0f}" if point.predictions else "-"


def needs(point: Point) -> str:
    return report.size(point.plan.fit.needed_bytes) if point.plan else "-"


def verdict(point: Point) -> str:
    return "fits" if point.predictions else "does not fit" if point.plan else "not allowed"


def _why_not(point: Point) -> str | None:
    if not point.plan:
        return point.refusal
    if (fit := point.plan.fit).fits:
        return None
    shorter = f"; a context of {fit.longest_context:,} tokens would" if fit.longest_context else ""
    return f"does not fit, by {report.size(fit.needed_bytes - fit.memory_bytes)} per GPU{shorter}"


def notes(scaling: Scaling) -> list[str]:
    plan = scaling.largest
    lines = [f"{report.counted(point.gpus)}: {why}" for point in scaling.points if (why := _why_not(point))]
    for scheme in SCHEMES:
        written = scheme == scaling.as_written
        status = "is the model as written" if written else f"changes the function ({_CHANGES[scheme]})"
        lines.append(f"{scheme} {status}: {_MEANINGS[scheme]}")
    lines.append(
        f"fit is for a context of {plan.fit.context:,} tokens, in {report.size(plan.fit.memory_bytes)} per GPU"
    )
    if plan.schedule.ranks.gpus > 1:
        lines.append(f"link: {report.link_words(plan.schedule)}")
    if tuned := [report.counted(point.gpus) for point in scaling.points if point.plan and point.plan.tuning]:
        lines.append(f"tuned knobs apply only to {', '.join(tuned)}; --no-tuned leaves them out")
    return [printable(line) for line in (*lines, *report.caveats(plan))]


def as_text(scaling: Scaling) -> str:
    header = ("GPUs", *(label(scaling, scheme) for scheme in SCHEMES), "per GPU", "fit")
    rows = (
        Row((str(point.gpus), *(speed(point, scheme) for scheme in SCHEMES), needs(point), verdict(point)))
        for point in scaling.points
    )
    table = ReportTable("Predicted tokens/s", header, tuple(rows))
    return "\n\n".join([title(scaling), str(table), "\n".join(notes(scaling))])


def _point_figures(point: Point) -> dict[str, Any]:
    plan = point.plan
    predicted = {
        scheme.lower(): {
            "us_per_token": one.us_per_token,
            "tokens_per_s": point.tokens_per_s(scheme),
            "share": one.share,
        }
        for scheme, one in point.predictions.items()
    }
    return {
        "gpus": point.gpus,
        "why_not": _why_not(point),
        "tuned": dict(plan.tuning.knobs) if plan and plan.tuning else {},
        "fit": plan and report.fit_figures(plan),
        "bytes_per_token": plan and plan.bytes_per_token,
        "link": plan and report.link_figures(plan.schedule),
        "predicted": predicted or None,
    }


def as_figures(scaling: Scaling) -> dict[str, Any]:
    plan = scaling.largest
    return {
        "model": plan.model,
        "weights": plan.weights,
        "target": plan.schedule.target.name,
        "position": plan.positions.start,
        "tokens": len(plan.positions),
        "as_written": scaling.as_written.lower(),
        **report.calibration_figures(plan),
        "scaling": list(map(_point_figures, scaling.points)),
    }
