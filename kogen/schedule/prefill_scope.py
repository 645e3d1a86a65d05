"""What prefill knows of a decode schedule. It refuses all else, so that nothing is left out of a pass unnoticed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import fields
from itertools import chain
from typing import Any

from kogen.dsl.meaning import ELEMENTWISE
from kogen.dsl.rotary import Rope
from kogen.errors import ScheduleError
from kogen.schedule.formula import Formula
from kogen.schedule.program import Routine, Schedule
from kogen.schedule.tasks import Attention, Output, Projection, Route, Sweep, Task
from kogen.schedule.values import RopeTable, Value

WAY_OUT = "read the prompt through the decode kernel"
_ANYWHERE = {*ELEMENTWISE, "constant", "received", "vector"}
_IN_SWEEPS = _ANYWHERE | {"kept", "ranks", "lookup", "reduction", "mixed_vector"}
_IN_OUTPUTS = _IN_SWEEPS | {"dot", "expert_vector", "expert_weight"}
_IN_HEADS = _ANYWHERE | {"sum", "max", "rope"}
_IN_ROUTES = _ANYWHERE | {"sum", "max", "top_k", "top_groups", "hashed"}
# The fields that prefill follows, or that concern the decode kernel alone. Any other must have its default.
_FIELDS: dict[type, str] = {
    Schedule: "target weight_type grid stream placement shared routines packed exchanges rope_tables vocabulary "
    "weight_bytes exchange_bytes copied_bytes cache_bytes_per_page trace_floats batch draft ranks links inbox_bytes",
    Routine: "name regions tasks settings",
    Projection: "name sweeps weights matrices outputs tiles group_tiles held_stages route",
    Attention: "name heads kv_heads head_dim window scale formulas value splits partials cache_offset page_bytes "
    "units_per_l2 slices run_tokens windows sinks",
    Route: "name experts chosen formula value",
    Sweep: "width stages chunk_stages reductions operand formula poll_rows together",
    Output: "value first_tile formula",
    Value: "name width role exchange kept node trace link slots",
    RopeTable: "rope head_dim offset",
    Rope: "theta pairs scaling factor original_context low_freq_factor high_freq_factor beta_fast beta_slow truncate "
    "amplitude",
}
_IN_WORDS = {"groups": "a grouped projection", "last": "a partial rotation"}


def require_known(schedule: Schedule) -> None:
    routines = schedule.routines[:-1]  # No pass reaches the epilogue.
    found = (f"{what}, in {task.name} of {one.name}" for one in routines for task in one.tasks for what in _task(task))
    if unknown := next(chain(found, _settings([schedule, *routines])), None):
        raise ScheduleError(f"prefill does not take {unknown}; {WAY_OUT}")


def _task(task: Task) -> Iterator[str]:
    if type(task) not in _FIELDS:
        yield f"a task of the kind {type(task).__name__}"
        return
    yield from _settings([task, *task.values])
    if not isinstance(task, Projection):
        yield from _operators(task.formulas, _IN_ROUTES if isinstance(task, Route) else _IN_HEADS)
        tables = [table for formula in task.formulas for table in formula.attributes("rope")]
        yield from _settings([*tables, *(table.rope for table in tables)])
        return
    yield from _settings([*task.sweeps, *task.outputs])
    yield from _operators((sweep.formula for sweep in task.sweeps), _IN_SWEEPS)
    yield from _operators((output.formula for output in task.outputs), _IN_OUTPUTS)
    matrices = (matrix for part in task.weights.copies[0] for matrix in part) if task.weights else ()
    if any(matrix.columns != task.sweeps[-1].width for matrix in matrices):
        yield "a matrix for a part of its input"
    if task.mixes and [term.op for sweep in task.sweeps for term in sweep.formula.terms] != ["received"]:
        yield "work on whole rows between an expert's two products"


def _settings(parts: Iterable[Any]) -> Iterator[str]:
    for part in parts:
        known = _FIELDS.get(type(part), "").split()
        others = (one for one in fields(part) if one.name not in known and getattr(part, one.name) != one.default)
        yield from (_IN_WORDS.get(one.name, f"the setting `{one.name}`") for one in others)


def _operators(formulas: Iterable[Formula], known: set[str]) -> Iterator[str]:
    return (f"the operator `{term.op}`" for formula in formulas for term in formula.terms if term.op not in known)
