"""What `quantization_config`, or ModelOpt's own file, says of a checkpoint's weights.

Activations and the KV cache are never quantised, whatever they say.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import combinations
from typing import Annotated, Literal

from pydantic import BaseModel, Field, PositiveInt

from kogen.checkpoint.config import Config
from kogen.ir.weights import Encoding

MAX_EXPRESSION_CHARACTERS = 100_000
_KEY = "quantization_config"
_REGULAR = "re:"  # How compressed-tensors marks a regular expression.
_WILDCARDS = frozenset("*?[")
_METHODS = ("fp8", "fbgemm_fp8", "compressed-tensors", "mxfp4", "modelopt")
_MODELOPT_BLOCKS = "FP8_PB_WO"
_MODELOPT_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", _MODELOPT_BLOCKS)
_Block = Annotated[list[PositiveInt], Field(min_length=2, max_length=2)]


class _Scheme(BaseModel):
    """Of a group of compressed-tensors."""

    type: Literal["float"]
    num_bits: Literal[8]
    symmetric: Literal[True] = True
    strategy: Literal["tensor", "channel", "block"]
    block_structure: _Block | None = None


class _Group(BaseModel):
    weights: _Scheme


class _Experts(BaseModel):
    """DeepSeek-V4 has this key beside `quantization_config`, and other files within it."""

    expert_dtype: Literal["fp8", "fp4"] | None = None


class _Settings(_Experts):
    fmt: Literal["e4m3"] = "e4m3"
    format: Literal["float-quantized", "naive-quantized"] = "float-quantized"
    weight_block_size: _Block | None = None
    config_groups: dict[str, _Group] = {}
    modules_to_not_convert: list[str] | None = None
    ignored_layers: list[str] | None = None
    ignore: list[str] | None = None
    transform_config: Annotated[dict[str, object], Field(max_length=0)] | None = None


class _ModelOpt(BaseModel):
    """Without an algorithm, only the KV cache is quantised. Its own file and `config.json` each name the list."""

    quant_algo: str | None
    group_size: PositiveInt | None = None
    exclude_modules: list[str] | None = None
    ignore: list[str] | None = None


@dataclass(frozen=True)
class Quantisation:
    """A `block` is the rows and columns of FP8 that share a scale. `skipped` are patterns of modules that are wide."""

    dense: Encoding | None
    experts: Encoding
    block: tuple[int, int] | None
    skipped: tuple[str, ...]

    @cached_property
    def _patterns(self) -> tuple[set[str], list[str]]:
        """Plain names, of which some checkpoints list thousands, and the others."""
        return set(self.skipped), list(filter(_is_expression, self.skipped))

    def skips(self, name: str) -> bool:
        (names, expressions), parts = self._patterns, name.split(".")
        runs = (".".join(parts[first:end]) for first, end in combinations(range(len(parts) + 1), 2))
        return not names.isdisjoint(runs) or any(_matches(name, pattern) for pattern in expressions)


def _is_expression(pattern: str) -> bool:
    return pattern.startswith(_REGULAR) or not _WILDCARDS.isdisjoint(pattern)


def _matches(name: str, pattern: str) -> bool:
    if pattern.startswith(_REGULAR):
        return bool(re.match(pattern.removeprefix(_REGULAR), name.removesuffix(".weight")))
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def read_quantisation(config: Config, modelopt: Config | None = None) -> Quantisation | None:
    """`modelopt` is `hf_quant_config.json`. It wins, since a model quantised again may keep its old config."""
    if modelopt and (found := _read_modelopt(modelopt)):
        return found
    if not (given := config.get(_KEY)):
        return None
    method, known = given.get("quant_method") if isinstance(given, dict) else None, ", ".join(_METHODS)
    if isinstance(given, dict) and (method == "modelopt" or "quant_algo" in given or "quantization" in given):
        return _read_modelopt(config, _KEY)
    if method is None:
        raise config.fault(_KEY, f"it has no quant_method, so the format of the weights is unknown; known: {known}")
    if method not in _METHODS:
        raise config.fault(_KEY, f"weights quantised by {method!r:.60} are not supported; known: {known}")
    settings = config.parse(_Settings, _KEY)
    sizes = (settings.weight_block_size, *(group.weights.block_structure for group in settings.config_groups.values()))
    if len(blocks := {(size[0], size[1]) for size in sizes if size}) > 1:
        raise config.fault(_KEY, "its scales have blocks of several sizes; kogen reads one")
    skipped = (*(settings.modules_to_not_convert or ()), *(settings.ignored_layers or ()), *(settings.ignore or ()))
    _check_patterns(config, _KEY, skipped)
    halved = method == "mxfp4" or (settings.expert_dtype or config.parse(_Experts).expert_dtype) == "fp4"
    dense: Encoding | None = None if method == "mxfp4" else "fp8"
    return Quantisation(dense, "mxfp4" if halved else "fp8", next(iter(blocks), None), skipped)


def _read_modelopt(config: Config, *keys: str) -> Quantisation | None:
    """The settings are under `keys`, or one level down."""
    inner = config.get(keys[0]).get("quantization") if keys else config.get("quantization")
    keys = (*keys, "quantization") if inner else keys
    settings, blamed = config.parse(_ModelOpt, *keys), keys[0] if keys else "quant_algo"
    if settings.quant_algo is None:
        return None
    if (algorithm := settings.quant_algo.upper()) not in _MODELOPT_ALGORITHMS:
        raise config.fault(
            blamed,
            f"weights quantised by ModelOpt to {settings.quant_algo!r:.60} are not supported; known: "
            f"{', '.join(_MODELOPT_ALGORITHMS)}. Use the model's FP8 checkpoint, or its 16-bit one with --weights fp8",
        )
    skipped = (*(settings.exclude_modules or ()), *(settings.ignore or ()))
    _check_patterns(config, blamed, skipped)
    size = settings.group_size or 128
    return Quantisation("fp8", "fp8", (size, size) if algorithm == _MODELOPT_BLOCKS else None, skipped)


def _check_patterns(config: Config, key: str, patterns: tuple[str, ...]) -> None:
    expressions = list(filter(_is_expression, patterns))
    if (size := sum(map(len, expressions))) > MAX_EXPRESSION_CHARACTERS:
        raise config.fault(
            key,
            f"its patterns with wildcards have {size:,} characters, and the limit is {MAX_EXPRESSION_CHARACTERS:,}; "
            "list the modules by name",
        )
    for pattern in expressions:
        try:
            _matches("", pattern)
        except (re.error, OverflowError, RecursionError) as cause:
            raise config.fault(key, f"{pattern!r:.60} is not a regular expression: {cause}") from None
