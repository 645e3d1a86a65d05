"""`python -m tools.costs`: derives the costs of the bundled cards that were not measured, from their machine code."""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

import click

import kogen
from kogen.ir.schedule import Schedule
from kogen.models.shapes import SHAPES
from kogen.resources import TARGETS
from kogen.target.loading import bundled_targets, load_target
from kogen.target.schema import DerivedCosts, Target
from kogen.toolchain.loops.count import PLAIN, Counted, count_loops

# The rows fill whole stages in every encoding, and a block has more stages than it can hold.
_SIZES = {"num_hidden_layers": 1, "hidden_size": 4096, "num_attention_heads": 64, "head_dim": 64, "vocab_size": 8192}
DENSE = {**SHAPES["llama-3.1-8b"], **_SIZES, "num_key_value_heads": 64}
EXPERTS = {**SHAPES["gpt-oss-20b"], **DENSE, "model_type": "gpt_oss", "intermediate_size": 4096, "num_local_experts": 8}
KNOBS = {"head_filter": "none", "held_fragments": 4}  # These only shorten the compiler's work.
_MEANINGS = {
    "stage_cycles": "taking a stage of 16-bit weights, and multiplying it",
    "hold_cycles": "only taking it",
    "product_cycles": "only multiplying it",
    "fp8_cycles": "what FP8 adds, for each stage of its columns",
    "mxfp4_cycles": "the same, of MXFP4",
}
_SECTION = re.compile(r"\nderived_costs:.*\n(?:  .*\n)*")


def _loops(config: Mapping[str, Any], target: Target, weights: str | None) -> tuple[list[Counted], dict[str, int]]:
    """And how many stages of columns each encoding packs into one of the ring."""
    with tempfile.TemporaryDirectory(prefix="kogen-") as folder:
        model, descriptor = Path(folder, "model.json"), Path(folder, "target.yaml")
        model.write_text(json.dumps(config))
        # Costs steer a schedule, so those that are to be replaced are left out.
        descriptor.write_text(target.model_dump_json(exclude={"derived_costs"}, exclude_none=True))
        built = kogen.build(model, descriptor, weights=weights, knobs=KNOBS, tuned=False)
    schedule = built.schedule
    assert isinstance(schedule, Schedule)
    packings = {encoding.name: schedule.grid.packing(encoding) for encoding in schedule.grid.encodings}
    return list(count_loops(built.listing, built.binary, schedule)), packings


def derive(target: Target) -> DerivedCosts:
    """Each is the mean of a kernel's loops. The dense model's head stays in 16 bits."""
    (dense, fp8), (experts, mxfp4) = _loops(DENSE, target, "fp8"), _loops(EXPERTS, target, None)
    plain = [one for one in dense if one.loop.weights == PLAIN]
    stage = fmean(one.loop.cycles for one in plain)
    costs = {
        "stage_cycles": stage,
        "hold_cycles": fmean(one.taking_cycles() for one in plain),
        "product_cycles": fmean(one.product_cycles() for one in plain),
    }
    for name, packing in (fp8 | mxfp4).items():
        cycles = fmean(one.loop.cycles for one in (*dense, *experts) if one.loop.weights == name)
        costs[f"{name}_cycles"] = (cycles - stage) / packing
    return DerivedCosts(**{key: max(1, round(cycles)) for key, cycles in costs.items()})


def _write(name: str, costs: DerivedCosts) -> None:
    path = TARGETS / f"{name}.yaml"
    head = f"{'derived_costs:':<33} # By `python -m tools.costs`, from machine code. Other costs are the H200's."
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
            _write(target.name, derived)


if __name__ == "__main__":
    main()
