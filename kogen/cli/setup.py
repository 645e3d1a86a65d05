"""`kogen setup` and `kogen doctor`: what this machine needs, and getting it."""

from __future__ import annotations

import os
import shlex
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from itertools import groupby, permutations
from pathlib import Path
from typing import get_args

import click

from kogen.cli import options
from kogen.cli.hardware import DEFAULT_FOLDER, examine_to
from kogen.errors import DeviceError, KogenError, ToolchainError
from kogen.extras import EXTRAS, install_command, reinstall_command, require_extra
from kogen.io.progress import byte_progress
from kogen.runtime.cards import can_reach, cards_from, find_card
from kogen.runtime.cuda import check_driver
from kogen.target.card import Card, bundled_target_for, check_supported, runs_on
from kogen.target.isa import ISAS, Vendor
from kogen.target.loading import bundled_targets
from kogen.target.probe import nearest_target
from kogen.target.schema import Target
from kogen.toolchain import clang, hiprtc, nvdisasm, nvrtc
from kogen.toolchain.cache import cache_folder
from kogen.toolchain.fetching import CHANNEL, Progress, fetch_clang, fetch_rocm
from kogen.toolchain.host import compile_simulated
from kogen.toolchain.rocm import FETCHED_VERSION, LIBRARIES, fetched_folder, find_rocm, has_fetched_rocm, require_rocm
from kogen.toolchain.trial import compile_prelude
from kogen.toolchain.vendors import takes_clang

_channel = click.option(
    "--channel", default=CHANNEL, show_default=True, help="A conda channel: a name, a URL or a folder."
)


@click.group()
def setup() -> None:
    """Fetch a toolchain."""


@setup.command()
@_channel
@click.option("--always", is_flag=True, help="Fetch it even beside another ROCm, for ROCM_PATH to name.")
def rocm(channel: str, always: bool) -> None:
    """Fetch ROCm's compiler and runtime for this user, unless there is a ROCm already."""
    if not (has_fetched_rocm() if always else find_rocm()):
        with _fetching(f"ROCm {FETCHED_VERSION}", channel) as progress:
            fetch_rocm(channel, progress, always)
    click.echo(f"To use it: export ROCM_PATH={shlex.quote(str(fetched_folder()))}" if always else _loaded_rocm())


@setup.command("clang")
@_channel
def setup_clang(channel: str) -> None:
    """Fetch a clang for this user, to build for gfx950 where there is no ROCm 7."""
    if not clang.is_fetched():
        with _fetching(f"clang {clang.RELEASE}", channel) as progress:
            fetch_clang(channel, progress)
    click.echo(_fetched_clang())


@contextmanager
def _fetching(what: str, channel: str) -> Iterator[Progress]:
    click.echo(f"Fetching {what} from {channel}.", err=True)
    with byte_progress() as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _fetched_clang() -> str:
    return f"{clang.version()} in {clang.fetched_folder()}"


def _loaded_rocm() -> str:
    found = require_rocm()
    description = f"{hiprtc.version()} in {found.folder} ({found.origin})"
    for file in map(hiprtc.library_file, LIBRARIES):
        if not file.is_relative_to(found.folder):
            description += f", with {file}"
    named = os.environ.get("ROCM_PATH")
    if found.from_pip and named and Path(named).resolve() != found.folder.resolve():
        description += f", which hip-python prefers to ROCM_PATH ({named})"
    return description


def _rocm() -> str:
    description, target = _loaded_rocm(), _trial_target("amd")
    try:
        compiler = compile_prelude(target)
    except ToolchainError as cause:
        raise ToolchainError(f"{description} {cause}; {require_rocm().way_out}") from None
    return f"{description}; its {compiler} compiles the prelude for {target.architecture}"


def _newer_amd() -> str:
    target = next(each for each in bundled_targets() if each.architecture in clang.ARCHITECTURES)
    description = _fetched_clang() if takes_clang(target.architecture) else _loaded_rocm()
    try:
        compile_prelude(target)
    except ToolchainError as cause:
        raise ToolchainError(f"{description} {cause}; install it again") from None
    return f"{description}; it compiles the prelude for {target.architecture}"


def _nvrtc() -> str:
    version, target = nvrtc.version(), _trial_target("nvidia")
    try:
        compile_prelude(target)
    except ToolchainError as cause:
        raise ToolchainError(f"{version} {cause}; run `{reinstall_command(nvrtc.PACKAGE)}`") from None
    return f"{version}; it compiles the prelude for {target.architecture}"


def _trial_target(vendor: Vendor) -> Target:
    """Of the architecture of the vendor's card, if there is one that kogen supports.

    Otherwise it is the oldest that has all of the vendor's streams.
    """
    with suppress(KogenError):  # The line for the GPU reports it.
        if card := find_card(vendor):
            check_supported(card)
            nearest = nearest_target(card)
            return nearest if runs_on(nearest, card) else nearest.model_copy(update={"architecture": card.architecture})
    own = (each for each in bundled_targets() if each.vendor == vendor)
    return min(own, key=lambda each: (-len(each.streams), ISAS.index(each.isa)))


def _host_compiler() -> str:
    compile_simulated("inline constexpr int kStandard = 17;", "")
    return "compiles and links C++17"


def _gpus() -> str:
    """It counts as found if either vendor's first card can run a kernel."""
    described, faults = [], []
    for vendor in get_args(Vendor):
        try:
            if first := find_card(vendor):
                check_supported(first)
                check_driver(first)
                described.append(_alike_gpus(cards_from(first)))
        except KogenError as fault:
            faults.append(str(fault))
    if not described:
        absent = "no GPU answers; install its driver (NVIDIA's 580 or later, or amdgpu), or run with `--device sim`"
        raise DeviceError("; ".join(faults) or absent)
    return "; ".join([*described, *faults])


def _alike_gpus(cards: list[Card]) -> str:
    if len(cards) == 1:
        return _gpu(cards[0])
    described = []
    for description, alike in groupby(cards, _gpu):
        described.append(f"GPU {', '.join(str(card.ordinal) for card in alike)}: {description}")
    return "; ".join([*described, _peer_access(cards)])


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
    try:
        return ", ".join(f"{name} {metadata.version(name)}" for name in EXTRAS[extra])
    except metadata.PackageNotFoundError as absent:  # Any folder of that name on the path can be imported.
        raise KogenError(f"{absent.name} is not installed; run `{install_command(extra)}`") from None


# Each part, what needs it, and a function that describes it or raises an error with the way out.
_PARTS: dict[str, tuple[str, Callable[[], str]]] = {
    "nvrtc": ("NVIDIA targets", _nvrtc),
    "nvdisasm": ("NVIDIA targets", lambda: f"{nvdisasm.version()} at {nvdisasm.program()}"),
    "rocm": ("AMD targets", _rocm),
    "gfx950": ("the target mi355x", _newer_amd),
    "c++": ("the simulator", _host_compiler),
    "gpu": ("running at speed", _gpus),
    "cache": ("quick starts", _cache),
    "transformers": ("kogen verify", lambda: _libraries("reference")),
    "fastapi": ("kogen serve", lambda: _libraries("serve")),
    "ray": ("serve --replicas", lambda: _libraries("ray")),
    "optuna": ("kogen tune", lambda: _libraries("tune")),
}


@click.command()
@click.option("--hardware", is_flag=True, help="Test and measure the GPUs, and write a descriptor and a report.")
@click.option("-o", "--output", metavar="FOLDER", help=f"With --hardware: where to write them. [{DEFAULT_FOLDER}]")
@options.force
@options.as_json
def doctor(hardware: bool, output: str | None, force: bool, as_json: bool) -> None:
    """Say which compilers, GPUs and libraries are here, and how to get each one that is missing.

    With --hardware, test what only a card can settle. That takes a few minutes, and exits with 1 if a test fails.
    """
    if hardware:
        parts = {name: _PARTS[name][1] for name in ("gpu", "nvrtc", "rocm")}
        return examine_to(Path(os.path.expanduser(output or DEFAULT_FOLDER)), force, as_json, parts)
    if output is not None or force:
        raise click.UsageError("-o and --force go with --hardware")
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
