"""The source in a build folder, which may have been edited by hand, and the checks that it still fits its host.

The host's side of a kernel is planned afresh at each load. It fits only if the file began as the very source that this
kogen generates, and the edits have left alone what the two sides share.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Literal

from kogen.compiler.folder import SCHEDULE, sha256
from kogen.errors import KogenError
from kogen.io.digests import normalised, recorded_digest, with_digest, without_digest

KernelKind = Literal["single", "batch", "prefill"]
# The titles of sections of the source.
_CONSTANTS, _STRUCTS, _WEIGHTS = "The schedule", "What the host passes", "Where the weights lie"
# Nothing that the host allocates, packs or launches depends on these.
_FREE_CONSTANTS = ("kPollDelayCycles", "kPrefetchStages", "kPrefetchGapCycles", "kCopiesInFlight", "kHeldFragments")


@dataclass(frozen=True)
class EditedSource:
    """`command` is that of the banner, and `schedule` the folder's text of it.

    `built_sha256` is what the compiler's report says of the file as it was built, for one that has lost its digest.
    """

    path: Path
    text: str
    kind: KernelKind
    command: str
    schedule: str
    built_sha256: str | None = None

    def require_fit(self, generated: str, schedule: str) -> None:
        """`generated` and `schedule` are what the banner's command gives now."""
        lines = zip_longest(normalised(self.schedule).split("\n"), normalised(schedule).split("\n"), fillvalue="")
        for number, (found, expected) in enumerate(lines, 1):
            if found.rstrip() != expected.rstrip():
                raise self._stale(
                    f"{self.path.with_name(SCHEDULE)}:{number}: the folder's schedule has {found.strip()!r:.200}, "
                    f"but the host's has {expected.strip()!r:.200}"
                )
        if not self._began_as(generated):
            raise self._stale(
                f"{self.path} did not begin as the source that this kogen generates, or it has lost the digest in its "
                "last line, so the host may not match it"
            )
        code = _without_spacing(self.text)
        for name, value in re.findall(r"\b(k[A-Z]\w*) = ([^,;]+)", _section(generated, _CONSTANTS)):
            kept = re.search(rf"{name}={re.escape(_without_spacing(value))}[,;]", code)
            if not kept and name not in _FREE_CONSTANTS:
                raise KogenError(
                    f"{self.path}: the host relies on {name} = {value}; restore that, and change the schedule with "
                    "`kogen build --set`"
                )
        for declaration in _section(generated, _STRUCTS).split("\n\n"):
            if _without_spacing(declaration) not in code:
                first = next(line for line in declaration.split("\n") if _without_spacing(line))
                raise KogenError(
                    f"{self.path}: the host relies on the layout that begins `{first:.60}`; restore it as it was built"
                )
        for definition in re.findall(r"(?m)^#define .*", _section(generated, _WEIGHTS)):
            if _without_spacing(definition) not in code:
                raise KogenError(f"{self.path}: the host packs the weights by `{definition}`; restore that line")

    def _began_as(self, generated: str) -> bool:
        written = with_digest(generated, "cpp")
        if digest := recorded_digest(self.text):
            return digest == recorded_digest(written)
        unedited = normalised(without_digest(self.text)) == normalised(generated)
        return unedited or self.built_sha256 in (sha256(written.encode()), sha256(generated.encode()))

    def _stale(self, reason: str) -> KogenError:
        return KogenError(
            f"{reason}. The folder was built by another version of kogen, or for another model, architecture or "
            "descriptor. Give the right --model, --arch or --target, or build into a new folder and make your edits "
            "again there"
        )


def _section(source: str, title: str) -> str:
    start = source.index(f"// ---- {title} ----")
    return source[start : source.index("\n// ---- ", start)]


def _without_spacing(code: str) -> str:
    """Nor comments or line continuations, so that formatting a file changes nothing."""
    return re.sub(r"//.*|/\*(?s:.*?)(?:\*/|\Z)|\\(?=\s)|\s+", "", code)
