"""Latent attention's prefill kernel on a target with wgmma."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from kogen.ir.geometry import ELEMENT_BYTES
from kogen.ir.library import Library
from kogen.ir.warpgroups import WARPGROUP_WARPS, WGMMA_MOST_COLUMNS, WGMMA_ROWS, Wgmma, warpgroup_library
from kogen.ops.heads.cache_rows import CACHE_SPAN
from kogen.ops.heads.warpgroups import Registers, share_registers, softmax_registers
from kogen.target.isa import BARRIER_BYTES, REGISTER_BYTES
from kogen.target.schema import Target

if TYPE_CHECKING:
    from kogen.ops.latent_attention.task import LatentAttentionTask

_CONSUMERS = 2
_STAGES = 2
_PRODUCER_REGISTERS = 56  # It holds the addresses of its entries.


class WarpgroupTile(NamedTuple):
    """A block has `lines` heads, and `stages` steps of `entries` of `pitch`. A consumer has half of `width` sums."""

    entries: int
    pitch: int
    width: int
    registers: Registers
    lanes: int

    @property
    def lines(self) -> int:
        return WGMMA_ROWS

    @property
    def stages(self) -> int:
        return _STAGES

    @property
    def threads(self) -> int:
        return (_CONSUMERS + 1) * WARPGROUP_WARPS * self.lanes

    @property
    def shared_bytes(self) -> int:
        """The queries, the entries, what one consumer hands to the other, and the barriers."""
        elements = (self.lines + _STAGES * self.entries) * self.pitch + self.lines * self.entries
        factors = 2 * WARPGROUP_WARPS * self.lanes * REGISTER_BYTES
        return elements * ELEMENT_BYTES + factors + 2 * _STAGES * BARRIER_BYTES

    def faults(self, name: str) -> Iterable[str]:
        return self.registers.faults(_CONSUMERS, name)

    @property
    def libraries(self) -> list[Library]:
        forms = [Wgmma(self.entries, "bf16", False), Wgmma(self.width // _CONSUMERS, "bf16", True)]
        return [warpgroup_library(forms), Library(93, "ops/latent_attention/prefill_warpgroups.j2")]


def find_tile(task: LatentAttentionTask, pitch: int, target: Target) -> WarpgroupTile | None:
    """None if the target has no wgmma, the shape does not suit it, or most of a block's lines would be idle."""
    half, rest = divmod(width := task.widths[0], _CONSUMERS)
    if not target.isa.has_warpgroups or rest or half % CACHE_SPAN or half > WGMMA_MOST_COLUMNS:
        return None
    registers = share_registers(_CONSUMERS, _PRODUCER_REGISTERS, target)
    tile = WarpgroupTile(WGMMA_ROWS, pitch, width, registers, target.compute.lanes)
    fits = tile.shared_bytes <= target.compute.shared_bytes_per_block
    fits &= softmax_registers(tile.entries, half) <= registers.consumer
    return tile if fits and (not task.chosen or 2 * task.heads >= tile.lines) else None
