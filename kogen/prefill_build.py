"""The prefill kernels as a build."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace

from kogen.build_folder import Contents
from kogen.built import Build, Resources, report_head
from kogen.ir.prefill import Prefill
from kogen.toolchain.kernels import compile_prefill


@dataclass(frozen=True)
class RenderedPrefill:
    model: str
    prefill: Prefill
    source: str

    @property
    def _blocks(self) -> int:
        return max(phase.split.blocks(self.prefill.chunk) for phase in self.prefill.phases)

    @property
    def contents(self) -> Contents:
        prefill, target = self.prefill, self.prefill.schedule.target
        resources = {
            **report_head(self.model, prefill.schedule, self._blocks, prefill.threads, prefill.shared_bytes),
            "chunk_tokens": prefill.chunk,
            "scratch_bytes": prefill.scratch_bytes,
        }
        return Contents(f"prefill of {self.model} for {target.name}", self.source, str(prefill), resources, {})

    def compile(self) -> Build:
        prefill, compiled = self.prefill, compile_prefill(self.source, self.prefill)
        usage = asdict(compiled.usage)
        sizes = (self._blocks, prefill.threads, prefill.shared_bytes, prefill.schedule.weight_bytes)
        contents = replace(self.contents, compiled=usage)
        resources = Resources(*sizes, **usage)
        return Build(self.model, prefill, self.source, compiled.code, compiled.listing, resources, contents)
