"""What `kogen plan` says of several models, as one table. It needs no GPU."""

from __future__ import annotations

import click

from kogen.compiler.parallelism import Parallelism
from kogen.compiler.spec import BuildSpec
from kogen.errors import KogenError
from kogen.plan.forecast import Forecast, forecast
from kogen.target.loading import load_target

_TOKENS = 128


def _cells(alone: Forecast, sharded: Forecast) -> list[str]:
    fewest = 1 if alone.fit.fits else alone.fewest_gpus
    speed = f"{1e6 / sharded.prediction.us_per_token:,.0f}" if sharded.prediction and sharded.fit.fits else "-"
    return [str(fewest or "over 8"), speed]


@click.command()
@click.argument("models", nargs=-1, required=True)
@click.option("--target", "targets", multiple=True, default=("h200", "mi300x"), show_default=True)
@click.option("--tp", type=int, default=8, show_default=True, help="The GPUs for which tokens/s are predicted.")
@click.option("--position", type=click.IntRange(min=0), default=1024, show_default=True)
def main(models: tuple[str, ...], targets: tuple[str, ...], tp: int, position: int) -> None:
    """Sizes are those on one GPU of the first target, as if they fitted."""
    try:
        cards, parallel = list(map(load_target, targets)), Parallelism(tp)
        titles = [f"{card.name}: {title}" for card in cards for title in ("fewest GPUs", f"tokens/s on {tp}")]
        rows = [["Model", "Weights, GB", "A token reads, GB", *titles], ["---"] * (3 + len(titles))]
        for model in models:
            alone = [forecast(BuildSpec(model, card, tuned=False), position, _TOKENS) for card in cards]
            sharded = [
                forecast(BuildSpec(model, card, tuned=False, parallel=parallel), position, _TOKENS) for card in cards
            ]
            sizes = (f"{size / 1e9:,.1f}" for size in (alone[0].fit.weight_bytes, alone[0].bytes_per_token))
            cells = (cell for pair in zip(alone, sharded, strict=True) for cell in _cells(*pair))
            rows.append([alone[0].model.removesuffix(".json"), *sizes, *cells])
    except KogenError as error:
        raise click.ClickException(str(error)) from None
    click.echo("\n".join(f"| {' | '.join(row)} |" for row in rows))


if __name__ == "__main__":
    main()
