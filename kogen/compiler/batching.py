"""The options that ask for more than one token a pass: a batch, speculation and prefill."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from numbers import Integral

from kogen.errors import RequestError
from kogen.ir.geometry import MAX_ROWS, SET_ROWS
from kogen.ir.schedule import Batch, Drafter
from kogen.models.draft_source import DraftSource, find_draft
from kogen.models.source import Architecture, Model, ModelName, Source

# The most drafts by default. A round makes only those that pay, but each row makes the whole kernel a little slower.
# A trained drafter therefore gets many only for a model whose time goes on weights that all rows share.
_LARGE_ELEMENTS = 10**9
MANY_DRAFTS, FEW_DRAFTS = SET_ROWS - 1, 3
SPECULATIONS: tuple[Drafter, ...] = ("lookup", "mtp")


@dataclass(frozen=True)
class Batching:
    """The fields are the keywords of `kogen.load`."""

    batch: int = 1
    speculate: str | None = None
    draft: ModelName | None = None
    draft_tokens: int | None = None
    prefill: bool | None = None  # None leaves it to kogen, which prefills on a GPU.

    def __post_init__(self) -> None:
        _count(self.batch, "batch", MAX_ROWS)
        if not isinstance(self.prefill, bool | None):
            raise RequestError(f"prefill must be True or False, not {self.prefill!r}")
        if self.speculate not in (None, *SPECULATIONS):
            raise RequestError(
                f"speculate must be lookup or mtp, not {self.speculate!r}; for a draft model, give draft"
            )
        if self.mtp and self.draft is not None:  # Lookup runs beside any drafter.
            raise RequestError("drafts come from mtp or from a draft model; give speculate or draft, not both")
        if self.draft_tokens is not None:
            _count(self.draft_tokens, "draft_tokens", MAX_ROWS - 1)
            if not self.drafter:
                raise RequestError("draft_tokens is given, but nothing makes drafts; add speculate or draft")

    @property
    def mtp(self) -> bool:
        return self.speculate == "mtp"

    @property
    def drafter(self) -> Drafter | None:
        return "model" if self.draft is not None else next((way for way in SPECULATIONS if way == self.speculate), None)

    @property
    def plan(self) -> Batch | None:
        """None if the kernel for one request is all that they need."""
        if self.drafter:
            usual = MANY_DRAFTS if self.drafter == "lookup" else FEW_DRAFTS
            return Batch(int(self.batch), self.drafter, int(self.draft_tokens or usual))
        return Batch(int(self.batch)) if self.batch > 1 else None

    def plan_with(self, draft: Model | None, model: Model | None = None) -> Batch | None:
        """A drafter of whole blocks has a number of drafts of its own, which is the default and the limit."""
        plan = self.plan
        if not (plan and draft):
            return plan
        if not (block := draft.graph.block):
            if draft.graph.recalls and not (draft.graph.feeds_back or self.draft_tokens):
                return replace(plan, drafts=1)
            many = draft.graph.recalls and not self.draft_tokens and model is not None and _has_cheap_rows(model)
            return replace(plan, drafts=MANY_DRAFTS) if many else plan
        if self.draft_tokens and self.draft_tokens > block.drafts:
            raise RequestError(
                f"draft_tokens is {self.draft_tokens}, but {draft.name} drafts {block.drafts} tokens a round; "
                "lower it, or leave it out"
            )
        return replace(plan, drafts=int(self.draft_tokens or min(block.drafts, MAX_ROWS - 1)))

    @property
    def labels(self) -> list[str]:
        """For the name of a build folder."""
        labels = [f"batch{self.batch}"] if self.batch > 1 else []
        if self.speculate or self.draft is not None:
            labels.append(f"{self.speculate if self.draft is None else 'draft'}{self.draft_tokens or ''}")
        return [*labels, "prefill"] if self.prefill else labels

    def check_one_kernel(self) -> None:
        if self.prefill and self.plan:
            raise RequestError("prefill has kernels of its own; build it apart from a batch or speculation")

    def find_draft(self, target: Source, arch: Architecture | None, weights: bool) -> DraftSource | None:
        return None if self.draft is None else find_draft(self.draft, target, arch, weights)

    def flags(self, draft: str | None = None) -> list[str]:
        """Those of the batch kernel, as on a command line, where the draft model may go by another name."""
        given = {
            "--batch": self.batch if self.batch > 1 else None,
            "--speculate": self.speculate,
            "--draft": self.draft and (draft or self.draft),
            "--draft-tokens": self.draft_tokens,
        }
        return [word for flag, value in given.items() if value is not None for word in (flag, str(value))]


def _has_cheap_rows(model: Model) -> bool:
    weights = model.graph.weights
    large = sum(math.prod(weight.shape) for weight in weights) >= _LARGE_ELEMENTS
    return large and not any(weight.experts for weight in weights)


def _count(value: object, name: str, most: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= int(value) <= most:
        raise RequestError(
            f"{name} must be an integer from 1 to {most}, not {value!r}: a step has room for {MAX_ROWS} tokens"
        )
