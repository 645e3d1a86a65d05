"""What `kogen.build` returns."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from kogen.compiler.folder import Contents
from kogen.compiler.folder_writer import write_folder
from kogen.io.authorship import Refusal
from kogen.ir.prefill import Prefill
from kogen.ir.schedule import Schedule
from kogen.toolchain.loops.count import InnerLoop, count_loops


@dataclass(frozen=True)
class Resources:
    """What a block of the kernel takes. From `compiler` on, they are the compiler's figures.

    For prefill, each is the highest of any of its kernels.
    """

    blocks: int
    threads: int
    shared_bytes: int
    weight_bytes: int
    compiler: str
    registers: int
    stack_bytes: int
    spill_bytes: int
    static_shared_bytes: int
    scalar_registers: int
    scalar_spills: int


@dataclass(frozen=True)
class Build:
    model: str
    schedule: Schedule | Prefill
    source: str
    binary: bytes
    listing: str
    resources: Resources
    _contents: Contents = field(repr=False, compare=False)

    @cached_property
    def inner_loops(self) -> tuple[InnerLoop, ...]:
        """The loops that take weights from the ring, with cycles derived from their machine code. Prefill has none."""
        if isinstance(self.schedule, Prefill):
            return ()
        return tuple(counted.loop for counted in count_loops(self.listing, self.binary, self.schedule))

    def write(self, folder: str | os.PathLike[str], *, force: bool = False) -> None:
        """Write a build folder: source, schedule, resource report, binary, ISA listing and the compiler's report.

        It refuses to replace or delete a file that kogen did not write, or one edited since, unless `force` is set.
        """
        try:
            write_folder(Path(folder), self._contents, self.binary, self.listing, force=force)
        except Refusal as refusal:
            raise Refusal(refusal.obstacles, "force=True") from None


def report_head(model: str, schedule: Schedule, blocks: int, threads: int, shared_bytes: int) -> dict[str, str | int]:
    """How the resource report of every kind of kernel begins."""
    target = schedule.target
    return {
        "model": model,
        "target": target.name,
        "vendor": target.vendor,
        "architecture": target.architecture,
        "blocks": blocks,
        "threads": threads,
        "shared_bytes": shared_bytes,
        "shared_limit_bytes": target.compute.shared_bytes_per_block,
        "weight_bytes": schedule.weight_bytes,
    }
