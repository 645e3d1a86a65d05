"""A projection's prefill kernels on a target with warpgroups."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import ceil, isqrt
from typing import TYPE_CHECKING

from kogen.ir.formula import Formula, Site
from kogen.ir.geometry import LANE_BYTES, QUAD, is_scaled, tile_bytes
from kogen.ir.library import Library
from kogen.ir.prefill import STEP_COLUMNS, Accesses, Buffer, PhaseCode, PrefillPhase, SortedPicks
from kogen.ir.terms import Kept, Received
from kogen.ir.warpgroups import Wgmma, warpgroup_library
from kogen.ops.projection.fused_sweeps import FusedSweep
from kogen.ops.projection.phases import (
    BARE_PRODUCT,
    LIBRARIES,
    QUANTISED_LIBRARIES,
    picks_of,
    print_row,
    product_equations,
)
from kogen.ops.projection.warpgroup_tiling import STRIP_ROWS, TILE_COST_TOKENS, UNIT_ROWS, WarpgroupTiling
from kogen.render.formulas import print_formula

if TYPE_CHECKING:
    from kogen.ops.projection.task import Projection

_TEMPLATE = "ops/projection/warpgroup_phases.j2"
_LIBRARIES = (
    *LIBRARIES,
    Library(13, "ops/projection/warpgroup_tiles.j2"),
    Library(14, "ops/projection/warpgroup_product.j2"),
)
_QUANTISED_LIBRARIES = (*QUANTISED_LIBRARIES, Library(22, "ops/projection/warpgroup_quantised.j2"))
_GATHER = Library(88, "ops/experts/prefill_gather.j2")


def _sorted_faults(phase: PrefillPhase, by_expert: SortedPicks, panels: Iterable[Buffer], chunk: int) -> Iterator[str]:
    """An expert's first pick opens a unit and a tile, and so does each whole unit or tile of picks after it."""
    if not phase.routing:
        yield f"{phase.name} has no routing"
        return
    picks = chunk * phase.routing.task.chosen
    opened = min(phase.routing.task.experts, picks)
    rows = UNIT_ROWS * (opened + (picks - opened) // UNIT_ROWS)
    for buffer in (by_expert.order, *panels):
        yield from phase.size_faults(buffer, rows, 1)
    if (words := by_expert.table.rows * by_expert.table.pitch) < (
        most := QUAD * (1 + opened + (picks - opened) // by_expert.tile_rows)
    ):
        yield f"{by_expert.table.name} has {words} words, but a routing may need {most}"


@dataclass(frozen=True)
class Gather(PrefillPhase):
    """Copies each pick's row of `source` to its sorted row of `to`."""

    source: Buffer
    to: Buffer
    by_expert: SortedPicks

    def other_accesses(self) -> Accesses:
        lists = [self.routing.lists, self.routing.counts] if self.routing else []
        return Accesses([self.source, *lists], [self.to, self.by_expert.order, self.by_expert.table])

    def faults(self, chunk: int) -> Iterable[str]:
        yield from _sorted_faults(self, self.by_expert, [self.to], chunk)
        yield from self.size_faults(self.to, 1, self.source.pitch)
        if self.routing:
            picks = chunk * self.routing.task.chosen
            opened = min(self.routing.task.experts, picks)
            most = opened + min((picks - opened) // UNIT_ROWS, opened * ((chunk - 1) // UNIT_ROWS))
            if (blocks := self.split.blocks(chunk)) < most:
                yield f"{self.name} has {blocks} blocks, but a routing may need {most}"

    def facts(self, lanes: int) -> Iterable[str]:
        return [f"template=gather block_rows={UNIT_ROWS}"]

    def equations(self) -> list[str]:
        return ["sorted = the operand's row of each pick, expert by expert"]

    def code(self, lanes: int) -> PhaseCode:
        view = {
            "name": self.name,
            "routing": self.routing,
            "source": self.source,
            "to": self.to,
            "sorted": self.by_expert,
            "unit_rows": UNIT_ROWS,
            "tile_units": self.by_expert.tile_rows // UNIT_ROWS,
        }
        return PhaseCode(_TEMPLATE, "gather", view, [_GATHER])


@dataclass(frozen=True)
class WarpgroupProduct(PrefillPhase):
    """With `by_expert`, the operand has sorted rows. So has a result in panels, and any other has a row for each pick.

    `sms` blocks share the tiles. For each output, `batches` has the tokens that a lane of the epilogue loads together.
    """

    task: Projection
    operand: Buffer
    tiling: WarpgroupTiling
    by_expert: SortedPicks | None
    sms: int
    batches: tuple[int, ...]
    fused: FusedSweep | None

    multiplies = True

    @property
    def threads(self) -> int:
        return self.tiling.threads

    @property
    def shared_bytes(self) -> int:
        return self.tiling.shared_bytes

    @property
    def chosen(self) -> int:
        return self.task.route.chosen if self.task.route else 1

    def other_accesses(self) -> Accesses:
        tables = [self.by_expert.order, self.by_expert.table] if self.by_expert else []
        made = [self.fused.operand, *self.fused.totals.values()] if self.fused else []
        return Accesses([self.operand, *picks_of(self), *tables], made)

    def faults(self, chunk: int) -> Iterable[str]:
        task, step = self.task, self.tiling.token_step
        panels = [self.operand, *(buffer for buffer in self.writes.values() if buffer.panels)]
        if not self.operand.panels:
            yield f"{self.name} needs an operand in panels, which {self.operand.name} is not"
        yield from self.size_faults(self.operand, 1, ceil(task.operand.columns / STEP_COLUMNS) * STEP_COLUMNS)
        yield from (f"{x.name} has {x.rows} rows, which a swizzle of 8 does not divide" for x in panels if x.rows % 8)
        if (groups := task.input_groups) > 1 and (
            task.operand.width % STEP_COLUMNS or task.values[0].width * task.matrices % (groups * STRIP_ROWS)
        ):
            yield f"a panel or a strip of {self.name} lies in two groups"
        if fused := self.fused:
            yield from self.size_faults(fused.operand, chunk, task.values[0].width)
            for buffer in fused.totals.values():
                if buffer.pitch != (strips := ceil(task.values[0].width / STRIP_ROWS)):
                    yield f"{buffer.name} has {buffer.pitch} partial results for the {strips} strips of {self.name}"
            if {fused.operand, *fused.totals.values()} & {self.operand, *self.reads.values()}:
                yield f"{self.name} overwrites its own operand or totals"
        if not self.by_expert:
            yield from self.size_faults(self.operand, ceil(chunk / step) * step, 1)
            return
        yield from _sorted_faults(self, self.by_expert, panels, chunk)
        if self.by_expert.tile_rows > self.tiling.tokens:
            yield f"{self.name} has room for {self.tiling.tokens} rows, but a tile may have {self.by_expert.tile_rows}"
        if self.routing and task.route != self.routing.task:
            yield f"{self.name} follows another route than its task"
        for buffer in self.writes.values():
            yield from self.size_faults(buffer, chunk * self.chosen, task.values[0].width)

    def facts(self, lanes: int) -> Iterable[str]:
        task, tiling = self.task, self.tiling
        yield f"template=warpgroup_product weights={task.weight_address(lanes)}"
        if task.encoding:
            yield f"encoding={task.encoding}"
        yield f"matrices={task.matrices}"
        if task.route:
            yield "rows=picks"
        if task.input_groups > 1:
            yield f"input_groups={task.input_groups}"
        yield f"tile={tiling.tokens}x{STRIP_ROWS}x{STEP_COLUMNS} threads={tiling.threads} stages={tiling.stages}"
        yield f"shared_bytes={tiling.shared_bytes}"

    def equations(self) -> list[str]:
        if not (fused := self.fused):
            return product_equations(self.task)
        forms = [f"{term.name} = {term.rule}({{}})" for term in fused.sweep.reductions]
        line = fused.sweep.formula.equation(*forms, f"{fused.operand.name} = {{}}")
        return [*product_equations(self.task), f"for the next layer: {line}" if fused.layers else line]

    def code(self, lanes: int) -> PhaseCode:
        task, tiling = self.task, self.tiling
        strips = list(accumulate(map(tiling.strips, task.outputs), initial=0))
        formulas: list[Formula] = [BARE_PRODUCT if task.mixes else output.formula for output in task.outputs]
        outputs = [
            {
                "first_strip": first,
                "end_strip": end,
                "first_tile": output.first_tile,
                "width": output.value.width,
                "batch": batch,
                "buffer": self.writes[output.value],
                "formula": print_row(formula, self),
                "prefetched": [self.reads[term.value] for term in formula.terms if isinstance(term, Received | Kept)],
            }
            for output, formula, batch, (first, end) in zip(
                task.outputs, formulas, self.batches, pairwise(strips), strict=True
            )
        ]
        view = {
            "name": self.name,
            "threads": self.threads,
            "columns": task.operand.width,
            "tiles": task.tiles,
            "matrices": task.matrices,
            "strips": strips[-1],
            "groups": task.input_groups,
            "plan": tiling,
            "blocks": self.sms,
            "band": isqrt(self.sms) + 1,
            "tile_cost": TILE_COST_TOKENS,
            "encoding": task.encoding,
            "bound_by_memory": bool(task.route) and not is_scaled(task.encoding),
            "sorted": self.by_expert,
            "chosen": self.chosen,
            "operand": self.operand,
            "weights": task.weights,
            "tile_words": tile_bytes(task.operand.width, lanes, task.encoding) // LANE_BYTES,
            "expert_words": task.expert_stride(lanes) // LANE_BYTES if task.route else 0,
            "outputs": outputs,
            "fused": self.fused,
            "swept": self.fused and print_formula(self.fused.sweep.formula, Site.PREFILL_ROW, reads=self.fused.reads),
        }
        forms = warpgroup_library(Wgmma(length, self.operand.element, True) for length in tiling.lengths)
        libraries = [forms, *_LIBRARIES, *(_QUANTISED_LIBRARIES if task.encoding else ())]
        return PhaseCode(_TEMPLATE, "product", view, libraries)
