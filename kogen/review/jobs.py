"""Decides what one `kogen build` command builds, and where."""

from __future__ import annotations

import logging
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from kogen.compiler.folder_writer import has_git_rules
from kogen.compiler.parallelism import Parallelism
from kogen.compiler.spec import BuildOptions, BuildSpec
from kogen.errors import KogenError
from kogen.models.shapes import DEFAULT_BUILDS, DEFAULT_SHAPE, SHAPES
from kogen.review.project import PROJECT_FILE, BuildJob, Project, find_project, folder_key

SCRATCH = Path("build")
_log = logging.getLogger("kogen")


@dataclass(frozen=True)
class Selection:
    """`project` is set if the jobs are its entries, as it gives them."""

    jobs: tuple[BuildJob, ...]
    project: Project | None = None


def select(model: str | None, given: BuildOptions, output: Path | None) -> Selection:
    """`given` has only the options that the user gave. Without `tp`, each entry or default model has its own."""
    asked = BuildSpec.of(DEFAULT_SHAPE if model is None else model, **given)
    spread = "tp" in given or "shared_gpu" in given
    project = find_project(Path()) if model is None else None
    entries = [job for job in project.jobs if asked.target in (None, job.spec.target)] if project else []
    altered = asked.arch or asked.knobs or asked.weights or asked.batching.labels or spread or not asked.tuned
    if entries and not (altered or output):
        return Selection(tuple(entries), project)
    if entries:
        return Selection(tuple(map(_spare_committed, _trials(entries, asked, spread, output))))
    spec = asked.with_target()
    if model is None:
        model, gpus = DEFAULT_BUILDS.get(spec.chosen_target.name, (DEFAULT_SHAPE, 1))
        spec = replace(spec, model=model, parallel=spec.parallel if spread else Parallelism(gpus))
    if project:
        _log.warning("%s has no entry for %s, so this is %s", PROJECT_FILE, given.get("target", "any target"), model)
    return Selection((_spare_committed(BuildJob(spec, output or SCRATCH / spec.folder_name)),))


def _trials(entries: list[BuildJob], asked: BuildSpec, spread: bool, output: Path | None) -> list[BuildJob]:
    """The entries with other settings or in another place. One goes in `output` itself, several in folders in it.

    With `spread`, they take the GPUs of `asked` too.
    """
    if output is None:
        _log.warning("these are not the settings in %s, so the builds are in %s/", PROJECT_FILE, SCRATCH)
    names = [_trial_name(job, asked, spread) for job in entries]
    jobs = []
    for number, (job, name) in enumerate(zip(entries, names, strict=True)):
        distinct = name if name.strip(".") and names.count(name) == 1 else f"{name.strip('.') or 'entry'}-{number}"
        folder = output if output and len(entries) == 1 else (output or SCRATCH) / distinct
        spec = replace(
            job.spec,
            arch=asked.arch or job.spec.arch,
            weights=asked.weights or job.spec.weights,
            knobs={**job.spec.knobs, **asked.knobs},
            tuned=asked.tuned,
            parallel=asked.parallel if spread else job.spec.parallel,
            batching=asked.batching if asked.batching.labels else job.spec.batching,
        )
        jobs.append(replace(job, spec=spec, folder=folder, committed=False))
    return jobs


def _trial_name(job: BuildJob, asked: BuildSpec, spread: bool) -> str:
    name = Path(os.path.normpath(job.folder)).name
    if asked.weights and not job.spec.weights:
        name += f"-{asked.weights}"
    if spread:
        name = "-".join([re.sub(r"-tp\d(-shared)?", "", name), *asked.parallel.labels])
    return "-".join([name, *asked.batching.labels])


def _settings(spec: BuildSpec) -> tuple[object, ...]:
    """Equal for two specs that build the same, however their paths are spelt."""
    models = [str(spec.model), str(spec.batching.draft or "")]
    names = [*(name.lower() if name.lower() in SHAPES else name for name in models), str(spec.arch or "")]
    files = [os.path.realpath(name) if os.path.exists(name) else name for name in names]
    return files, spec.target, spec.knobs, spec.tuned, spec.batching.labels, spec.parallel.labels, spec.weights


def _spare_committed(job: BuildJob) -> BuildJob:
    """Refuses the folder of an entry with other settings, in the project here or in one that holds the folder."""
    if not os.path.exists(job.folder):
        return job
    here = Path(os.path.realpath(os.curdir))
    for root in (Path(), *(parent for parent in Path(os.path.realpath(job.folder)).parents if parent != here)):
        try:
            project = find_project(root)
        except KogenError as error:
            if has_git_rules(job.folder):
                raise KogenError(f"{job.folder} may be the committed output of an entry, but: {error}") from None
            continue
        for entry in project.jobs if project else ():
            if folder_key(entry.folder) != folder_key(job.folder):
                continue
            if _settings(entry.spec) != _settings(job.spec):
                raise KogenError(
                    f"{job.folder} is the committed output of {entry.entry}, whose settings differ; "
                    "change that entry, or choose another folder with -o"
                )
            return replace(entry, folder=job.folder)
    return job
