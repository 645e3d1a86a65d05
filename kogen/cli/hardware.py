"""`kogen doctor --hardware`."""

from __future__ import annotations

import logging
import os
import platform
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import click

from kogen.cli import options
from kogen.doctor.examination import Examination
from kogen.errors import DeviceError, KogenError
from kogen.extras import own_version
from kogen.io.digests import with_digest
from kogen.io.notes import filtering_notes
from kogen.io.outputs import check_files, write_files
from kogen.runtime.cards import find_card
from kogen.runtime.cuda import check_driver
from kogen.target.card import check_supported
from kogen.target.probe import descriptor

DEFAULT_FOLDER = "kogen-hardware"
DESCRIPTOR, REPORT = "card.yaml", "report.txt"


def examine_to(folder: Path, force: bool, as_json: bool, parts: Mapping[str, Callable[[], str]]) -> None:
    """`parts` describe the machine, for the report."""
    check_files(folder, dict.fromkeys((DESCRIPTOR, REPORT)), force)
    if not (card := find_card()):
        raise DeviceError("no GPU was found to test; check `nvidia-smi` or `rocminfo`")
    check_supported(card)
    check_driver(card)
    click.echo(f"Testing {card.name}. Leave it idle; this takes a few minutes.", err=True)
    examination, findings, start = Examination(card), [], time.monotonic()
    notes: list[str] = []

    def keep(note: logging.LogRecord) -> bool:
        """Notes on the test models, such as a fallback to other knobs, are for the report and not for the user."""
        notes.append(f"note: {note.getMessage()}")
        return False

    with filtering_notes(keep):
        for finding in examination.run():
            findings.append(finding)
            click.echo(finding, err=as_json)
    failed = [finding.name for finding in findings if finding.outcome == "FAIL"]
    verdict = f"FAIL: {', '.join(failed)}" if failed else "PASS"
    described = descriptor(card, examination.measured, "kogen doctor --hardware")
    lines = [*_machine(parts), "", *map(str, findings), f"{verdict}, in {time.monotonic() - start:.0f} s", "", *notes]
    # The report leaves the machine, so it does not name the user's home folder.
    report = "\n".join([*lines, "", described]).replace(f"{os.path.expanduser('~')}/", "~/")
    texts = {DESCRIPTOR: described, REPORT: report}
    write_files(folder, {name: with_digest(text, "hash") for name, text in texts.items()}, force)
    if as_json:
        files = {"descriptor": str(folder / DESCRIPTOR), "report": str(folder / REPORT)}
        options.print_json({"passed": not failed, "findings": [asdict(finding) for finding in findings], **files})
    else:
        click.echo(verdict)
    click.echo(f"Pass {folder / DESCRIPTOR} as --target, and please send us {folder / REPORT}.", err=True)
    if failed:
        raise SystemExit(1)


def _machine(parts: Mapping[str, Callable[[], str]]) -> Iterator[str]:
    yield f"kogen {own_version()}, Python {platform.python_version()}, {platform.platform()}"
    for name, describe in parts.items():
        with suppress(KogenError):  # The other vendor's compiler may well be missing.
            yield f"{name}: {describe()}"
