"""The files of a profile."""

from __future__ import annotations

import logging
from pathlib import Path

from kogen.io.digests import with_digest
from kogen.io.outputs import write_files
from kogen.profile import page, report, trace
from kogen.profile.measurement import Profile
from kogen.profile.recording import Timeline
from kogen.profile.tracks import first_tokens

TRACE, PAGE = "trace.json", "timeline.html"
_log = logging.getLogger("kogen")


def _within(timeline: Timeline, most_spans: int, name: str) -> Timeline:
    shown = first_tokens(timeline, most_spans)
    if shown.steps < timeline.steps:
        _log.warning("%s holds the first %d of the %d tokens, to stay quick to open", name, shown.steps, timeline.steps)
    return shown


def write_profile(profile: Profile, folder: Path, force: bool = False) -> None:
    timeline, title = profile.timeline, report.title(profile)
    events = "".join(trace.trace_pieces(_within(timeline, trace.MOST_SPANS, TRACE), title))
    shown = _within(timeline, page.MOST_SPANS, PAGE)
    html = page.timeline_page(shown, title, report.speeds(profile), report.tables(timeline))
    write_files(folder, {TRACE: with_digest(events, "json"), PAGE: with_digest(html, "markup")}, force)
