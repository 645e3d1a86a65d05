"""A profile in words, tables and JSON."""

from __future__ import annotations

from typing import Any

from kogen.io.terminal import printable
from kogen.models.quantising import describe
from kogen.pages.tables import ReportTable, kind_table, task_figures, task_table
from kogen.profile.measurement import Profile
from kogen.profile.recording import Timeline
from kogen.profile.summary import breakdown, phase_times


def _phases(timeline: Timeline) -> list[dict[str, float]]:
    return [{phase.name.lower(): us for phase, us in task.items()} for task in phase_times(timeline, 0).values()]


def _positions(first: int, count: int) -> str:
    return f"positions {first}-{first + count - 1}" if count > 1 else f"position {first}"


def title(profile: Profile) -> str:
    return printable(f"{describe(profile.model, profile.weights)} on {profile.timeline.card}")


def _rows(timeline: Timeline) -> str | None:
    requests, drafts = timeline.schedule.slots, timeline.schedule.drafts_of_each
    step = f"each token here is a step of {requests * (1 + drafts)} rows"
    return f"{step} (requests: {requests}, drafts of each: {drafts})" if timeline.schedule.batch else None


def speeds(profile: Profile) -> list[str]:
    timeline, plain = profile.timeline, profile.plain_positions
    marked = breakdown(timeline).us_per_token
    return [
        f"without marks: {profile.plain_us:,.1f} us a token, {1e6 / profile.plain_us:,.0f} tokens/s "
        f"({_positions(plain.start, len(plain))}, timed from the host)",
        f"with marks: {marked:,.1f} us a token, {marked / profile.plain_us - 1:+.1%} "
        f"({_positions(timeline.position, timeline.steps)}, timed in the kernel)",
        *filter(None, [_rows(timeline), profile.parallel.caveat]),
        *(["the timeline is that of the first rank"] if timeline.schedule.ranks.present > 1 else []),
    ]


def tables(timeline: Timeline) -> list[ReportTable]:
    times = breakdown(timeline)
    return [
        kind_table("A token of block 0 by kind, with marks", times),
        task_table("By task and phase, in us", times.tasks, _phases(timeline)),
    ]


def as_text(profile: Profile) -> str:
    return "\n\n".join(["\n  ".join([title(profile), *speeds(profile)]), *map(str, tables(profile.timeline))])


def as_figures(profile: Profile) -> dict[str, Any]:
    timeline, plain = profile.timeline, profile.plain_positions
    times = breakdown(timeline)
    tasks = zip(times.tasks, _phases(timeline), strict=True)
    return {
        "model": profile.model,
        "random_weights": profile.random_weights,
        "weights": profile.weights,
        "card": timeline.card,
        **vars(profile.parallel),
        "without_marks": {"position": plain.start, "tokens": len(plain), "us_per_token": profile.plain_us},
        "with_marks": {
            "position": timeline.position,
            "tokens": timeline.steps,
            "us_per_token": times.us_per_token,
            "us_by_kind": times.by_kind,
            "tasks": [{**task_figures(task), "us_by_phase": phases} for task, phases in tasks],
        },
    }
