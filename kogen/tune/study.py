"""The record of a sweep, which outlives its process and which several machines may write at once."""

from __future__ import annotations

import datetime
import hashlib
import os
import socket
import time
import uuid
from dataclasses import replace
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState, create_trial

from kogen.ir.graph import Graph
from kogen.ir.knobs import KNOBS, KnobSettings
from kogen.tune.harness import source_of
from kogen.tune.outcomes import PRUNED, Outcome, Trial
from kogen.tune.storage import Storage
from kogen.tune.workload import Workload

_FORMAT = 1
_LEASE_S = 600.0  # Longer than any candidate waits, compiles and runs.
_DETAIL_LENGTH = 400


def study_name(graph: Graph, workload: Workload, card: str) -> str:
    """Equal only for sweeps whose trials can be compared."""
    target = workload.default.target.with_memory(0)  # Its size differs between drivers, and changes no trial.
    knobs = [(knob.name, dict(knob.metadata)) for knob in KNOBS]
    parts = (_FORMAT, graph, target.model_dump_json(), card, workload.tokens, knobs, source_of(workload.default))
    text = chr(0).join(map(str, (*parts, *sorted(workload.fixed.items()))))
    return f"{target.name}-{workload.position}-{hashlib.sha256(text.encode()).hexdigest()[:16]}"


class Study:
    """A trial is written whole when it is claimed, and gets its result in one more write, so a kill tears nothing.

    A claim lapses when its process is gone or its lease runs out. The trial is then `unfinished`, and is tried again.
    """

    def __init__(self, url: str | None, name: str) -> None:
        self._storage = Storage(url, name)
        self.name, self.shown = name, self._storage.shown
        self._owner = {"host": socket.gethostname(), "pid": os.getpid(), "run": uuid.uuid4().hex}
        self._claimed: dict[int, tuple[int, Trial]] = {}

    def trials(self) -> list[Trial]:
        with self._storage.reporting():
            stored = self._storage.backend.get_all_trials(self._storage.study_id, deepcopy=False)
        return [self._view(trial) for trial in stored if "owner" in trial.user_attrs]

    def claim(self, knobs: KnobSettings, schedule: str) -> Trial:
        notes = {"knobs": dict(knobs), "schedule": schedule, "owner": self._owner, "expires": time.time() + _LEASE_S}
        ranges = {knob.name: _distribution(knob.metadata) for knob in KNOBS if knob.name in knobs}
        template = create_trial(state=TrialState.RUNNING, params=dict(knobs), distributions=ranges, user_attrs=notes)
        template.datetime_start = datetime.datetime.now()
        with self._storage.reporting():
            identity = self._storage.backend.create_new_trial(self._storage.study_id, template)
            trial = Trial(self._storage.backend.get_trial_number_from_id(identity), knobs, schedule, "running")
        self._claimed[trial.number] = identity, trial
        return trial

    def finish(self, trial: Trial, outcome: Outcome, detail: str = "", ratio: float | None = None) -> Trial:
        identity, _ = self._claimed.pop(trial.number)
        detail = " ".join(detail.split())[:_DETAIL_LENGTH]
        state = TrialState.COMPLETE if ratio else TrialState.PRUNED if outcome in PRUNED else TrialState.FAIL
        with self._storage.reporting():
            result = {"outcome": outcome, "detail": detail, "ratio": ratio}
            self._storage.backend.set_trial_user_attr(identity, "result", result)
            self._storage.backend.set_trial_state_values(identity, state, [ratio] if ratio else None)
        return replace(trial, outcome=outcome, detail=detail, ratio=ratio)

    def release(self) -> None:
        """Give up every open claim."""
        for _, trial in list(self._claimed.values()):
            self.finish(trial, "unfinished")

    def _view(self, trial: FrozenTrial) -> Trial:
        notes = trial.user_attrs
        result = notes.get("result") or {"outcome": "running" if self._is_held(notes) else "unfinished"}
        return Trial(trial.number, notes["knobs"], notes["schedule"], **result)

    def _is_held(self, notes: dict[str, Any]) -> bool:
        owner = notes["owner"]
        if owner == self._owner:
            return True
        if time.time() > notes["expires"]:
            return False
        if owner["host"] != self._owner["host"]:
            return True
        return owner["pid"] != os.getpid() and os.path.exists(f"/proc/{owner['pid']}")


def _distribution(metadata: Any) -> BaseDistribution:
    if "choices" in metadata:
        return CategoricalDistribution(metadata["choices"])
    return IntDistribution(*metadata["range"])
