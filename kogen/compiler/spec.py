"""Every option that decides what a kernel is, checked once."""

from __future__ import annotations

import os
import shlex
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, TypedDict, Unpack

from kogen.checkpoint import hub
from kogen.compiler.batching import Batching
from kogen.compiler.edited_source import EditedSource, KernelKind
from kogen.compiler.parallelism import ONE_GPU, Parallelism
from kogen.errors import RequestError
from kogen.ir.knobs import KnobSettings, read_knobs
from kogen.models.quantising import check_request
from kogen.models.shapes import SHAPES
from kogen.models.source import Architecture, ModelName
from kogen.runtime.cards import find_card
from kogen.target.card import bundled_target_for
from kogen.target.loading import DEFAULT_TARGET, TargetName, bundled_targets, load_target
from kogen.target.schema import Target


class BuildOptions(TypedDict, total=False):
    """The options as users give them: to `kogen.build` and `kogen.load`, on a command line, or in `kogen.yaml`."""

    target: TargetName | Target | None
    arch: Architecture | None
    weights: str | None
    knobs: KnobSettings | None
    tuned: bool
    tp: int
    shared_gpu: bool
    emulated_link_us: float | None
    batch: int
    speculate: str | None
    draft: ModelName | None
    draft_tokens: int | None
    prefill: bool | None


@dataclass(frozen=True)
class BuildSpec:
    """A `target` of None is left to the machine. With `profile`, the kernel records when each phase ends.

    `edited` is the source of a build folder, which a load takes in place of the generated kernel of its kind.
    """

    model: ModelName
    target: Target | None = None
    arch: Architecture | None = None
    weights: str | None = None
    knobs: KnobSettings = field(default_factory=dict)
    tuned: bool = True
    parallel: Parallelism = ONE_GPU
    batching: Batching = field(default_factory=Batching)
    profile: bool = False
    edited: EditedSource | None = None

    def __post_init__(self) -> None:
        read_knobs(self.knobs)
        object.__setattr__(self, "knobs", dict(self.knobs or {}))  # The caller may go on to change its own.
        check_request(self.weights)
        if self.parallel.emulated_link_us is not None and self.batching.prefill:
            raise RequestError("prefill reads its peers' memory, which an emulated link lacks; leave out --prefill")
        if self.profile and self.edited and self.edited.kind != "single":
            raise RequestError(
                f"{self.edited.path} is a {self.edited.kind} kernel, and a build folder has a profile only if its "
                "kernel is for one request; time it with `kogen bench`"
            )

    def edit_of(self, kind: KernelKind) -> EditedSource | None:
        return self.edited if self.edited and self.edited.kind == kind else None

    @classmethod
    def of(cls, model: ModelName, **options: Unpack[BuildOptions]) -> BuildSpec:
        given: dict[str, Any] = dict(options)
        for key, group in (("parallel", Parallelism), ("batching", Batching)):
            given[key] = group(**{own.name: given.pop(own.name) for own in fields(group) if own.name in given})
        if not isinstance(given.get("target"), Target | None):
            given["target"] = load_target(given["target"])
        return cls(model, **given)

    def with_target(self) -> BuildSpec:
        return replace(self, target=self.chosen_target)

    @property
    def chosen_target(self) -> Target:
        """For a build that is not loaded: the named target, else that of the GPU present, else the default."""
        if self.target is not None:
            return self.target
        card = find_card()
        return (card and bundled_target_for(card)) or load_target(DEFAULT_TARGET)

    @property
    def name(self) -> str:
        """MODEL-TARGET and the weights' encoding. A `config.json` takes the name of its folder, if the path has one."""
        model = os.fspath(self.model)
        path = Path(model.lower() if model.lower() in SHAPES else model)
        name = (path.parent if path.name == "config.json" else path).name.removesuffix(".json")
        if "@" in model and hub.is_id(model):  # A revision may have slashes.
            name = model.partition("/")[2].replace("/", "-")
        return "-".join([name if name.strip(".") else "model", self.chosen_target.name, *filter(None, [self.weights])])

    @property
    def folder_name(self) -> str:
        if self.edited:
            return self.edited.path.resolve().parent.name
        return "-".join([self.name, *self.parallel.labels, *self.batching.labels])

    def command(self, model_name: str, draft_name: str | None = None) -> str:
        """The command that builds this, for a kernel's banner. It holds no path, so it is the same on any machine."""
        target = self.chosen_target
        described = target.name if target in bundled_targets() else f"<the descriptor of {target.name}>"
        words = ["kogen", "build", model_name, "--target", described]
        words += ["--arch", Path(self.arch).name] if isinstance(self.arch, str | os.PathLike) else []
        words += ["--weights", self.weights] if self.weights else []
        words += (word for name, value in sorted(self.knobs.items()) for word in ("--set", f"{name}={value}"))
        words += [*self.parallel.flags, *self.batching.flags(draft_name)]
        if self.batching.prefill:  # Prefill takes no tuned knobs.
            words.append("--prefill")
        elif not self.tuned:
            words.append("--no-tuned")
        return shlex.join(words)
