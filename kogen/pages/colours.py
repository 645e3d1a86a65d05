"""A phase has a shade of its kind's colour, so that a profile and a plan read alike."""

from kogen.ir.clock import Activity
from kogen.render.abi import Phase

KIND_COLOURS: dict[Activity, str] = {
    "streaming": "#2b6cb0",
    "waiting": "#e8833a",
    "attention": "#8e5cc4",
    "sampling": "#d6336c",
    "arithmetic": "#2f9e6e",
}
PHASE_COLOURS: dict[Phase, str] = {
    Phase.WAIT: KIND_COLOURS["waiting"],
    Phase.PREPARE: "#9bd9b4",
    Phase.MULTIPLY: KIND_COLOURS["streaming"],
    Phase.STREAM: "#9cc7ee",
    Phase.BARRIER: "#f7d08a",
    Phase.FINISH: KIND_COLOURS["arithmetic"],
    Phase.ATTEND: KIND_COLOURS["attention"],
    Phase.MERGE: "#d3b8ee",
    Phase.SAMPLE: KIND_COLOURS["sampling"],
}
