"""Turns a MODEL argument (hub id, folder, `config.json` or bundled shape) into a graph and its files."""

from __future__ import annotations

import logging
import os
import re
import runpy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from kogen.checkpoint import hub
from kogen.checkpoint.config import Config, end_tokens, read_config
from kogen.checkpoint.quantisation import read_quantisation
from kogen.checkpoint.weights import WeightFiles
from kogen.dsl.graph import Graph
from kogen.dsl.tracing import Forward, authors_error, trace_with_mtp
from kogen.errors import CheckpointError, KogenError, ModelError
from kogen.io.documents import Document, suggestion
from kogen.models import (
    deepseek,
    deepseek_v4,
    gpt_oss,
    granitemoe,
    laneformer,
    llama,
    mistral,
    mixtral,
    narrowing,
    qwen2,
    qwen3,
    qwen3_moe,
)
from kogen.models.shapes import SHAPES

FAMILIES: dict[str, Forward] = {
    "deepseek_v2": deepseek.forward,
    "deepseek_v3": deepseek.forward,
    "deepseek_v4": deepseek_v4.forward,
    "gpt_oss": gpt_oss.forward,
    "granitemoe": granitemoe.forward,
    "laneformer": laneformer.forward,
    "laneformer_tp": laneformer.forward,
    "llama": llama.forward,
    "mistral": mistral.forward,
    "mixtral": mixtral.forward,
    "qwen2": qwen2.forward,
    "qwen3": qwen3.forward,
    "qwen3_moe": qwen3_moe.forward,
}
_MTP_LAYERS: dict[Forward, Forward] = {deepseek.forward: deepseek.mtp}
_WEIGHT_SUFFIXES = (".safetensors", ".gguf", ".bin", ".pt", ".pth")
_log = logging.getLogger("kogen")
ModelName = str | os.PathLike[str]
Architecture = str | os.PathLike[str] | Forward


@dataclass(frozen=True)
class Model:
    name: str  # Fit for a banner: never an absolute path.
    config: Config
    graph: Graph
    weight_type: Literal["bf16", "fp16"]
    end_tokens: tuple[int, ...]
    folder: Path | None  # None for a shape or a bare config.json, whose weights are random.
    files: WeightFiles | None  # None too when the weights were not asked for.
    quantised: str | None = None  # What `--weights` asked for.
    mtp: Model | None = None  # Its own drafter, if that was asked for.


def open_model(
    model: ModelName,
    arch: Architecture | None,
    weights: bool,
    progress: bool = False,
    otherwise: Architecture | None = None,
    quantised: str | None = None,
    mtp: bool = False,
) -> Model:
    """With `weights`, the checkpoint is fetched and checked against the graph. Without, only its settings are.

    `otherwise` is the architecture for a family that is not built in. `quantised` is the value of `--weights`.
    """
    narrowing.check_request(quantised)
    if not isinstance(model, str | os.PathLike):
        raise CheckpointError(f"a model is a hub id, a folder, a config.json or a bundled shape, not {model!r}")
    name, path = os.fspath(model), Path(os.path.expanduser(model))
    folder, remote = None, False
    if name.lower() in SHAPES and not os.path.exists(path / "config.json"):
        name = name.lower()
        config = Config(Document(name, SHAPES[name], CheckpointError))
    elif os.path.isfile(path):
        if path.suffix.lower() in _WEIGHT_SUFFIXES:
            raise CheckpointError(f"{path} is a file of weights; name a folder that has config.json and safetensors")
        name, config = path.name, read_config(path)
    elif name and os.path.isdir(path):
        name, folder = path.resolve().name, path
        config = read_config(folder / "config.json")
    elif re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not name.endswith(".json"):
        folder, remote = hub.fetch(name, hub.SETTINGS_FILES, progress=False), True
        config = read_config(folder / "config.json")
    else:
        raise CheckpointError(
            f"{name!r} is not a file, a folder, a hub id (owner/name) or a bundled shape "
            f"({', '.join(SHAPES)}){suggestion(name.lower(), SHAPES)}"
        )

    if arch is None and str(config.get("model_type")) not in FAMILIES:
        arch = otherwise
    stored, (forward, drafter) = read_quantisation(config), _architecture(arch, config)
    if mtp and not callable(drafter):
        raise ModelError(
            f"{name} has no MTP layer that kogen knows; an architecture file gives one as mtp(tokens, w, config)"
        )
    # Before the download: an unsupported model costs none.
    try:
        graphs = trace_with_mtp(forward, drafter if mtp else None, config)
    except ModelError as error:
        if arch is not None:
            raise
        file = folder / "config.json" if folder else model
        reason = re.sub(r"^.*?(\w+\.py:\d+): (.*)", r"\2 (\1)", str(error))
        raise ModelError(f"{file}: kogen cannot compile these settings: {reason}") from None
    used = [weight for graph in graphs for weight in graph.weights]
    fp16 = config.get("dtype", config.get("torch_dtype")) == "float16"
    configs, files = [config], None
    if folder is not None and weights:
        if remote:
            folder = hub.fetch(name, (*hub.SETTINGS_FILES, *hub.TEXT_FILES, *hub.WEIGHT_FILES), progress)
        if (folder / "generation_config.json").exists():
            configs.append(read_config(folder / "generation_config.json"))
        files = WeightFiles(folder, stored.block if stored else None)
        files.check(used)
        if unused := files.unused(used):
            shown = ", ".join(unused[:3]) + ", ..." * (len(unused) > 3)
            message = f"the architecture does not use {len(unused)} of the checkpoint's tensors: {shown}"
            if forward is laneformer.forward:  # It is a reconstruction, so they may be a part that it lacks.
                raise CheckpointError(f"{folder}: {message}; correct config.json, or write this variant for --arch")
            _log.warning("%s", message)
        fp16 = files.all_fp16(used)
    if stored or quantised or files:
        graphs = [narrowing.narrow(graph, stored, files, to_fp8=bool(quantised)) for graph in graphs]
        fp16 &= not any(weight.encoding for graph in graphs for weight in graph.weights)  # MXFP4 and prefill need bf16.
    named = end_tokens(*configs)
    ends = tuple(token for token in named if 0 <= token < graphs[0].vocabulary)
    if files and (beyond := [token for token in named if token >= graphs[0].vocabulary]):
        _log.warning("the end token %d is beyond the vocabulary of %s, so it ends no reply", beyond[0], name)
    opened = Model(name, config, graphs[0], "fp16" if fp16 else "bf16", ends, folder, files, quantised)
    return replace(opened, mtp=replace(opened, name=f"the MTP layer of {name}", graph=graphs[1])) if mtp else opened


def _architecture(arch: Architecture | None, config: Config) -> tuple[Forward, Forward | None]:
    """The model, and its MTP layer if it may have one."""
    if arch is None:
        family = config.get("model_type")
        if not isinstance(family, str) or family not in FAMILIES:
            raise config.fault(
                "model_type",
                f"{family!r} is not built in ({', '.join(FAMILIES)}); write it in the DSL and pass --arch FILE.py",
            )
        arch = FAMILIES[family]
    if callable(arch):
        return arch, _MTP_LAYERS.get(arch)
    if not os.path.isfile(arch := os.path.expanduser(arch)):
        raise ModelError(f"{arch}: no such architecture file")
    try:
        defined = runpy.run_path(arch)
    except KogenError:
        raise
    except (Exception, SystemExit) as error:
        raise authors_error(error, f"{arch}:1") from error
    if not callable(forward := defined.get("forward")):
        raise ModelError(f"{arch}: it must define forward(tokens, w, config), which returns the logits")
    return forward, defined.get("mtp")
