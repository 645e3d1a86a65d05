"""Chooses attention's prefill kernels."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from kogen.ir.prefill import PrefillPhase
from kogen.ir.prefill_scope import PrefillScope
from kogen.ops.attention import phases, warpgroups

if TYPE_CHECKING:
    from kogen.ops.attention.task import AttentionTask


def plan_phases(task: AttentionTask, name: str, scope: PrefillScope, only_state: bool) -> Iterator[PrefillPhase]:
    tiling = warpgroups.find_tiling(task.head_dim, scope.target, bool(task.soft_cap)) if scope.warpgroups else None
    append = phases.plan_append(task, name, scope, makes_queries=not tiling and not only_state)
    if append.queries or task.states:  # A layer that shares another's cache has only queries.
        yield append
    if append.queries:
        yield phases.plan_attend(task, append.queries, name, scope)
    elif tiling and not only_state:
        yield warpgroups.plan_attend(task, tiling, name, scope)
