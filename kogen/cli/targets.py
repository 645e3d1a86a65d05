"""`kogen targets`."""

from __future__ import annotations

import os
from contextlib import closing
from pathlib import Path

import click

from kogen.bench import speed
from kogen.cli import options
from kogen.errors import DeviceError
from kogen.io.digests import with_digest
from kogen.io.outputs import check_file, write_file
from kogen.runtime.cards import find_card, open_device
from kogen.target.card import bundled_target_for
from kogen.target.loading import bundled_targets, load_target
from kogen.target.probe import probe
from kogen.target.schema import Target


@click.command()
@click.argument("names", metavar="[NAME|FILE]...", nargs=-1)
@click.option("--probe", "probing", is_flag=True, help="Measure the GPU present, and print a descriptor for it.")
@click.option("-o", "--output", metavar="FILE", help="With --probe: the file to write the descriptor to.")
@options.force
@options.as_json
def targets(names: tuple[str, ...], probing: bool, output: str | None, force: bool, as_json: bool) -> None:
    """List the bundled targets, check and show the ones named, or describe the GPU present."""
    if probing and (names or as_json):
        raise click.UsageError("--probe writes YAML for the GPU present, so it takes no names and no --json")
    if output is not None and not probing:
        raise click.UsageError("-o goes with --probe")
    if probing and output in (None, "-"):
        click.echo(_probe_card(), nl=False)
    elif output is not None:
        _probe_to(Path(os.path.expanduser(output)), force)
    else:
        _show([load_target(name) for name in names] or bundled_targets(), as_json)


def _probe_card() -> str:
    card = find_card()
    if card is None:
        raise DeviceError(
            "no GPU was found to probe; check `nvidia-smi` or `rocminfo`, or copy a bundled descriptor and edit it"
        )

    def read_rate(draft: Target) -> float:
        click.echo(f"Measuring how fast {card.name} reads memory.", err=True)
        with closing(open_device(card)) as device:
            return speed.read_rate(device, draft)

    return with_digest(probe(card, read_rate), "hash")


def _probe_to(path: Path, force: bool) -> None:
    check_file(path, force)
    write_file(path, _probe_card(), force)
    click.echo(f"Wrote {path}; pass it as --target.", err=True)


def _show(listed: list[Target], as_json: bool) -> None:
    if as_json:
        options.print_json({target.name: target.model_dump() for target in listed})
        return
    width = max(len("target"), *(len(target.name) for target in listed))
    click.echo(
        f"{'target':<{width}}  {'architecture':<12} {'SMs':>4} {'shared B':>9} {'L2 MiB':>7} {'GB':>5} "
        f"{'read GB/s':>10}  streams"
    )
    for t in listed:
        l2 = f"{t.l2_count} x {t.l2.bytes / 2**20:.0f}".removeprefix("1 x ")
        click.echo(
            f"{t.name:<{width}}  {t.architecture:<12} {t.compute.sms:>4} {t.compute.shared_bytes_per_block:>9,} "
            f"{l2:>7} {t.memory.bytes / 1e9:>5.0f} {t.memory.read_bytes_per_s / 1e9:>10,.0f}  {', '.join(t.streams)}"
        )
    if card := find_card():
        match = bundled_target_for(card)
        click.echo(f"\n{card.name} is present, with {card.sms} SMs: {match.name if match else 'no bundled target'}")
