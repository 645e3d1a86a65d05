"""The file that holds a sweep's winner."""

from __future__ import annotations

import os
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints

from kogen.compiler.yaml_knobs import read_settings, unquoted
from kogen.errors import KogenError
from kogen.io.digests import with_digest
from kogen.io.documents import read_yaml
from kogen.io.outputs import write_file
from kogen.ir.graph import Graph

FORMAT = 1
_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
_Count = Annotated[int, BeforeValidator(unquoted), Field(ge=0, strict=True)]
_Time = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_ANY_CASE = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class TunedFor(_Section):
    shapes: _Text
    weight_type: Annotated[Literal["bf16", "fp16"], _ANY_CASE]
    sms: _Count
    position: _Count
    tp: _Count = 1
    rows: _Count = 1


class Measured(_Section):
    card: _Text
    command: _Text
    us_per_token: _Time
    default_us_per_token: _Time
    candidates_timed: _Count


class Winner(_Section):
    format: Annotated[Literal[1], BeforeValidator(unquoted)]
    model: _Text
    target: _Text
    tuned_for: TunedFor
    knobs: Annotated[dict[_Text, Any], BeforeValidator(lambda value: {} if value is None else value)]
    measured: Measured | None = None


def shapes_of(graph: Graph) -> str:
    """What decides a model's speed, in terms of the checkpoint alone: no name, and nothing of how kogen lowers it."""
    tensors = {
        w.names: ((w.experts, *w.shape) if w.experts else w.shape, f" in {w.encoding}" if w.encoding else "")
        for w in graph.weights
        if w.role == "matrix"
    }
    heads = sorted({shape for node in graph.nodes if (shape := node.op.head_shape(node))})
    parts = [f"{len(graph.layers)} layers", *(f"{q}/{kv} heads of {size}" for q, kv, size in heads)]
    parts += (f"{count} experts a token" for count in sorted({route.width // 2 for route in graph.routes}))
    counts = sorted(Counter(tensors.values()).items())
    parts += (f"{count} of {'x'.join(map(str, shape))}{encoded}" for (shape, encoded), count in counts)
    return ", ".join(parts)


def read_winner(path: Path) -> Winner:
    if not os.path.isfile(path):  # Opening a pipe would wait for ever.
        raise KogenError(f"{path}: not a file")
    document = read_yaml(path, KogenError)
    document.refuse_newer(unquoted(document.data.get("format")), FORMAT)
    winner = document.parse(Winner)
    if "rows" in winner.knobs:
        raise document.fault(("knobs", "rows"), "rows is not tuned; remove it, and use --set")
    return winner.model_copy(update={"knobs": read_settings(winner.knobs, document, ("knobs",))})


def winner_text(winner: Winner) -> str:
    header = "# Written by `kogen tune`. --set overrides a knob, and --no-tuned ignores the file.\n"
    text = yaml.safe_dump(winner.model_dump(exclude_defaults=True), sort_keys=False, allow_unicode=True, width=1000)
    return with_digest(header + text, "hash")


def write_winner(path: Path, winner: Winner, force: bool = False) -> None:
    write_file(path, winner_text(winner), force)
