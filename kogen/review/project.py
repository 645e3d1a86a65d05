"""`kogen.yaml`: the builds whose output a project commits."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, StrictInt, StringConstraints

from kogen.checkpoint.location import has_settings
from kogen.compiler.batching import Batching
from kogen.compiler.parallelism import Parallelism
from kogen.compiler.pipeline import Rendered, RenderedPrefill, render
from kogen.compiler.spec import BuildSpec
from kogen.compiler.yaml_knobs import read_settings, unquoted
from kogen.errors import KogenError
from kogen.io.documents import Document, Keys, read_yaml, suggestion
from kogen.models.quantising import check_request
from kogen.models.shapes import SHAPES
from kogen.target.loading import bundled_targets, load_target

FORMAT = 1
PROJECT_FILE = "kogen.yaml"
GENERATED = "generated"
_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, strict=True)]
_Count = Annotated[StrictInt, BeforeValidator(unquoted)]


class _Entry(BaseModel):
    model_config = ConfigDict(extra="forbid")

    model: _Text
    target: _Text
    arch: _Text | None = None
    weights: _Text | None = None
    knobs: dict[_Text, Any] | None = None
    tp: _Count | None = None
    shared_gpu: bool | None = None
    batch: _Count | None = None
    speculate: _Text | None = None
    draft: _Text | None = None
    draft_tokens: _Count | None = None
    prefill: bool | None = None
    output: _Text | None = None


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format: Annotated[Literal[1], BeforeValidator(unquoted)]
    builds: list[_Entry]


@dataclass(frozen=True)
class BuildJob:
    """One build and its folder. `entry` is the file and line that ask for it; `committed` says it is that entry's."""

    spec: BuildSpec
    folder: Path
    entry: str | None = None
    committed: bool = False

    def render(self) -> Rendered | RenderedPrefill:
        with self.blamed():
            return render(self.spec)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Puts the entry's file and line before an error."""
        try:
            yield
        except KogenError as error:
            if self.entry is None:
                raise
            raise type(error)(f"{self.entry}: {error}") from None


@dataclass(frozen=True)
class Project:
    path: Path
    jobs: tuple[BuildJob, ...]

    @property
    def generated(self) -> Path:
        return self.path.parent / GENERATED


def folder_key(folder: Path) -> Path:
    """Equal for two paths that are one folder, here or on a file system that ignores case."""
    return Path(os.path.realpath(folder).casefold())


def find_project(folder: Path) -> Project | None:
    path = folder / PROJECT_FILE
    if os.path.lexists(path):
        return read_project(path)
    if os.path.lexists(misnamed := path.with_suffix(".yml")):
        raise KogenError(f"{misnamed} is not read; rename it to {PROJECT_FILE}")
    return None


def read_project(path: Path) -> Project:
    document = read_yaml(path, KogenError)
    document.refuse_newer(unquoted(document.data.get("format")), FORMAT)
    _check_keys(document)
    jobs: dict[Path, BuildJob] = {}
    for number, entry in enumerate(document.parse(_File).builds):
        job = _job(entry, path.parent, document, ("builds", number))
        if (other := jobs.setdefault(folder_key(job.folder), job)) is not job:
            message = f"{job.folder} is also the folder of {other.entry}; give one of them another `output`"
            raise document.fault(("builds", number, "output"), message)
    return Project(path, tuple(jobs.values()))


def _check_keys(document: Document) -> None:
    """Suggests optional keys too, which the schema's own report does not."""
    builds = document.data.get("builds")
    for number, entry in enumerate(builds if isinstance(builds, list) else []):
        if not isinstance(entry, dict):
            raise document.fault(("builds", number), "expected `model:` and `target:` keys")
        for key in map(str, entry):
            if key not in _Entry.model_fields:
                known = _Entry.model_fields
                hint = suggestion(key.strip().lower(), known) or f" (known: {', '.join(known)})"
                raise document.fault(("builds", number, key), f"unknown key{hint}")


@contextmanager
def _blaming(document: Document, keys: Keys) -> Iterator[None]:
    try:
        yield
    except KogenError as error:
        raise document.fault(keys, str(error)) from None


def _job(entry: _Entry, root: Path, document: Document, keys: Keys) -> BuildJob:
    for key in ("model", "target", "arch", "draft", "output"):
        if re.search(r"[\x00-\x1f\ud800-\udfff]", getattr(entry, key) or ""):
            raise document.fault((*keys, key), "it holds a control character; in a path, write / for \\")

    def beside(text: str) -> Path:
        return root / os.path.expanduser(text.replace("\\", "/"))

    with _blaming(document, (*keys, "target")):
        bundled = entry.target.lower() in (target.name for target in bundled_targets())
        target = load_target(entry.target if bundled else beside(entry.target))
    if entry.arch and not os.path.isfile(beside(entry.arch)):
        raise document.fault((*keys, "arch"), f"{beside(entry.arch)}: no such architecture file")

    knobs = read_settings(entry.knobs, document, (*keys, "knobs"))
    written = entry.model.replace("\\", "/")
    with _blaming(document, (*keys, "tp")):
        parallel = Parallelism(1 if entry.tp is None else entry.tp, bool(entry.shared_gpu))
    with _blaming(document, (*keys, "weights")):
        check_request(weights := entry.weights and entry.weights.lower())
    draft = entry.draft and _model(entry.draft.replace("\\", "/"), beside(entry.draft))
    with _blaming(document, keys):
        batch, speculate = 1 if entry.batch is None else entry.batch, entry.speculate and entry.speculate.lower()
        batching = Batching(batch, speculate, draft, entry.draft_tokens, entry.prefill)
        batching.check_one_kernel()
    spec = BuildSpec(
        model=_model(written, beside(written)),
        target=target,
        arch=str(beside(entry.arch)) if entry.arch else None,
        weights=weights,
        knobs=knobs,
        parallel=parallel,
        batching=batching,
    )
    folder = beside(entry.output) if entry.output else root / GENERATED / replace(spec, model=written).folder_name
    place = f"{document.origin}:{document.lines.get(keys, 1)}: {'.'.join(map(str, keys))}"
    return BuildJob(spec, folder, entry=place, committed=True)


def _model(written: str, path: Path) -> str:
    if written.lower() in SHAPES and not has_settings(path):
        return written.lower()
    if not Path(written).name.strip("."):  # `.` would put the name of the checkout in the banner.
        return str(path / "config.json")
    return str(path) if os.path.exists(path) else written
