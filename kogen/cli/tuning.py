"""`kogen tune`."""

from __future__ import annotations

import logging
import math
import os
import shlex
import time
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from kogen.cli import options
from kogen.compiler.parallelism import link_latency_ns
from kogen.compiler.pipeline import find_model
from kogen.compiler.scheduling import Planned, kernel_of, plan_batch, plan_single
from kogen.compiler.spec import BuildSpec
from kogen.compiler.tuned_file import Measured, TunedFor, Winner, read_winner, shapes_of, winner_text, write_winner
from kogen.compiler.tuned_lookup import PROJECT_FOLDER, find_tuning
from kogen.compiler.yaml_knobs import spell_settings
from kogen.errors import DeviceError, KogenError
from kogen.extras import require_extra
from kogen.io.outputs import check_file
from kogen.io.terminal import printable
from kogen.ir.knobs import KnobSettings, knob_of
from kogen.models.quantising import describe
from kogen.models.source import Model
from kogen.runtime.cards import choose_card, find_card
from kogen.target.card import target_on
from kogen.target.loading import load_target
from kogen.target.schema import Target
from kogen.tune.harness import GpuHarness, Harness
from kogen.tune.outcomes import Trial
from kogen.tune.space import derive_space
from kogen.tune.workload import plan_workload

if TYPE_CHECKING:
    from kogen.tune.sweep import Result

_MOST_JOBS = 12  # They keep one GPU busy.
_SPARE_CORES = 2  # For the process that times, and for this one.
_log = logging.getLogger("kogen")


@click.command()
@click.argument("model")
@click.option("--budget", type=float, default=120, show_default=True, help="Seconds for the whole command.")
@click.option(
    "--position", type=click.IntRange(0, 1 << 23), default=128, show_default=True, help="The first position to time."
)
@click.option("--storage", metavar="URL", help="A database that holds the study. [a SQLite file of this user's]")
@click.option("--jobs", type=click.IntRange(1, 256), help=f"Compilers at a time. [cores less 2, up to {_MOST_JOBS}]")
@options.output("The file to write. [tuned/MODEL-TARGET[-tpN][-rowsN].yaml]")
@options.force
@options.target
@options.tp
@options.emulated_link
@options.batch
@click.option(
    "--speculate", type=click.Choice(["lookup"], case_sensitive=False), help="Tune the kernel that checks drafts."
)
@options.draft_tokens
@options.arch
@options.weights
@options.device
@options.as_json
def tune(
    model: str,
    budget: float,
    position: int,
    storage: str | None,
    jobs: int | None,
    output: Path | None,
    force: bool,
    device: str,
    as_json: bool,
    **given: Any,
) -> None:
    """Search the scheduler's knobs on the GPU, and write the fastest to a file that other commands pick up.

    Every candidate's logits are checked before it is timed. Run the command again to go on with the same study.

    With --tp it needs only one GPU, and emulates the link. With --batch or --speculate, it tunes the kernel for several
    tokens a step. Each kernel has a file of its own.
    """
    start = time.monotonic()
    if not 0 < budget < math.inf:
        raise click.BadParameter(f"expected a positive number of seconds, not {budget:g}", param_hint="--budget")
    harness, chosen = _choose_harness(device, given["target"])
    require_extra("tune", "kogen tune")
    from kogen.tune.study import Study, study_name
    from kogen.tune.sweep import TuningSweep

    if given["tp"] != 1 and given["emulated_link_us"] is None:
        given["emulated_link_us"] = link_latency_ns(chosen) / 1e3
    spec = BuildSpec.of(model, **{**given, "target": chosen})
    opened, kernel, weights = find_model(spec, weights=False).describe(), kernel_of(spec), spec.weights
    title = describe(opened.name, weights)
    output = output or PROJECT_FOLDER / f"{kernel.file_name(spec.name)}.yaml"
    check_file(output, force)
    in_use = _incumbent(opened, spec)
    incumbent = {knob: value for knob, value in in_use.items() if knob_of(knob) == knob}
    if fixed := {knob: value for knob, value in (_knobs_in(output) or in_use).items() if knob_of(knob) != knob}:
        _say(f"keeping {spell_settings(fixed)}; remove them from the tuned file to search without")
    planned = _default(spec, opened, fixed)
    graph = planned.graph
    workload = replace(plan_workload(graph, planned.schedule, position), fixed=planned.knobs)
    study = Study(storage, study_name(opened.graph, workload, harness.name))
    _say(f"{title} on {harness.name}: study {study.name} in {study.shown}, with {len(study.trials())} trials so far")
    jobs = jobs or max(1, min(_MOST_JOBS, len(os.sched_getaffinity(0)) - _SPARE_CORES))
    sweep = TuningSweep(graph, workload, derive_space(workload), harness, study, start + budget, jobs, incumbent, _show)
    try:
        result = sweep.run()
    except KeyboardInterrupt:
        _say("Interrupted. The trials are kept; run the same command to go on.")
        raise SystemExit(130) from None

    timed = sum(trial.outcome == "timed" and bool(trial.knobs) for trial in result.trials)
    failure = None
    if written := bool(timed or result.finalists):
        words = ["kogen", "tune", opened.name, "--target", chosen.name]
        words += ["--arch", Path(given["arch"]).name] if spec.arch else []
        words += ["--weights", weights] if weights else []
        words += [*spec.parallel.flags, *spec.batching.flags()]
        measured = Measured(
            card=harness.name,
            command=shlex.join([*words, "--position", str(position), "--budget", f"{budget:g}"]),
            us_per_token=round(result.winner.us_per_token, 1),
            default_us_per_token=round(result.default.us_per_token, 1),
            candidates_timed=timed,
        )
        subject = TunedFor(
            shapes=shapes_of(opened.graph),
            weight_type=opened.weight_type,
            sms=chosen.compute.sms,
            position=position,
            **asdict(kernel),
        )
        knobs = dict(sorted({**result.winner.knobs, **fixed}.items()))
        winner = Winner(
            format=1, model=opened.name, target=chosen.name, tuned_for=subject, knobs=knobs, measured=measured
        )
        try:
            write_winner(output, winner, force)
        except KogenError as error:  # The file was edited during the search, or the disk has filled up.
            written, failure = False, KogenError(f"{error}\n{_rescue(winner, study.name)}")
    else:
        _log.warning("no candidate was timed, so nothing is written; run again with a larger --budget")
    if as_json:
        about = {
            "model": opened.name,
            "weights": weights,
            "target": chosen.name,
            "card": harness.name,
            "position": position,
            **asdict(kernel),
        }
        ending = {"study": study.name, "file": str(output) if written else None, "seconds": time.monotonic() - start}
        options.print_json({**about, "tokens": workload.tokens, "fixed": fixed, **ending, **asdict(result)})
    else:
        click.echo(printable(f"{title} on {harness.name}, positions {position}-{position + workload.tokens - 1}"))
        if spec.parallel.caveat:
            click.echo(f"  {spec.parallel.caveat}")
        _report(result, fixed, output if written else None)
    if failure:
        raise failure


def _rescue(winner: Winner, study_name: str) -> str:
    """Keeps a result that its own file cannot take, and says where it is."""
    from kogen.tune.storage import state_folder

    spare = state_folder() / f"{study_name}.yaml"
    try:
        write_winner(spare, winner)
    except KogenError:
        return f"The search has finished. Save these lines as its result:\n{winner_text(winner).rstrip()}"
    return f"The search has finished, and its result is kept in {spare}; copy that file to where you want it."


def _choose_harness(device: str, target: str | None) -> tuple[Harness, Target]:
    named = None if target is None else load_target(target)
    absent = device == "auto" and find_card() is None
    card = None if absent else choose_card(device, named.vendor if named else None)
    if card is None:
        raise DeviceError("tune needs a GPU; the simulator's time says nothing about one")
    return GpuHarness(card), target_on(card, named)


def _default(spec: BuildSpec, model: Model, fixed: KnobSettings) -> Planned:
    """A kernel with several rows follows the one for a single request, as that has been tuned."""
    untuned = replace(spec, knobs=fixed, tuned=False)
    if spec.batching.plan:
        return plan_batch(untuned, model, None, plan_single(spec, model))
    return plan_single(untuned, model)


def _incumbent(model: Model, spec: BuildSpec) -> KnobSettings:
    try:
        tuning = find_tuning(model, spec.chosen_target, spec.name, {}, kernel_of(spec))
    except KogenError as error:
        _log.warning("%s", str(error).rpartition("; ")[0])
        return {}
    return tuning.knobs if tuning else {}


def _knobs_in(output: Path) -> KnobSettings:
    """Those of the file that the winner will replace."""
    try:
        return read_winner(output).knobs
    except KogenError:
        return {}


def _say(line: str) -> None:
    click.echo(printable(line), err=True)


def _show(trial: Trial) -> None:
    verdict = f"{trial.ratio - 1:+.1%}" if trial.ratio else trial.outcome
    _say(f"{trial.number:4} {verdict:>14}  {spell_settings(trial.knobs)}: {trial.detail}")


def _report(result: Result, fixed: KnobSettings, output: Path | None) -> None:
    outcomes = Counter(trial.outcome for trial in result.trials)
    click.echo(f"  trials: {', '.join(f'{count} {outcome}' for outcome, count in outcomes.most_common())}")
    click.echo(f"  {result.default.us_per_token:9,.1f} us a token  the default knobs")
    for finalist in sorted(result.finalists, key=lambda finalist: -finalist.gain):
        change = f"{-finalist.gain:+.1%}, noise {finalist.noise:.1%}"
        click.echo(f"  {finalist.us_per_token:9,.1f} us a token  {spell_settings(finalist.knobs)} ({change})")
    if output:
        reason = "" if result.winner.knobs else ", since nothing beat them beyond noise"
        click.echo(printable(f"{output}: {spell_settings({**result.winner.knobs, **fixed})}{reason}"))
