"""The prefill kernels of a projection."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import ceil
from typing import TYPE_CHECKING

from kogen.ir.formula import Formula, Site, Step, terms_of
from kogen.ir.library import Library
from kogen.ir.prefill import STEP_COLUMNS, Accesses, Buffer, PhaseCode, PrefillPhase, Split
from kogen.ir.task import Output, View, all_states
from kogen.ops.projection.terms import Dot, Trailing
from kogen.ops.projection.tiling import Tiling, made_columns
from kogen.render.formulas import Printed, print_formula

if TYPE_CHECKING:
    from kogen.ops.projection.task import Projection

_TEMPLATE = "ops/projection/phases.j2"
LIBRARIES = (
    Library(10, "ops/projection/prefill_sweeps.j2"),
    Library(11, "ops/projection/prefill_tile.j2"),
    Library(12, "ops/projection/prefill_product.j2"),
)
QUANTISED_LIBRARIES = (Library(20, "encodings/codes.j2"), Library(21, "ops/projection/prefill_quantised.j2"))
BARE_PRODUCT = Formula((Step(Dot(0)),), (0,))  # The rest of a mixture's formula is left to `Combine`.


def print_row(formula: Formula, phase: PrefillPhase, parts: Buffer | None = None) -> Printed:
    return print_formula(formula, Site.PREFILL_ROW, reads=phase.reads, routing=phase.routing, parts=parts)


def picks_of(phase: PrefillPhase) -> list[Buffer]:
    return [phase.routing.picks, phase.routing.weights] if phase.routing else []


@dataclass(frozen=True)
class Sweeps(PrefillPhase):
    """A task's sweeps, which end in its `operand` or, for a map, in its outputs.

    For each of the task's formulas that runs here, `batches` has the pieces that a lane loads together. In a map
    without sweeps, each group of the split is a slice of the columns.
    """

    task: Projection
    operand: Buffer | None
    batches: tuple[int, ...]

    @property
    def fills_state(self) -> bool:
        trailing = any(isinstance(term, Trailing) for term in terms_of(self.task.formulas))
        return bool(all_states(self.task)) and not trailing

    def other_accesses(self) -> Accesses:
        return Accesses(picks_of(self), [self.operand] if self.operand else [])

    def faults(self, chunk: int) -> Iterable[str]:
        if self.split.groups > 1 and self.task.sweeps:
            yield f"{self.name} cuts rows into slices, but a sweep needs whole ones"

    def facts(self, lanes: int) -> Iterable[str]:
        slices = [f"slices={self.split.groups}"] if self.split.groups > 1 else []
        return ["template=sweeps", _batch_facts(self.split, self.batches), *slices]

    def equations(self) -> list[str]:
        return self.task.equations()[: len(self.batches)]

    def code(self, lanes: int) -> PhaseCode:
        makes = "map" if self.operand and self.operand.panels else "make_rows" if self.task.route else "make_operand"
        passes = [
            {
                "width": sweep.columns,
                "action": makes if sweep.operand else "reduce",
                "buffer": self.operand if sweep.operand else None,
                "reductions": sweep.reductions,
                "formula": print_row(sweep.formula, self),
            }
            for sweep in self.task.sweeps[: len(self.batches)]
        ]
        if not self.task.matrices:
            passes += (_map_view(output, self) for output in self.task.outputs)
        totals = list(self.writes.items()) if self.task.matrices else []
        view = {"name": self.name, "passes": list(zip(passes, self.batches, strict=True)), "totals": totals}
        return PhaseCode(_TEMPLATE, "sweeps", view | {"slices": self.split.groups}, LIBRARIES)


def _batch_facts(split: Split, batches: Sequence[int]) -> str:
    return f"block_tokens={split.tokens} batches={','.join(map(str, batches))}"


def _map_view(output: Output, phase: PrefillPhase, parts: Buffer | None = None) -> View:
    return {
        "width": output.value.width,
        "action": "map",
        "buffer": phase.writes[output.value],
        "reductions": (),
        "formula": print_row(output.formula, phase, parts),
    }


@dataclass(frozen=True)
class Combine(PrefillPhase):
    """Sums each row's `parts`, one for each of its picks, and then works out the task's output."""

    task: Projection
    parts: Buffer
    batch: int

    def other_accesses(self) -> Accesses:
        return Accesses([self.parts, *picks_of(self)], ())

    def faults(self, chunk: int) -> Iterable[str]:
        if not self.routing:
            return [f"{self.name} has no routing"]
        return self.size_faults(self.parts, chunk * self.routing.task.chosen, self.task.values[0].width)

    def facts(self, lanes: int) -> Iterable[str]:
        return ["template=combine", _batch_facts(self.split, [self.batch])]

    def equations(self) -> list[str]:
        return ["dot0 = sum(parts of the row's picks)", *self.task.equations()[len(self.task.sweeps) :]]

    def code(self, lanes: int) -> PhaseCode:
        passes = [(_map_view(output, self, self.parts), self.batch) for output in self.task.outputs]
        view = {"name": self.name, "passes": passes, "totals": (), "slices": 1}
        return PhaseCode(_TEMPLATE, "sweeps", view, LIBRARIES)


def product_equations(task: Projection) -> list[str]:
    lines, sweeps = task.equations(), len(task.sweeps)
    return [*lines[:sweeps], "part = dot0"] if task.mixes else lines[sweeps:]


@dataclass(frozen=True)
class Product(PrefillPhase):
    """If the task has a route, a tile's rows are picks of one expert, and the result has a row for each pick."""

    task: Projection
    operand: Buffer
    tiling: Tiling

    multiplies = True

    @property
    def shared_bytes(self) -> int:
        return self.tiling.shared_bytes

    def other_accesses(self) -> Accesses:
        lists = [self.routing.lists, self.routing.counts] if self.routing and self.task.route else []
        return Accesses([self.operand, *picks_of(self), *lists], ())

    def faults(self, chunk: int) -> Iterable[str]:
        task, tokens = self.task, self.tiling.tokens
        if not task.route:
            if self.operand.rows % tokens:
                yield f"{self.name} copies {tokens} rows at a time of an operand with {self.operand.rows}"
            return
        if not self.routing:
            yield f"{self.name} has no routing"
            return
        if task.route != self.routing.task:
            yield f"{self.name} follows another route than its task"
        picks, columns = chunk * self.routing.task.chosen, ceil(task.operand.width / STEP_COLUMNS) * STEP_COLUMNS
        yield from self.size_faults(self.operand, picks if task.mixes else chunk, columns)
        for buffer in self.writes.values():
            yield from self.size_faults(buffer, picks, task.values[0].width)
        # An expert's first pick opens a tile, and so does each whole tile of picks after it.
        opened = min(self.routing.task.experts, picks)
        tiles = opened + min((picks - opened) // tokens, opened * ((chunk - 1) // tokens))
        if (blocks := self.split.blocks(chunk)) < (most := tiles * self.tiling.strips(task.outputs[0])):
            yield f"{self.name} has {blocks} blocks, but a routing may need {most}"

    def facts(self, lanes: int) -> Iterable[str]:
        task, tiling = self.task, self.tiling
        yield f"template=product weights={task.weight_address(lanes)}"
        if task.encoding:
            yield f"encoding={task.encoding}"
        yield f"matrices={task.matrices}"
        if task.route:
            yield "rows=picks"
        yield f"tile={tiling.tokens}x{tiling.weight_rows}x{STEP_COLUMNS}"
        yield f"warps={tiling.warps_down}x{tiling.warps_across} stages={tiling.stages}"
        yield f"shared_bytes={tiling.shared_bytes}"

    def equations(self) -> list[str]:
        return product_equations(self.task)

    def code(self, lanes: int) -> PhaseCode:
        task, tiling = self.task, self.tiling
        strips = list(accumulate(map(tiling.strips, task.outputs), initial=0))
        outputs = [
            {
                "first_strip": first,
                "end_strip": end,
                "first_tile": output.first_tile,
                "width": output.value.width,
                "made_columns": made_columns(output.value),
                "buffer": self.writes[output.value],
                "formula": print_row(BARE_PRODUCT if task.mixes else output.formula, self),
            }
            for output, (first, end) in zip(task.outputs, pairwise(strips), strict=True)
        ]
        view = {
            "name": self.name,
            "columns": task.operand.width,
            "tiles": task.tiles,
            "matrices": task.matrices,
            "tiling": tiling,
            "strips": strips[-1],
            "whole_strips": all(x.value.width == tiling.strips(x) * tiling.strip_rows for x in task.outputs),
            "encoding": task.encoding,
            "routing": self.routing if task.route else None,
            "group": None,
            "mixes": task.mixes,
            "operand": self.operand,
            "weights": task.weights,
            "expert_stride": task.expert_stride(lanes),
            "outputs": outputs,
        }
        return PhaseCode(_TEMPLATE, "product", view, LIBRARIES + QUANTISED_LIBRARIES if task.encoding else LIBRARIES)
