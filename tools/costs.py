"""`python -m tools.costs`: derives the costs of the bundled cards that were not measured, from their machine code."""

from __future__ import annotations

import hashlib
import json
import re
import tempfile
from pathlib import Path
from statistics import fmean

import click

from kogen.compiler.pipeline import Rendered, render
from kogen.compiler.spec import BuildSpec
from kogen.models.shapes import SHAPES
from kogen.resources import TARGETS
from kogen.target.loading import bundled_targets, load_target
from kogen.target.schema import DerivedCosts, Target
from kogen.target.timing import timing_of
from kogen.toolchain.loops import count

# The rows fill whole stages in every encoding, and a block has more stages than it can hold.
_SIZES = {"num_hidden_layers": 1, "hidden_size": 4096, "num_attention_heads": 64, "head_dim": 64, "vocab_size": 8192}
DENSE = {**SHAPES["llama-3.1-8b"], **_SIZES, "num_key_value_heads": 64}
EXPERTS = {**SHAPES["gpt-oss-20b"], **DENSE, "model_type": "gpt_oss", "intermediate_size": 4096, "num_local_experts": 8}
KNOBS: dict[str, int | str] = {"head_filter": "none", "held_fragments": 4}  # They only shorten the compiler's work.
_MEANINGS = {
    "stage_cycles": "taking a stage of 16-bit weights, and multiplying it",
    "hold_cycles": "only taking it",
    "product_cycles": "only multiplying it",
    "fp8_cycles": "what FP8 adds, for each stage of its columns",
    "mxfp4_cycles": "the same, of MXFP4",
}
_SECTION = re.compile(r"\nderived_costs:.*\n(?:  .*\n)*")


def kernels(target: Target) -> list[Rendered]:
    """Costs steer a schedule, so those that are to be replaced are left out. The dense model's head has 16 bits."""
    bare, found = target.model_copy(update={"derived_costs": None}), []
    with tempfile.TemporaryDirectory(prefix="kogen-") as folder:
        for config, weights in ((DENSE, "fp8"), (EXPERTS, None)):
            (model := Path(folder, "model.json")).write_text(json.dumps(config))
            kernel = render(BuildSpec.of(model, target=bare, weights=weights, knobs=KNOBS, tuned=False))
            assert isinstance(kernel, Rendered)
            found.append(kernel.with_command(""))
    return found


def digest(target: Target) -> str:
    """Of all that the costs follow from, but the compiler."""
    counter = (path.read_text() for path in sorted(Path(count.__file__).parent.glob("*.py")))
    parts = [repr(timing_of(target.architecture)), *counter, *(kernel.source for kernel in kernels(target))]
    return hashlib.sha256("".join(parts).encode()).hexdigest()[:12]


def _loops(kernel: Rendered) -> list[count.Counted]:
    compiled = kernel.check(kernel.source)
    return list(count.count_loops(compiled.listing, compiled.code, kernel.schedule))


def derive(target: Target) -> DerivedCosts:
    """Each is the mean of a kernel's loops."""
    dense, experts = kernels(target)
    loops = _loops(dense)
    plain = [one for one in loops if one.loop.weights == count.PLAIN]
    stage = fmean(one.loop.cycles for one in plain)
    costs = {
        "stage_cycles": stage,
        "hold_cycles": fmean(one.taking_cycles() for one in plain),
        "product_cycles": fmean(one.product_cycles() for one in plain),
    }
    for grid, own in ((dense.schedule.grid, loops), (experts.schedule.grid, _loops(experts))):
        (encoding,) = grid.encodings
        cycles = fmean(one.loop.cycles for one in own if one.loop.weights == encoding.name)
        costs[f"{encoding.name}_cycles"] = (cycles - stage) / grid.packing(encoding)
    return DerivedCosts(**{key: max(1, round(cycles)) for key, cycles in costs.items()})


def _write(target: Target, costs: DerivedCosts) -> None:
    path = TARGETS / f"{target.name}.yaml"
    head = f"{'derived_costs:':<33} # by `python -m tools.costs`, from the machine code of sources {digest(target)}"
    lines = [head, *(f"{f'  {key}: {cycles:.0f}':<33} # [derived] {_MEANINGS[key]}" for key, cycles in costs)]
    path.write_text("\n".join([_SECTION.sub("", path.read_text()), *lines, ""]))


@click.command()
@click.argument("names", nargs=-1, metavar="[TARGET]...")
@click.option("--write", is_flag=True, help="Put them in the descriptors of the bundled cards that were not measured.")
def main(names: tuple[str, ...], write: bool) -> None:
    """Print each target's derived costs beside those of its descriptor. It needs the targets' compilers, and no GPU."""
    unmeasured = [target for target in bundled_targets() if not target.costs]
    for target in map(load_target, names) if names else unmeasured:
        derived, stated = derive(target), target.costs or target.derived_costs
        for key, cycles in derived:
            old = getattr(stated, key, None)
            beside = f", {cycles / old - 1:+.0%} from the descriptor's {old:,.0f}" if old else ""
            click.echo(f"{target.name} {key}: {cycles:,.0f}{beside}")
        if write and target in unmeasured:
            _write(target, derived)


if __name__ == "__main__":
    main()
