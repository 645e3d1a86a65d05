"""`kogen bench` and `kogen verify`."""

from __future__ import annotations

from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import click

from kogen.bench import speed, verify_report
from kogen.bench import verify as verification
from kogen.bench.rounds import accepted_for
from kogen.checkpoint.location import require_own_weights
from kogen.cli import options
from kogen.cli.sampling import note_if_greedy, sampling
from kogen.compiler.batching import Batching
from kogen.compiler.pipeline import describe_models, render
from kogen.compiler.spec import BuildSpec
from kogen.engine.hardware import Hardware
from kogen.engine.load_options import LoadOptions
from kogen.engine.loading import open_runner
from kogen.engine.sampling import SamplingOptions
from kogen.errors import DeviceError, RequestError
from kogen.models.quantising import describe
from kogen.runtime.cards import find_card

_count = click.IntRange(min=1)
PREFILL_PROMPT = 2048


def require_gpu(load: LoadOptions, command: str) -> None:
    if load.device == "sim" or (load.device == "auto" and find_card() is None):
        raise DeviceError(f"{command} needs a GPU; the simulator's time says nothing about one. Try `kogen plan`")


def fit_context(load: LoadOptions, tokens: int) -> LoadOptions:
    if load.context is None:
        return replace(load, context=tokens)
    if load.context < tokens:
        raise RequestError(f"this needs a context of {tokens:,} tokens, not {load.context:,}; leave out --context")
    return load


def check_rounds(spec: BuildSpec, acceptance_length: float | None) -> int:
    """Before the long load. It returns the drafts of a round."""
    drafts = 0
    if spec.batching.drafter:
        model, draft = describe_models(spec)
        drafts = plan.drafts if (plan := spec.batching.plan_with(draft, model)) else 0
    accepted_for(acceptance_length, drafts)
    return drafts


def _without_drafter(spec: BuildSpec, load: LoadOptions) -> BuildSpec | None:
    """For the plain step, if the kernel for one request keeps results for a drafter. It compiles before any timing."""
    if spec.batching.drafter not in ("mtp", "model") or not describe_models(spec)[0].graph.recalled:
        return None
    plain, hardware = replace(spec, batching=Batching(), edited=None), Hardware(spec, load)
    if hardware.card:
        render(replace(plain, target=hardware.target_for(describe_models(plain)[0]))).compile()
    return plain


@click.command()
@click.argument("model")
@click.option(
    "--position", type=click.IntRange(min=0), default=128, show_default=True, help="The first position to time."
)
@click.option("--tokens", type=_count, default=128, show_default=True, help="Tokens in each reply.")
@click.option("--repeats", type=_count, default=9, show_default=True, help="Replies to take the median of.")
@click.option("--prompt", type=_count, help=f"Also time reading this many tokens. [{PREFILL_PROMPT} with --prefill]")
@options.acceptance_length
@options.emulated_link
@sampling
@options.as_json
@options.batching
@options.loading
def bench(
    spec: BuildSpec,
    position: int,
    tokens: int,
    repeats: int,
    prompt: int | None,
    acceptance_length: float | None,
    as_json: bool,
    load: LoadOptions,
    sampling: dict[str, Any],
) -> None:
    """Time decoding on the GPU, against the rate at which that GPU reads memory.

    With --speculate or --draft it also times a whole round with all of --draft-tokens. What is accepted depends on the
    text, and `kogen run` reports that.
    """
    require_gpu(load, "bench")
    note_if_greedy(sampling)
    parallel = spec.parallel
    prompt = prompt or (PREFILL_PROMPT if spec.batching.prefill else 0)
    drafts = check_rounds(spec, acceptance_length)
    load = fit_context(load, max(position + max(tokens, 1 + drafts), prompt) + 1)
    plain = _without_drafter(spec, load)
    opened, runner, _ = open_runner(spec, load)
    with closing(runner):
        resolved = SamplingOptions(**sampling).resolve(opened.graph.vocabulary)
        result = speed.measure(runner, position, tokens, repeats, resolved, prompt, acceptance_length)
    if plain and result.draft_step:
        with closing(open_runner(plain, load)[1]) as runner:
            timed = partial(speed.time_replies, runner, position, repeats=repeats, sampling=resolved)
            plain_us = speed.further_step_us(timed, tokens)
        result = replace(result, draft_step=result.draft_step.against(plain_us))
    if as_json:
        about = {"model": opened.name, "random_weights": opened.files is None, "weights": opened.quantised}
        options.print_json({**about, **vars(parallel), **asdict(result)})
        return
    click.echo(
        f"{describe(opened.name, opened.quantised)} on {result.card}, positions {position}-{position + tokens - 1}, "
        f"median of {repeats} replies\n"
        f"  {result.us_per_token:,.1f} us a token, {result.tokens_per_s:,.0f} tokens/s\n"
        f"  {result.bytes_per_token / 1e9:.3f} GB a token, {result.share * result.read_gb_s:,.0f} GB/s: "
        f"{result.share:.1%} of the plain read rate, {result.read_gb_s:,.0f} GB/s"
    )
    if parallel.caveat:
        click.echo(f"  {parallel.caveat}")
    if result.batch > 1:
        click.echo(
            f"  that is each of {result.batch} requests: {result.tokens_per_s / result.alone_tokens_per_s:.1%} of the "
            f"{result.alone_tokens_per_s:,.0f} tokens/s of one alone, and {result.total_tokens_per_s:,.0f} in all"
        )
    if routing := result.routing:
        click.echo(f"  a step reads {routing.experts_a_step:.1f} experts a layer")
        if routing.changed is not None:
            click.echo(
                f"  {routing.changed:.0%} of a token's experts were not the last token's; by chance it would be "
                f"{routing.changed_by_chance:.0%}"
            )
    if step := result.draft_step:
        click.echo(
            f"  a round of one request that drafts {step.tokens - 1} tokens and checks {step.tokens}: "
            f"{step.us_per_step:,.1f} us, {step.plain_steps:.2f} plain steps of {step.plain_us:,.1f} us"
        )
        experts = f" {step.experts_a_step:.1f} distinct experts a layer," if step.experts_a_step else ""
        click.echo(
            f"  that round is made to keep {step.assumed_tokens} tokens, and reads{experts} at {step.share:.1%} of the "
            "plain read rate"
        )
        if step.projected:
            click.echo(f"  {step.projected}")
    if read := result.prompt:
        click.echo(
            f"  a prompt of {read.tokens:,} tokens: {read.first_token_s * 1e3:,.1f} ms to the first token, "
            f"{read.tokens_per_s:,.0f} tokens/s"
        )


@click.command()
@click.argument("model")
@click.option("--tokens", type=_count, help="Random tokens to compare on. [enough to pass every window and threshold]")
@options.as_json
@options.batching
@options.loading
def verify(spec: BuildSpec, tokens: int | None, as_json: bool, load: LoadOptions) -> None:
    """Compare the kernel with the reference, and name the first operator that differs. Exits with 1 if any does.

    With --prefill, --batch, --speculate or --draft it checks those kernels too.
    """
    if (tokens or load.context) == 1 and (spec.batching.plan or spec.batching.prefill):
        raise click.UsageError("the kernels for several tokens need --tokens 2 or more")
    require_own_weights(spec.model)
    if tokens:
        load = fit_context(load, tokens)
    opened, runner, _ = open_runner(spec, load)
    with closing(runner):
        verdict = verification.verify(opened, runner, tokens)
    if as_json:
        about = {"device": runner.resident.device.name, "weights": opened.quantised}
        options.print_json({"passed": verdict.passed, **about, **verify_report.as_figures(verdict)})
    else:
        click.echo("\n".join(verify_report.as_lines(verdict, runner.resident.device.name)))
    if not verdict.passed:
        raise SystemExit(1)
