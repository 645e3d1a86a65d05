"""A timeline as one HTML file that needs nothing else."""

from __future__ import annotations

import base64
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from kogen.pages.colours import PHASE_COLOURS
from kogen.pages.files import render_page
from kogen.pages.tables import ReportTable
from kogen.profile.recording import Timeline
from kogen.profile.summary import KINDS
from kogen.profile.tracks import region_names, tracks
from kogen.render.abi import Phase

MOST_SPANS = 1_000_000
_MEANINGS = {
    Phase.WAIT: "polls an exchange",
    Phase.PREPARE: "makes an operand or a head",
    Phase.MULTIPLY: "multiplies weights that have arrived",
    Phase.STREAM: "waits for weights; the waits of a chunk are drawn as one, after its products",
    Phase.BARRIER: "waits for the block's other warps",
    Phase.FINISH: "finishes and publishes outputs",
    Phase.ATTEND: "reads and weighs the KV cache",
    Phase.MERGE: "awaits and joins the parts of a split attention",
    Phase.SAMPLE: "chooses the token",
}


def _packed(timeline: Timeline) -> dict[str, Any]:
    """`columns` is four arrays of 32-bit words, deflated: each span's nanoseconds, place, step and phase.

    A track's spans have no gaps, so its start gives all other times. A place is a region and one of its tasks.
    """
    found, regions = tracks(timeline), region_names(timeline.schedule)
    spans = np.concatenate([track.spans for track in found])
    keys, places = np.unique(spans["region"].astype(np.int64) << 16 | spans["task"], return_inverse=True)
    durations = np.concatenate([np.diff(track.edges) for track in found])
    columns = np.stack([durations, places, spans["step"], spans["phase"]]).astype("<u4")
    return {
        "position": timeline.position,
        "regions": regions,
        "places": [[key >> 16, timeline.task_name(key >> 16, key & 0xFFFF)] for key in keys.tolist()],
        "tracks": [{"block": track.block, "start": int(track.edges[0]), "spans": len(track.spans)} for track in found],
        "columns": base64.b64encode(zlib.compress(columns.tobytes())).decode(),
    }


def timeline_page(timeline: Timeline, title: str, lines: Sequence[str], tables: Sequence[ReportTable]) -> str:
    phases = [
        {"name": phase.name.lower(), "kind": KINDS[phase], "colour": PHASE_COLOURS[phase], "meaning": _MEANINGS[phase]}
        for phase in Phase
    ]
    return render_page(
        "timeline.html.j2",
        title=title,
        lines=lines,
        tables=tables,
        positions=range(timeline.position, timeline.position + timeline.steps),
        data={**_packed(timeline), "phases": phases},
    )
