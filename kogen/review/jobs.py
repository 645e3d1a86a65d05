"""Decides what one `kogen build` command builds, and where."""

from __future__ import annotations

import logging
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from kogen.compiler.batching import Batching
from kogen.compiler.folder_writer import has_git_rules
from kogen.compiler.parallelism import Parallelism
from kogen.compiler.pipeline import choose_target
from kogen.compiler.scheduling import folder_name
from kogen.errors import KogenError
from kogen.ir.knobs import Settings, read_knobs
from kogen.models.shapes import DEFAULT_BUILDS, DEFAULT_SHAPE, SHAPES
from kogen.review.project import PROJECT_FILE, Job, Project, find_project, folder_key

SCRATCH = Path("build")
_log = logging.getLogger("kogen")


@dataclass(frozen=True)
class Selection:
    """`project` is set if the jobs are its entries, as it gives them."""

    jobs: tuple[Job, ...]
    project: Project | None = None


def select(
    model: str | None,
    target: str | None,
    arch: str | None,
    knobs: Settings,
    output: Path | None,
    tuned: bool,
    batching: Batching,
    parallel: Parallelism | None,
    weights: str | None = None,
) -> Selection:
    """Without `parallel`, each entry, or the default model, has its own number of GPUs."""
    read_knobs(knobs)
    project = find_project(Path()) if model is None else None
    named = None if target is None else choose_target(target)
    entries = [job for job in project.jobs if named in (None, job.target)] if project else []
    if entries and tuned and not (arch or knobs or output or batching.labels or parallel or weights):
        return Selection(tuple(entries), project)
    if entries:
        jobs = _trials(entries, arch, knobs, output, batching, parallel, weights)
    else:
        chosen = named or choose_target(None)
        model, gpus = DEFAULT_BUILDS.get(chosen.name, (DEFAULT_SHAPE, 1)) if model is None else (model, 1)
        if project:
            _log.warning("%s has no entry for %s, so this is %s", PROJECT_FILE, target or "any target", model)
        parallel = parallel or Parallelism(gpus)
        folder = output or SCRATCH / folder_name(model, chosen, batching, parallel, weights)
        jobs = [Job(model, chosen, arch, knobs, folder, batching=batching, parallel=parallel, weights=weights)]
    return Selection(tuple(_spare_committed(replace(job, tuned=tuned)) for job in jobs))


def _trials(
    entries: list[Job],
    arch: str | None,
    knobs: Settings,
    output: Path | None,
    batching: Batching,
    parallel: Parallelism | None,
    weights: str | None,
) -> list[Job]:
    """The entries with other settings or in another place. One goes in `output` itself, several in folders in it."""
    if output is None:
        _log.warning("these are not the settings in %s, so the builds are in %s/", PROJECT_FILE, SCRATCH)
    names = [Path(os.path.normpath(job.folder)).name for job in entries]
    if weights:
        names = [name if job.weights else f"{name}-{weights}" for job, name in zip(entries, names, strict=True)]
    if parallel:
        names = ["-".join([re.sub(r"-tp\d(-shared)?", "", name), *parallel.labels]) for name in names]
    names = ["-".join([name, *batching.labels]) for name in names]
    jobs = []
    for number, (job, name) in enumerate(zip(entries, names, strict=True)):
        distinct = name if name.strip(".") and names.count(name) == 1 else f"{name.strip('.') or 'entry'}-{number}"
        folder = output if output and len(entries) == 1 else (output or SCRATCH) / distinct
        job = replace(job, batching=batching if batching.labels else job.batching, parallel=parallel or job.parallel)
        job = replace(job, arch=arch or job.arch, weights=weights or job.weights)
        jobs.append(replace(job, knobs={**job.knobs, **knobs}, folder=folder, committed=False))
    return jobs


def _settings(job: Job) -> tuple[object, ...]:
    """Equal for two jobs that build the same, however their paths are spelt."""
    models = (name.lower() if name.lower() in SHAPES else name for name in (job.model, str(job.batching.draft or "")))
    files = [os.path.realpath(name) if name and os.path.exists(name) else name for name in (*models, job.arch)]
    return files, job.target, dict(job.knobs), job.tuned, job.batching.labels, job.parallel.labels, job.weights


def _spare_committed(job: Job) -> Job:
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
            if _settings(entry) != _settings(job):
                raise KogenError(
                    f"{job.folder} is the committed output of {entry.entry}, whose settings differ; "
                    "change that entry, or choose another folder with -o"
                )
            return replace(entry, folder=job.folder)
    return job
