"""Finds the tuned knobs for a model and a target: in the project's `tuned/`, then among those that ship with kogen."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from kogen import resources
from kogen.compiler.tuned_file import Winner, read_winner, shapes_of
from kogen.errors import KogenError
from kogen.ir.knobs import KnobSettings, overrides
from kogen.models.source import Model
from kogen.target.schema import Target

PROJECT_FOLDER = Path("tuned")
_log = logging.getLogger("kogen")


@dataclass(frozen=True)
class Tuning:
    origin: str
    knobs: KnobSettings


@dataclass(frozen=True)
class Kernel:
    """Which of a model's kernels is tuned: that of `tp` GPUs, for one request or with several `rows`."""

    tp: int = 1
    rows: int = 1

    def file_name(self, name: str) -> str:
        return "-".join([name, *(f"{key}{count}" for key, count in asdict(self).items() if count > 1)])

    def __str__(self) -> str:
        return f"tp={self.tp} rows={self.rows}"


def find_tuning(model: Model, target: Target, name: str, explicit: KnobSettings, kernel: Kernel) -> Tuning | None:
    """The first file that is for these shapes and fits. In each folder, the one named after the kernel comes first.

    A fault in that one is an error. Any other may be for another model, so a fault there is only a note.
    """
    shapes, name = shapes_of(model.graph), kernel.file_name(name)
    for path, origin in _files(name):
        expected = path.stem.lower() == name.lower()
        try:
            winner = read_winner(path)
        except KogenError as error:
            if expected:
                raise KogenError(f"{error}; correct or delete the file, or pass --no-tuned") from None
            _log.warning("%s; the file is passed over", error)
            continue
        if other := _other_subject(winner, shapes, model, target, kernel):
            if expected and path.parent == PROJECT_FOLDER:
                _log.warning("not using %s: it is for %s", origin, other)
        elif misfit := _misfit(winner, target, explicit):
            _log.warning("not using %s: it was tuned for %s", origin, misfit)
        else:
            kept = (knob for knob in winner.knobs if not any(overrides(given, knob) for given in explicit))
            return Tuning(origin, {knob: winner.knobs[knob] for knob in kept})
    return None


def _files(name: str) -> Iterator[tuple[Path, str]]:
    folders = {PROJECT_FOLDER: f"{PROJECT_FOLDER}/"}
    if os.path.realpath(resources.TUNED) != os.path.realpath(PROJECT_FOLDER):
        folders[resources.TUNED] = "the shipped "
    for folder, prefix in folders.items():
        paths = []
        with suppress(OSError):
            paths = [path for path in folder.iterdir() if path.suffix in (".yaml", ".yml") and path.name[0] != "."]
        for path in sorted(paths, key=lambda path: (path.stem.lower() != name.lower(), path.name)):
            yield path, prefix + path.name


def _other_subject(winner: Winner, shapes: str, model: Model, target: Target, kernel: Kernel) -> str | None:
    if winner.target.lower() != target.name.lower():
        return f"target {winner.target}, not {target.name}"
    if "".join(winner.tuned_for.shapes.lower().split()) != "".join(shapes.split()):
        return f"other shapes than this model's ({shapes})"
    if winner.tuned_for.weight_type != model.weight_type:
        return f"{winner.tuned_for.weight_type} weights, not {model.weight_type}"
    if (tuned := Kernel(winner.tuned_for.tp, winner.tuned_for.rows)) != kernel:
        return f"{tuned}, not {kernel}"
    return None


def _misfit(winner: Winner, target: Target, explicit: KnobSettings) -> str | None:
    """With other rows or another stream, the same values of the other knobs mean something else."""
    if winner.tuned_for.sms != target.compute.sms:
        return f"{winner.tuned_for.sms} SMs, not {target.compute.sms}"
    for knob, value in (("rows", 1), ("stream", winner.knobs.get("stream", target.streams[0]))):
        if explicit.get(knob, value) != value:
            return f"{knob}={value}, not {explicit[knob]}"
    return None
