"""`kogen build`."""

from __future__ import annotations

import os
import shlex
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from kogen.cli import options
from kogen.compiler.folder_writer import all_files, find_obstacles, replace_build
from kogen.compiler.pipeline import Rendered, RenderedPrefill
from kogen.compiler.result import Build
from kogen.compiler.spec import BuildOptions, BuildSpec
from kogen.errors import KogenError
from kogen.io.authorship import Obstacle, refuse
from kogen.io.outputs import check_folder
from kogen.io.terminal import printable
from kogen.review.changes import count
from kogen.review.drift import Drift, find_drift, find_strays
from kogen.review.jobs import Selection, select
from kogen.review.project import PROJECT_FILE, BuildJob
from kogen.review.wording import text_lines
from kogen.toolchain.loops.report import loop_lines


@click.command()
@click.argument("model", required=False)
@options.compiling
@options.output("The folder to write. [build/MODEL-TARGET]")
@options.force
@click.option("--check", is_flag=True, help="Write nothing. Exit with 1 if the folders are not what would be written.")
@options.as_json
@options.batching
def build(model: str | None, output: Path | None, force: bool, check: bool, as_json: bool, **parameters: Any) -> None:
    """Write a model's kernel source, schedule, resource report, binary and ISA listing. It needs no GPU and no weights.

    It reports the cycles that each inner loop takes for a stage of weights, derived from the machine code.

    Without MODEL, it builds the entries of ./kogen.yaml for --target, or all of them, else a bundled shape. With
    other settings or -o, the entries' own folders are left as they are.

    With --batch, --speculate or --draft it builds the kernel for several tokens a step, and with --prefill those that
    read prompts.

    Without --force, it replaces only files that kogen wrote and that have not been edited since.
    """
    given = options.take_build_options(parameters)
    selection = select(model, given, output)
    if check:
        if model is None and output is None:
            _require_something_to_check(selection)
        _check(selection, _refresh_command(model, given, output), as_json)
        return
    rendered = [job.render() for job in selection.jobs]  # A bad entry stops the command before anything is written.
    _check_folders(selection.jobs, [kernel.contents.committed_files() for kernel in rendered], force)
    compiled = [_compile(job, kernel) for job, kernel in zip(selection.jobs, rendered, strict=True)]
    contents = [all_files(built._contents, built.binary, built.listing) for built, _ in compiled]
    _check_folders(selection.jobs, contents, force)
    for job, files, (built, written) in zip(selection.jobs, contents, compiled, strict=True):
        replace_build(job.folder, files, force=force, git_rules=job.committed)
        if not as_json:
            if len(rendered) == 1:
                click.echo(built.schedule)
            for line in loop_lines(built.inner_loops):
                click.echo(line)
            click.echo(_summary(**written))
    figures = [written for _, written in compiled]
    if as_json:
        options.print_json({"builds": figures} if model is None else figures[0])


def _check_folders(jobs: Sequence[BuildJob], files: Sequence[Mapping[str, bytes]], force: bool) -> None:
    """One refusal covers all folders, so that it names every file and comes before any folder is written."""
    obstacles = []
    for job, written in zip(jobs, files, strict=True):
        check_folder(job.folder, f"the build to {job.folder}")
        obstacles += find_obstacles(job.folder, written)
    refuse(obstacles, force)


def _compile(job: BuildJob, kernel: Rendered | RenderedPrefill) -> tuple[Build, dict[str, Any]]:
    start = time.perf_counter()
    with job.blamed():
        built = kernel.compile()
    return built, {
        **built._contents.resources,
        **asdict(built.resources),
        "weights": job.spec.weights,
        "folder": str(job.folder),
        "source_lines": built.source.count("\n"),
        "inner_loops": list(map(asdict, built.inner_loops)),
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
    target = job.spec.chosen_target
    if job.entry is None and not os.path.exists(job.folder):
        raise KogenError(
            f"nothing to check: no ./{PROJECT_FILE} has an entry for {target.name}, and {job.folder} does not "
            "exist; run this in the project's folder, or give MODEL and -o"
        )


def _refresh_command(model: str | None, given: BuildOptions, output: Path | None) -> str:
    """The user's own command, without --check."""
    spec = BuildSpec.of(model or "", **given)
    values = [
        ("--target", given.get("target")),
        ("--arch", spec.arch),
        *(("--set", f"{knob}={value}") for knob, value in spec.knobs.items()),
        ("-o", output),
        ("--tp", given.get("tp")),
        ("--weights", spec.weights),
    ]
    switches = {
        "--shared-gpu": spec.parallel.shared_gpu,
        "--prefill": spec.batching.prefill,
        "--no-tuned": not spec.tuned,
    }
    words = ["kogen", "build", *([model] if model else [])]
    words += (word for option, value in values if value is not None for word in (option, str(value)))
    return shlex.join([*words, *spec.batching.flags(), *(switch for switch, on in switches.items() if on)])


def _drifts(job: BuildJob, kernel: Rendered | RenderedPrefill) -> list[Drift]:
    """If the folder holds a kernel that a build falls back to, only the compiler can say whether it had to."""
    drifts = list(find_drift(job.folder, kernel.contents))
    if drifts and isinstance(kernel, Rendered):
        with suppress(KogenError):
            if any(not any(find_drift(job.folder, Rendered(other).contents)) for other in kernel.planned.fallbacks()):
                return list(find_drift(job.folder, kernel.compile()._contents))
    return drifts


def _check(selection: Selection, refresh: str, as_json: bool) -> None:
    drifts: list[Drift] = []
    obstacles: list[Obstacle] = []
    for job in selection.jobs:
        kernel = job.render()
        if found := _drifts(job, kernel):
            drifts += found
            obstacles += find_obstacles(job.folder, kernel.contents.committed_files())
    drifts += find_strays(selection.project) if selection.project else []
    folders = [str(job.folder) for job in selection.jobs]
    curable = any(drift.kind != "stray" for drift in drifts)
    if as_json:
        verdict = {"passed": not drifts, "checked": folders, "refresh": refresh if curable else None}
        needs_force = [str(obstacle.path) for obstacle in obstacles]
        options.print_json({**verdict, "needs_force": needs_force, "drift": list(map(asdict, drifts))})
    else:
        for folder in folders:
            if all(drift.path != folder for drift in drifts):
                click.echo(printable(f"{folder}: up to date"))
        for drift in drifts:
            click.echo(printable(f"{drift.path}: {drift.summary}"))
            for line in text_lines(drift.changes):
                click.echo(f"  {line}")
        for obstacle in obstacles:
            click.echo(printable(str(obstacle)))
        if drifts:
            way_out = f" To refresh, run: {refresh}" if curable else ""
            if curable and obstacles:
                way_out = f" To refresh, and discard what is named above, run: {refresh} --force"
            click.echo(printable(f"Drift in {count(len(drifts), 'place')}.{way_out}"))
    if drifts:
        raise SystemExit(1)
