"""`kogen setup rocm` and `kogen doctor`: what this machine needs, and getting it."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from importlib import metadata
from itertools import groupby, permutations

import click
import rich.console
import rich.progress

from kogen.cli import options
from kogen.errors import DeviceError, KogenError, ToolchainError
from kogen.extras import EXTRAS, require_extra
from kogen.runtime.cards import can_reach, cards_from, find_card
from kogen.target.card import Card, bundled_target_for
from kogen.toolchain import hiprtc, nvdisasm, nvrtc
from kogen.toolchain.cache import cache_folder
from kogen.toolchain.fetching import CHANNEL, fetch_rocm
from kogen.toolchain.host import compile_simulated
from kogen.toolchain.rocm import FETCHED_VERSION, find_rocm, require_rocm


@click.group()
def setup() -> None:
    """Fetch a toolchain."""


@setup.command()
@click.option("--channel", default=CHANNEL, show_default=True, help="A conda channel: a name, a URL or a folder.")
def rocm(channel: str) -> None:
    """Fetch ROCm's compiler and runtime for this user, unless there is a ROCm already."""
    if find_rocm() is None:
        click.echo(f"Fetching ROCm {FETCHED_VERSION} from {channel}.", err=True)
        console = rich.console.Console(stderr=True)
        columns = (rich.progress.BarColumn(), rich.progress.DownloadColumn())
        with rich.progress.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
            task = bar.add_task("", total=None)
            fetch_rocm(channel, lambda done, total: bar.update(task, completed=done, total=total))
    click.echo(_rocm())


def _rocm() -> str:
    found = require_rocm()
    return f"{hiprtc.version()} in {found.folder} ({'fetched' if found.fetched else 'installed'})"


def _host_compiler() -> str:
    compile_simulated("inline constexpr int kStandard = 17;", "")
    return "compiles and links C++17"


def _gpus() -> str:
    vendors = [cards_from(first) for first in (find_card("nvidia"), find_card("amd")) if first]
    if not vendors:
        raise DeviceError("no GPU answers; install its driver (CUDA 13, or amdgpu), or run with `--device sim`")
    described = []
    for cards in vendors:
        if len(cards) == 1:
            described.append(_gpu(cards[0]))
            continue
        for description, alike in groupby(cards, _gpu):
            described.append(f"GPU {', '.join(str(card.ordinal) for card in alike)}: {description}")
        described.append(_peer_access(cards))
    return "; ".join(described)


def _gpu(card: Card) -> str:
    target = bundled_target_for(card)
    fit = f"target {target.name}" if target else "no bundled target; write one with `kogen targets --probe`"
    return f"{card.name}, {card.architecture}, {card.sms} SMs: {fit}"


def _peer_access(cards: list[Card]) -> str:
    links = [(card.ordinal, peer.ordinal) for card, peer in permutations(cards, 2) if can_reach(card, peer)]
    if len(links) == len(cards) * (len(cards) - 1):
        return f"peer access among all {len(cards)}"
    named = [f"{a}<->{b}" if (b, a) in links else f"{a}->{b}" for a, b in links if a < b or (b, a) not in links]
    return f"peer access only {', '.join(named)}" if links else "no peer access"


def _cache() -> str:
    folder = cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as cause:
        raise ToolchainError(f"cannot write {folder}: {cause.strerror}; set KOGEN_CACHE to a writable folder") from None
    return str(folder)


def _libraries(extra: str) -> str:
    require_extra(extra, "it")
    return ", ".join(f"{name} {metadata.version(name)}" for name in EXTRAS[extra])


# Each part, what needs it, and a function that describes it or raises an error with the way out.
_PARTS: dict[str, tuple[str, Callable[[], str]]] = {
    "nvrtc": ("NVIDIA targets", nvrtc.version),
    "nvdisasm": ("NVIDIA targets", lambda: f"{nvdisasm.version()} at {nvdisasm.program()}"),
    "rocm": ("AMD targets", _rocm),
    "c++": ("the simulator", _host_compiler),
    "gpu": ("running at speed", _gpus),
    "cache": ("quick starts", _cache),
    "transformers": ("kogen verify", lambda: _libraries("reference")),
    "fastapi": ("kogen serve", lambda: _libraries("serve")),
    "ray": ("serve --replicas", lambda: _libraries("ray")),
    "optuna": ("kogen tune", lambda: _libraries("tune")),
}


@click.command()
@options.as_json
def doctor(as_json: bool) -> None:
    """Say which compilers, GPUs and libraries are here, and how to get each one that is missing."""
    report = {}
    for name, (needed_for, describe) in _PARTS.items():
        try:
            found, detail = True, describe()
        except KogenError as error:
            found, detail = False, str(error)
        report[name] = {"found": found, "needed_for": needed_for, "detail": detail}
        if not as_json:
            click.echo(f"{name:<13} {'found' if found else 'missing':<8} {needed_for:<17} {detail}")
    if as_json:
        options.print_json(report)
