"""`python -m benchmarks.lossless`: the escapes and bits a weight of `--weights lossless` in a real checkpoint."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Iterator

import click
import ml_dtypes

import kogen
from kogen.checkpoint.weights import WeightFiles
from kogen.cli import options
from kogen.encodings.lossless import compress, expand
from kogen.ir.weights import Weight
from kogen.models.compressing import alike_products
from kogen.models.source import open_model
from kogen.target.isa import FragmentLayout
from kogen.target.loading import DEFAULT_TARGET, load_target

MODELS = ("HuggingFaceTB/SmolLM2-1.7B-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct")
_ROWS = 512  # That are read at a time.


def _counts(files: WeightFiles, weight: Weight, fragment: FragmentLayout, check: bool) -> Iterator[dict[str, int]]:
    for expert in weight.each_expert:
        for first in range(0, weight.rows, _ROWS):
            rows = files.read(expert.piece(first, _ROWS)).astype(ml_dtypes.bfloat16)
            started = time.process_time_ns()
            found = compress(rows, fragment)
            taken = time.process_time_ns() - started
            if check:
                back = expand(found.tiles(0), found.overflow, fragment)[: len(rows), : weight.columns]
                if back.tobytes() != rows.tobytes():
                    raise click.ClickException(f"{expert} does not come back as it was")
            yield {
                "weights": rows.size,
                "escapes": found.escapes,
                "pieces": found.pieces.size,
                "overflowing": len(found.overflow),
                "bytes": found.pieces.nbytes + found.overflow.nbytes,
                "cpu_ns": taken,
            }


def _figures(counts: Counter[str]) -> dict[str, float]:
    return {
        "weights": counts["weights"],
        "escapes_per_million": round(1e6 * counts["escapes"] / counts["weights"], 1),
        "pieces": counts["pieces"],
        "overflowing_pieces": counts["overflowing"],
        "bits_per_weight": round(8 * counts["bytes"] / counts["weights"], 4),
        "weights_per_cpu_s": 10**9 * counts["weights"] // max(1, counts["cpu_ns"]),
    }


def measure(model: str, fragment: FragmentLayout, check: bool) -> dict[str, object]:
    opened = open_model(model, None, weights=True)
    matrices = dict.fromkeys(node.own_weight for nodes in alike_products(opened.graph) for node in nodes)
    if not (opened.files and matrices):
        raise click.ClickException(f"{model} has no checkpoint with matrices that the lossless form would hold")
    by_label: dict[str, Counter[str]] = defaultdict(Counter)
    for weight in matrices:
        for counts in _counts(opened.files, weight, fragment, check):
            by_label[weight.label].update(counts)
    each = {label: _figures(counts) for label, counts in by_label.items()}
    return {**_figures(sum(by_label.values(), Counter())), "matrices": each}


@click.command()
@click.argument("models", nargs=-1)
@click.option("--target", default=DEFAULT_TARGET, show_default=True, help="Its warps decide the size of a piece.")
@click.option("--check/--no-check", default=True, show_default=True, help="Decode every weight again, and compare.")
def main(models: tuple[str, ...], target: str, check: bool) -> None:
    """Compress the layers of each of MODELS, even if a load would not, and print JSON figures. It needs no GPU."""
    try:
        fragment = load_target(target).isa.fragment
        options.print_json({model: measure(model, fragment, check) for model in models or MODELS})
    except kogen.KogenError as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()
