"""`adapter_config.json`, as the peft package writes it for LoRA. What kogen cannot merge is refused by name."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt

from kogen.checkpoint.config import Config, read_config
from kogen.checkpoint.expressions import linear_matcher

CONFIG_FILE = "adapter_config.json"
MAX_CONFIG_BYTES, MAX_EXPRESSIONS, MAX_EXPRESSION_LENGTH = 2 << 20, 256, 2000
MERGE_IT = "merge it with peft's merge_and_unload(), and save the whole model"
# These matter only in training, or only beside a setting that is refused. Whether a matrix is stored transposed
# (fan_in_fan_out) is known from the model, and peft too corrects the setting by the layer.
_IGNORED = (
    *("auto_mapping", "bias", "eva_config", "fan_in_fan_out", "inference_mode", "lora_dropout", "runtime_config"),
    *("astra_config", "corda_config", "loftq_config", "lora_ga_config", "megatron_core", "qalora_group_size"),
    *("layers_pattern", "velora_config"),
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_Names = list[str] | str | None
_Tokens = list[NonNegativeInt]


class _Settings(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    peft_type: Literal["LORA"]
    peft_version: str | None = None
    task_type: Literal["CAUSAL_LM"] | None = None
    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: PositiveInt = 8
    lora_alpha: float = 8
    rank_pattern: dict[str, NonNegativeInt] | None = None
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool = False
    use_dora: bool = False
    lora_bias: bool = False
    init_lora_weights: bool | str = True
    target_modules: _Names = None
    exclude_modules: _Names = None
    layers_to_transform: list[int] | int | None = None
    target_parameters: list[str] | None = None
    modules_to_save: list[str] | None = None
    trainable_token_indices: _Tokens | dict[str, _Tokens] | None = None
    ensure_weight_tying: bool = False


def endings(name: str) -> list[str]:
    """`a.b.c`, `b.c` and `c`. peft's lists name a module by any of them."""
    parts = name.split(".")
    return [".".join(parts[first:]) for first in range(len(parts))]


def _expression(pattern: str) -> Callable[[str], bool] | None:
    return linear_matcher(pattern) if len(pattern) <= MAX_EXPRESSION_LENGTH else None


class _Selection:
    """The modules that a list of names or one regular expression selects. `unknown` stands if that cannot be run."""

    def __init__(self, given: _Names, unknown: bool = False) -> None:
        self.names = set(given) if isinstance(given, list) else set()
        self._matches = _expression(given) if isinstance(given, str) and given != "all-linear" else None
        self._unknown = unknown and isinstance(given, str) and not self._matches

    def __contains__(self, module: str) -> bool:
        if self._matches:
            return self._matches(module)
        return self._unknown or not self.names.isdisjoint(endings(module))


class Overrides:
    """`rank_pattern` or `alpha_pattern`. Its first key that matches the end of a module's name wins.

    Tools write a key for every module, so those that are the end of one of `modules` are looked up, not matched.
    """

    def __init__(self, config: Config, key: str, given: Mapping[str, float] | None, modules: Iterable[str]) -> None:
        known = {ending for module in modules for ending in endings(module)} if given else set()
        self._values = list((given or {}).values())
        self._names = {name: place for place, name in enumerate(given or ()) if name in known}
        patterns = {pattern: place for place, pattern in enumerate(given or ()) if pattern not in known}
        if len(patterns) > MAX_EXPRESSIONS:
            message = f"{len(patterns):,} of its keys name no module of the adapter; the limit is {MAX_EXPRESSIONS}"
            raise config.fault(key, message)
        self._expressions: dict[int, Callable[[str], bool]] = {}
        for pattern, place in patterns.items():
            if not (matches := _expression(rf"(.*\.)?({pattern})")):
                raise config.fault(
                    key,
                    f"{pattern!r:.60} is not a regular expression of under {MAX_EXPRESSION_LENGTH:,} characters "
                    "without look-around or back-references; list the modules by name",
                )
            self._expressions[place] = matches

    def get(self, module: str, default: float) -> float:
        places = [self._names[ending] for ending in endings(module) if ending in self._names]
        places += (place for place, matches in self._expressions.items() if matches(module))
        return self._values[min(places)] if places else default


class AdapterConfig:
    def __init__(self, folder: Path) -> None:
        self.file = read_config(folder / CONFIG_FILE, MAX_CONFIG_BYTES)
        if (kind := self.file.get("peft_type", "LORA")) != "LORA":
            raise self.file.fault("peft_type", f"kogen merges LORA adapters, not {kind!r:.60}; {MERGE_IT}")
        self.settings = settings = self.file.parse(_Settings)
        for key, value in (settings.model_extra or {}).items():
            # Each release of peft adds settings, and writes them even when they are switched off.
            if key not in _IGNORED and value is not None and value is not False and value not in ({}, []):
                raise self.file.fault(key, f"kogen cannot merge an adapter with this setting; {MERGE_IT}")
        if settings.init_lora_weights not in _PLAIN_STARTS:
            raise self.file.fault(
                "init_lora_weights",
                f"{settings.init_lora_weights!r:.60} may change the base model before training, so the adapter does "
                f"not fit the published one; {MERGE_IT}",
            )
        self._targeted = _Selection(settings.target_modules, unknown=True)
        self._excluded = _Selection(settings.exclude_modules)
        self._parameters = _Selection(settings.target_parameters)
        self._saved = set(settings.modules_to_save or ())
        layers = settings.layers_to_transform
        self._layers = {layers} if isinstance(layers, int) else set(layers or ())

    @property
    def version(self) -> tuple[int, ...]:
        """Of the peft that wrote it. Those before 0.18 do not say."""
        return tuple(int(number) for number in re.findall(r"\d{1,9}", self.settings.peft_version or "")[:2])

    def scale(self, rank: int, alpha: float) -> float:
        return alpha / (math.sqrt(rank) if self.settings.use_rslora else rank)

    def targets_module(self, module: str) -> bool:
        layer = next((int(part) for part in module.split(".") if re.fullmatch(r"[0-9]{1,9}", part)), None)
        listed = module in self._targeted.names
        in_layers = listed or not self._layers or layer in self._layers
        return module in self._targeted and module not in self._excluded and in_layers

    def targets_parameter(self, name: str) -> bool:
        return name in self._parameters

    def saves(self, name: str) -> bool:
        """Whether this tensor is in a module of which the adapter has a copy of its own."""
        parts = name.split(".")
        modules = (".".join(parts[:end]) for end in range(1, len(parts)))
        return bool(self._saved) and any(not self._saved.isdisjoint(endings(module)) for module in modules)

    def trained_tokens(self, module: str) -> list[int] | None:
        given = self.settings.trainable_token_indices
        if isinstance(given, dict):
            return next((given[ending] for ending in endings(module) if ending in given), None)
        return given
