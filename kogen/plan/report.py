"""A forecast in words, tables and JSON."""

from __future__ import annotations

import string
import textwrap
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from kogen.io.terminal import printable
from kogen.ir.schedule import Schedule
from kogen.models.quantising import describe
from kogen.pages.tables import kind_table, task_figures, task_table
from kogen.plan import several
from kogen.plan.chip import Block, Chip
from kogen.plan.forecast import CALIBRATED_ON, Forecast
from kogen.schedule.cost import Prediction
from kogen.target.isa import SM_NAMES

_BOTTLENECKS = {
    "memory": "memory; only fewer bytes or a faster card would gain much",
    "blocks": "blocks; too few of them, or too few stages in flight, to keep memory busy",
    "dequantising": "dequantising; the weights are there, and blocks take longer to multiply them than to read them",
    "exchanges": "exchanges; memory idles while each task of the critical path waits for the one before",
    "attention": "attention; memory idles while blocks work through the KV cache",
    "link": "link; memory idles while ranks wait for each other's sums",
}
_LINE_LENGTH = 116
_HEAD_LETTERS = string.digits + string.ascii_letters


def size(count: float) -> str:
    unit, name = next(
        (unit, name) for unit, name in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "B")) if count >= unit or unit == 1
    )
    return f"{count / unit:,.{2 if unit > 1 else 0}f} {name}"


def counted(gpus: int) -> str:
    return f"{gpus} GPUs" if gpus > 1 else f"{gpus} GPU"


def where(positions: range) -> str:
    return f"positions {positions[0]}-{positions[-1]}" if len(positions) > 1 else f"position {positions[0]}"


def title(plan: Forecast) -> str:
    ranks, cards = plan.schedule.ranks, plan.schedule.target.name
    if ranks.gpus > 1:
        cards = f"{'one of ' if ranks.emulated else ''}{ranks.gpus} x {cards}"
    if ranks.hosted > 1:
        cards += f", {ranks.hosted} ranks {'a' if ranks.gpus > 1 else 'on one'} GPU"
    return printable(f"{describe(plan.model, plan.weights)} on {cards}, {where(plan.positions)}")


def _per_gpu(plan: Forecast) -> str:
    return " per GPU" if plan.schedule.ranks.gpus > 1 else ""


def _fit_lines(plan: Forecast) -> list[str]:
    fit = plan.fit
    tokens = fit.cache_tokens if fit.cache_bytes == fit.most_cache_bytes else fit.context
    verdict = "fits" if fit.fits else f"does not fit, by {size(fit.needed_bytes - fit.memory_bytes)}"
    lines = [
        f"{verdict}: {size(fit.needed_bytes)} of {size(fit.memory_bytes)}{_per_gpu(plan)} (weights "
        f"{size(fit.weight_bytes)}, KV cache {size(fit.cache_bytes)} for {tokens:,} tokens, other "
        f"{size(fit.other_bytes)})"
    ]
    if fit.fits and fit.filter_bytes:
        without = "" if fit.filter_fits else ", which do not fit, so the full head runs"
        lines.append(f"the head filter takes {size(fit.filter_bytes)} more{without}")
    if fit.fits and fit.most_cache_bytes > fit.cache_bytes:
        lines.append(f"the KV cache grows on demand to {size(fit.most_cache_bytes)}, for {fit.cache_tokens:,} tokens")
    if fit.longest_context:
        trained = f" (the model's own is {plan.trained_context:,})" if plan.trained_context else ""
        lines.append(f"longest context that fits: {fit.longest_context:,} tokens{trained}")
    else:
        lines.append("no context fits, so no speed is predicted")
    if gpus := plan.fewest_gpus:
        apart = ", without --shared-gpu" if plan.parallel.shared_gpu else ""
        lines.append(f"the fewest that it fits: {counted(gpus)}; give --tp {gpus}{apart}")
    elif not fit.fits:
        lower = "lower --context, or " if fit.longest_context else ""
        lines.append(f"no --tp makes it fit; {lower}choose a larger target or a smaller model")
    return lines


def link_words(schedule: Schedule) -> str:
    kind, us = schedule.link_kind, f"{schedule.ranks.link_ns / 1e3:g} us"
    if kind == "emulated":
        return f"emulated, with a latency of {us}"
    if kind == "memory":
        return f"the GPU's own memory, with an assumed latency of {us}"
    link = schedule.target.link
    return f"{kind} {link.topology}, {link.bytes_per_s / 1e9:g} GB/s, with an assumed latency of {us}"


def caveats(plan: Forecast) -> list[str]:
    derived = "the inner loops' costs are derived from machine code, and the others"
    costs = derived if plan.schedule.target.derived_costs else "these costs"
    other = f"the cost model was calibrated on another card ({CALIBRATED_ON}); {costs} are assumed"
    link = "the costs of all-reduces were fitted to an emulated link; no real one was measured"
    found = [] if plan.calibrated else [other]
    return [*found, link] if plan.has_real_link else found


def headlines(plan: Forecast) -> list[str]:
    target, prediction = plan.schedule.target, plan.prediction
    lines = [*_fit_lines(plan), f"a token reads {size(plan.bytes_per_token)}{_per_gpu(plan)}"]
    if not prediction or not plan.bottleneck:
        return lines
    lines.append(
        f"predicted: {prediction.us_per_token:,.1f} us a token, {1e6 / prediction.us_per_token:,.0f} tokens/s, "
        f"{prediction.share:.1%} of the descriptor's read rate, {target.memory.read_bytes_per_s / 1e9:,.0f} GB/s"
        f"{_per_gpu(plan)}"
    )
    if link := plan.link:
        lines.append(
            f"link: {link_words(plan.schedule)}; predicted: {link.exposed_us:,.1f} us a token exposed to it "
            f"({link.exposed_us / prediction.us_per_token:.1%})"
        )
    lines.append(f"predicted bottleneck: {_BOTTLENECKS[plan.bottleneck]}")
    return [*lines, *(several.headlines(plan.several) if plan.several else []), *caveats(plan)]


def chip_title(plan: Forecast) -> str:
    grid, target, ranks = plan.schedule.grid, plan.schedule.target, plan.schedule.ranks
    blocks = f"{ranks.hosted} ranks of {grid.blocks} blocks" if ranks.hosted > 1 else f"{grid.blocks} blocks"
    return f"{blocks} on {target.compute.sms} {SM_NAMES[target.vendor]}{_per_gpu(plan)}"


def _rank_span(blocks: Sequence[Block]) -> str:
    first, last = blocks[0].rank, blocks[-1].rank
    return f"ranks {first}-{last}" if last > first else f"rank {first}"


def _head_letter(block: Block) -> str:
    if len(block.kv_heads) != 1:
        return "+" if block.kv_heads else "-"
    return _HEAD_LETTERS[block.kv_heads[0] % len(_HEAD_LETTERS)]


def _drawing(plan: Forecast, chip: Chip) -> str:
    most = max(block.weight_bytes for block in chip.blocks) or 1
    total = sum(block.weight_bytes for block in chip.blocks) or 1
    clusters = [cluster for side in chip.sides for cluster in side.clusters]
    names = {cluster.name: ", ".join(filter(None, (cluster.name, cluster.cache))) for cluster in clusters}
    label, width = max(map(len, names.values())), max(len(cluster.blocks) + cluster.idle_sms for cluster in clusters)
    lines = [
        f"{chip_title(plan)}, a letter each: weight bytes (# the most, else tenths of that; . no block), then KV head"
    ]
    for side in chip.sides:
        lines.append(f"  {side.name}: {side.holds}")
        for cluster in side.clusters:
            blocks, idle = cluster.blocks, "." * cluster.idle_sms
            loads = "".join("0123456789#"[round(10 * block.weight_bytes / most)] for block in blocks) + idle
            heads = "".join(map(_head_letter, blocks)) + idle
            part = sum(block.weight_bytes for block in blocks) / total
            ranks = _rank_span(blocks) if blocks and plan.schedule.ranks.hosted > 1 else ""
            lines.append(
                f"    {names[cluster.name]:{label}}  {loads:{width}} {part:6.1%}  {heads:{width}}  {ranks}".rstrip()
            )
    return "\n".join([*lines, *(f"  {note}" for note in chip.notes)])


def _critical_paths(plan: Forecast, prediction: Prediction) -> str:
    lines = ["Predicted critical path"]
    for routine in plan.schedule.routines[1:-1]:
        tasks = [task for task in prediction.tasks if task.routine == routine.name]
        path = [task for task in tasks if not task.beside_us]
        us = sum(sum(task.us.values()) for task in path) / len(routine.regions)
        words = f"{routine.name}, {len(path)} tasks in {us:,.1f} us: {' > '.join(task.task for task in path)}"
        if beside := [task.task for task in tasks if task.beside_us]:
            words += f"; beside it: {', '.join(beside)}"
        lines += textwrap.wrap(words, _LINE_LENGTH, initial_indent="  ", subsequent_indent="    ")
    return "\n".join(lines)


def as_text(plan: Forecast, chip: Chip) -> str:
    parts = ["\n  ".join([title(plan), *headlines(plan)])]
    if plan.several:
        parts += map(str, several.tables(plan.several))
    elif plan.prediction:
        parts.append(str(kind_table("Predicted time of a token by kind", plan.prediction)))
        parts.append(_critical_paths(plan, plan.prediction))
        parts.append(str(task_table("Predicted time by task, in us", plan.prediction.tasks)))
    return "\n\n".join([*parts, _drawing(plan, chip)])


def fit_figures(plan: Forecast) -> dict[str, Any]:
    # Users' scripts read the number of batch slots under the key `seats`.
    figures = {"seats" if name == "slots" else name: value for name, value in asdict(plan.fit).items()}
    return {"fits": plan.fit.fits, "needed_bytes": plan.fit.needed_bytes, **figures}


def link_figures(schedule: Schedule) -> dict[str, Any] | None:
    ranks = schedule.ranks
    link = {"kind": schedule.link_kind, "latency_us": ranks.link_ns / 1e3, "latency_assumed": not ranks.emulated}
    return link if ranks.count > 1 else None


def calibration_figures(plan: Forecast) -> dict[str, Any]:
    return {
        "calibrated_on": CALIBRATED_ON,
        "costs_assumed": not plan.calibrated,
        "link_uncalibrated": plan.has_real_link,
    }


def as_figures(plan: Forecast, chip: Chip) -> dict[str, Any]:
    target, ranks, prediction = plan.schedule.target, plan.schedule.ranks, plan.prediction
    predicted = prediction and {
        "us_per_token": prediction.us_per_token,
        "tokens_per_s": 1e6 / prediction.us_per_token,
        "read_gb_s": target.memory.read_bytes_per_s / 1e9,
        "share": prediction.share,
        "bottleneck": plan.bottleneck,
        "link_exposed_us": plan.link.exposed_us if plan.link else 0.0,
        **calibration_figures(plan),
        "us_by_kind": prediction.by_kind,
        "tasks": list(map(task_figures, prediction.tasks)),
        **(several.as_figures(plan.several) if plan.several else {}),
    }
    return {
        "model": plan.model,
        "weights": plan.weights,
        "target": target.name,
        "gpus": ranks.gpus,
        "ranks": ranks.count,
        "ranks_per_gpu": ranks.hosted,
        "link": link_figures(plan.schedule),
        "position": plan.positions.start,
        "tokens": len(plan.positions),
        "tuned": dict(plan.tuning.knobs) if plan.tuning else {},
        "fit": {**fit_figures(plan), "fewest_gpus": plan.fewest_gpus},
        "bytes_per_token": plan.bytes_per_token,
        "blocks": len(chip.blocks),
        "sms": target.compute.sms,
        "predicted": predicted,
    }
