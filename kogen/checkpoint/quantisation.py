"""What `quantization_config`, or ModelOpt's own file, says of a checkpoint's weights.

Activations and the KV cache are never quantised, whatever they say.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import accumulate, combinations
from typing import Annotated

from pydantic import BaseModel, Field

from kogen.checkpoint.config import Config
from kogen.checkpoint.expressions import linear_matcher
from kogen.checkpoint.stored import Declared, Form, StoredFormat

MAX_EXPRESSION_CHARACTERS = 100_000
_KEY = "quantization_config"
_REGULAR = "re:"  # How compressed-tensors marks a regular expression.
_EXCLUDED = "-:"  # How GPTQModel's `dynamic` marks one whose modules stay in 16 bits.
_TRANSFORMS = ("transform_config", "rotation")  # Of compressed-tensors and of GPTQModel. No tensor need show them.
_WILDCARDS = frozenset("*?[")
_MODELOPT, _MIXED = "modelopt", "MIXED_PRECISION"
_log = logging.getLogger("kogen")


class _Settings(BaseModel):
    modules_to_not_convert: list[str] | None = None
    ignored_layers: list[str] | None = None
    ignore: list[str] | None = None
    dynamic: dict[str, object] | None = None

    @property
    def skipped(self) -> tuple[str, ...]:
        excluded = (_REGULAR + key.removeprefix(_EXCLUDED) for key in self.dynamic or {} if key.startswith(_EXCLUDED))
        return (*(self.modules_to_not_convert or ()), *(self.ignored_layers or ()), *(self.ignore or ()), *excluded)


class _ModelOpt(BaseModel):
    """Without an algorithm, only the KV cache is quantised. Its own file and `config.json` each name the list."""

    quant_algo: str | None
    exclude_modules: list[str] | None = None
    ignore: list[str] | None = None


class _Layer(BaseModel):
    quant_algo: str
    group_size: int | None = None


class _Mixed(BaseModel):
    quantized_layers: Annotated[dict[str, _Layer], Field(min_length=1)]


@dataclass(frozen=True)
class Quantisation:
    """`skipped` are patterns of the modules that stay in 16 bits. With mixed precision, the others are `listed`."""

    declared: Declared
    skipped: tuple[str, ...]
    listed: Mapping[str, Form | None] = field(default_factory=dict)

    def listed_form(self, name: str) -> Form | None:
        """That of the tensor's module, or of one that contains it, such as a layer's experts."""
        modules = accumulate(name.split("."), lambda module, part: f"{module}.{part}")
        return next(filter(None, map(self.listed.get, modules)), None)

    @cached_property
    def _patterns(self) -> tuple[set[str], list[str], Callable[[str], bool] | None]:
        """Plain names, of which some checkpoints list thousands, those with wildcards, and regular expressions."""
        regular = [f"(?:{one.removeprefix(_REGULAR)})" for one in self.skipped if one.startswith(_REGULAR)]
        matches = linear_matcher(f"(?:{'|'.join(regular)}).*") if regular else None
        if regular and not matches:
            _log.warning(
                "the patterns of the modules that stay in 16 bits are too large, or use look-around or "
                "back-references, so until the weights are read those modules are counted as quantised"
            )
        wildcards = [one for one in self.skipped if _is_expression(one) and not one.startswith(_REGULAR)]
        return set(self.skipped), wildcards, matches

    def skips(self, name: str) -> bool:
        """This serves plans that have no weights. Where there are weights, each tensor's own type decides."""
        (names, wildcards, matches), parts = self._patterns, name.split(".")
        runs = (".".join(parts[first:end]) for first, end in combinations(range(len(parts) + 1), 2))
        if not names.isdisjoint(runs) or (matches and matches(name.removesuffix(".weight"))):
            return True
        return any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in wildcards)


def _is_expression(pattern: str) -> bool:
    return pattern.startswith(_REGULAR) or not _WILDCARDS.isdisjoint(pattern)


def read_quantisation(config: Config, modelopt: Config | None, formats: Sequence[StoredFormat]) -> Quantisation | None:
    """`modelopt` is `hf_quant_config.json`. It wins, since a model quantised again may keep its old config."""
    if modelopt and (found := _read_modelopt(modelopt, formats)):
        return found
    if not (given := config.get(_KEY)):
        return None
    methods = [*dict.fromkeys(method for one in formats for method in one.methods), _MODELOPT]
    method, known = given.get("quant_method") if isinstance(given, dict) else None, ", ".join(methods)
    if isinstance(given, dict) and (method == _MODELOPT or "quant_algo" in given or "quantization" in given):
        return _read_modelopt(config, formats, _KEY)
    if method is None:
        raise config.fault(_KEY, f"it has no quant_method, so the format of the weights is unknown; known: {known}")
    if method not in methods:
        raise config.fault(_KEY, f"weights quantised by {method!r:.60} are not supported; known: {known}")
    for key in filter(given.get, _TRANSFORMS):
        raise config.fault(
            _KEY,
            f"its {key} asks for a transform of the activations, such as a Hadamard rotation, which kogen does not "
            "support; use a checkpoint that was quantised without one",
        )
    skipped = config.parse(_Settings, _KEY).skipped
    declared = _declared([one for one in formats if method in one.methods], config, (_KEY,), method)
    _check_patterns(config, _KEY, skipped)
    return Quantisation(declared, skipped)


def _declared(formats: Sequence[StoredFormat], config: Config, keys: tuple[str, ...], method: str) -> Declared:
    """By the last of these formats that takes the settings for its own. The first takes any, or says why not."""
    return next(filter(None, (one.declared(config, keys, method) for one in reversed(formats))))


def _read_modelopt(config: Config, formats: Sequence[StoredFormat], *keys: str) -> Quantisation | None:
    """The settings are under `keys`, or one level down."""
    inner = config.get(keys[0]).get("quantization") if keys else config.get("quantization")
    keys = (*keys, "quantization") if inner else keys
    settings, blamed = config.parse(_ModelOpt, *keys), keys[0] if keys else "quant_algo"
    if settings.quant_algo is None:
        return None
    skipped = (*(settings.exclude_modules or ()), *(settings.ignore or ()))
    _check_patterns(config, blamed, skipped)

    def declared(algorithm: str, *inner: str) -> Declared:
        if not (reading := [one for one in formats if algorithm.upper() in one.modelopt_algorithms]):
            known = ", ".join(name for one in formats for name in one.modelopt_algorithms)
            raise config.fault(
                blamed,
                f"weights quantised by ModelOpt to {algorithm!r:.60} are not supported; known: "
                f"{known}. Use the model's FP8 checkpoint, or its 16-bit one with --weights fp8",
            )
        return _declared(reading, config, (*keys, *inner), algorithm.upper())

    if settings.quant_algo.upper() != _MIXED:
        return Quantisation(declared(settings.quant_algo), skipped)
    layers = config.parse(_Mixed, *keys).quantized_layers
    examples = {(layer.quant_algo, layer.group_size): module for module, layer in layers.items()}
    kinds = {kind: declared(kind[0], "quantized_layers", module) for kind, module in examples.items()}
    if len(blocks := {one.block for one in kinds.values() if one.block}) > 1:
        raise config.fault(blamed, "its scales have blocks of several sizes; kogen reads one")
    listed = {module: kinds[layer.quant_algo, layer.group_size].dense for module, layer in layers.items()}
    return Quantisation(Declared(None, None, next(iter(blocks), None)), skipped, listed)


def _check_patterns(config: Config, key: str, patterns: tuple[str, ...]) -> None:
    expressions = list(filter(_is_expression, patterns))
    if (size := sum(map(len, expressions))) > MAX_EXPRESSION_CHARACTERS:
        raise config.fault(
            key,
            f"its patterns with wildcards have {size:,} characters, and the limit is {MAX_EXPRESSION_CHARACTERS:,}; "
            "list the modules by name",
        )
    for pattern in (one for one in expressions if one.startswith(_REGULAR)):
        try:
            re.compile(pattern.removeprefix(_REGULAR))
        except (re.error, OverflowError, RecursionError) as cause:
            raise config.fault(key, f"{pattern!r:.60} is not a regular expression: {cause}") from None
