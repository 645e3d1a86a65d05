"""`kogen build`."""

from __future__ import annotations

import os
import shlex
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from kogen.batching import Batching
from kogen.build_folder import add_git_rules
from kogen.built import Build
from kogen.cli import options
from kogen.compiler import Rendered
from kogen.errors import KogenError
from kogen.parallel import Parallelism
from kogen.prefill_build import RenderedPrefill
from kogen.review.changes import count
from kogen.review.drift import Drift, find_drift, find_strays
from kogen.review.jobs import Selection, select
from kogen.review.project import PROJECT_FILE, Job
from kogen.review.wording import text_lines
from kogen.schedule.knobs import Settings
from kogen.terminal import printable


@click.command()
@click.argument("model", required=False)
@options.compiling
@options.output("The folder to write. [build/MODEL-TARGET]")
@click.option("--check", is_flag=True, help="Write nothing. Exit with 1 if the folders are not what would be written.")
@options.as_json
@options.batching
def build(
    model: str | None,
    target: str | None,
    tp: int,
    shared_gpu: bool,
    arch: str | None,
    weights: str | None,
    knobs: Settings,
    tuned: bool,
    output: Path | None,
    check: bool,
    as_json: bool,
    batching: Batching,
) -> None:
    """Write a model's kernel source, schedule, resource report, binary and ISA listing. It needs no GPU and no weights.

    Without MODEL, it builds the entries of ./kogen.yaml for --target, or all of them, else a bundled shape. With
    other settings or -o, the entries' own folders are left as they are.

    With --batch, --speculate or --draft it builds the kernel for several tokens a step, and with --prefill those that
    read prompts.
    """
    asked = shared_gpu or click.get_current_context().get_parameter_source("tp") is not ParameterSource.DEFAULT
    parallel = Parallelism(tp, shared_gpu) if asked else None
    selection = select(model, target, arch, knobs, output, tuned, batching, parallel, weights)
    if check:
        if model is None and output is None:
            _require_something_to_check(selection)
        flags = ["--tp", str(tp), *["--shared-gpu"] * shared_gpu] * asked
        flags += ["--weights", weights] if weights else []
        flags += [*batching.flags(), *["--prefill"] * bool(batching.prefill), *["--no-tuned"] * (not tuned)]
        _check(selection, _refresh_command(model, target, arch, knobs, output, flags), as_json)
        return
    rendered = [job.render() for job in selection.jobs]  # A bad entry stops the command before anything is written.
    figures = []
    for job, kernel in zip(selection.jobs, rendered, strict=True):
        built, written = _write(job, kernel)
        figures.append(written)
        if not as_json:
            if len(rendered) == 1:
                click.echo(built.schedule)
            click.echo(_summary(**figures[-1]))
    if as_json:
        options.print_json({"builds": figures} if model is None else figures[0])


def _write(job: Job, kernel: Rendered | RenderedPrefill) -> tuple[Build, dict[str, Any]]:
    start = time.perf_counter()
    with job.blamed():
        built = kernel.compile()
    built.write(job.folder)
    if job.committed:
        add_git_rules(job.folder)
    return built, {
        **built._contents.resources,
        **asdict(built.resources),
        "weights": job.weights,
        "folder": str(job.folder),
        "source_lines": built.source.count("\n"),
        "seconds": time.perf_counter() - start,
    }


def _summary(**figures: Any) -> str:
    form = (
        "{folder}: {model} for {target} in {seconds:.1f} s; {source_lines:,} lines, {blocks} blocks, "
        "{shared_bytes:,} bytes of shared memory, {registers} registers, {spill_bytes} bytes spilled"
    )
    return printable(form.format(**figures))


def _require_something_to_check(selection: Selection) -> None:
    job = selection.jobs[0]
    if job.entry is None and not os.path.exists(job.folder):
        raise KogenError(
            f"nothing to check: no ./{PROJECT_FILE} has an entry for {job.target.name}, and {job.folder} does not "
            "exist; run this in the project's folder, or give MODEL and -o"
        )


def _refresh_command(
    model: str | None, target: str | None, arch: str | None, knobs: Settings, output: Path | None, flags: list[str]
) -> str:
    given = [("--target", target), ("--arch", arch), *(("--set", f"{k}={v}") for k, v in knobs.items()), ("-o", output)]
    words = (word for option, value in given if value is not None for word in (option, str(value)))
    return shlex.join(["kogen", "build", *([model] if model else []), *words, *flags])


def _drifts(job: Job) -> list[Drift]:
    """If the folder holds a kernel that a build falls back to, only the compiler can say whether it had to."""
    kernel = job.render()
    drifts = list(find_drift(job.folder, kernel.contents))
    if drifts and isinstance(kernel, Rendered):
        with suppress(KogenError):
            if any(
                not any(find_drift(job.folder, Rendered.of(other).contents)) for other in kernel.planned.fallbacks()
            ):
                return list(find_drift(job.folder, kernel.compile()._contents))
    return drifts


def _check(selection: Selection, refresh: str, as_json: bool) -> None:
    drifts = [drift for job in selection.jobs for drift in _drifts(job)]
    drifts += find_strays(selection.project) if selection.project else []
    folders = [str(job.folder) for job in selection.jobs]
    curable = any(drift.kind != "stray" for drift in drifts)
    if as_json:
        verdict = {"passed": not drifts, "checked": folders, "refresh": refresh if curable else None}
        options.print_json({**verdict, "drift": list(map(asdict, drifts))})
    else:
        for folder in folders:
            if all(drift.path != folder for drift in drifts):
                click.echo(printable(f"{folder}: up to date"))
        for drift in drifts:
            click.echo(printable(f"{drift.path}: {drift.summary}"))
            for line in text_lines(drift.changes):
                click.echo(f"  {line}")
        if drifts:
            way_out = f" To refresh, run: {refresh}" if curable else ""
            click.echo(printable(f"Drift in {count(len(drifts), 'place')}.{way_out}"))
    if drifts:
        raise SystemExit(1)
