"""RoPE settings in each spelling that `config.json` has had."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cache
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    create_model,
)

from kogen.checkpoint.config import Config
from kogen.dsl.settings import Count, Settings
from kogen.ops.rope.settings import Rope, Scaling

# mrope gives each pair one of a token's three positions. In text they are equal, so it is the plain rotation.
Kind = Annotated[Scaling, BeforeValidator(lambda kind: "default" if kind == "mrope" else kind)]
_Factors = Annotated[tuple[PositiveFloat, ...], Field(min_length=1, fail_fast=True)]
_Base = Annotated[float, Field(gt=1)]
_KNOWN_LAYER_TYPES = ("full_attention", "sliding_attention", "chunked_attention", "main", "compress")
_DEFAULT_BASE = 10000.0
_REQUIRED = {
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "longrope": ("short_factor", "long_factor"),
}


class RopeSettings(BaseModel):
    """transformers reads no other key for these kinds of scaling."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    rope_type: Kind | None = None
    type: Kind | None = None
    rope_theta: _Base | None = None
    factor: PositiveFloat | None = None
    original_max_position_embeddings: PositiveInt | None = None
    low_freq_factor: PositiveFloat | None = None
    high_freq_factor: PositiveFloat | None = None
    attention_factor: PositiveFloat | None = None
    beta_fast: NonNegativeFloat | None = None
    beta_slow: NonNegativeFloat | None = None
    mscale: NonNegativeFloat | None = None
    mscale_all_dim: NonNegativeFloat | None = None
    truncate: bool = True
    partial_rotary_factor: float | None = None
    short_factor: _Factors | None = None
    long_factor: _Factors | None = None
    mrope_section: Any = None
    mrope_interleaved: Any = None
    finetuned: bool | None = None  # Written by early YaRN checkpoints; it changes nothing.


class _TopLevel(Settings):
    max_position_embeddings: Count | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None


@cache
def _with_base(theta_key: str) -> type[_TopLevel]:
    fields: dict[str, Any] = {theta_key: (_Base | None, None)}
    return create_model("RopeKeys", __base__=_TopLevel, **fields)


def read_rope(
    config: Config,
    layer_type: str | None = None,
    *,
    theta: float | None = None,
    max_positions: int = 2048,
    theta_key: str = "rope_theta",
    scaled: bool = True,
    partial: bool = False,
    head_dim: int | None = None,
    share: float = 1.0,
) -> Rope:
    """From `rope_parameters`, or from `rope_theta` with `rope_scaling`.

    `theta` and `max_positions` are the family's defaults. If the file has settings for each layer type, those of
    `layer_type` are read. If it has one set for all, `theta_key` names this layer type's base, and the set applies
    only if the type is `scaled`.

    With a `head_dim`, `partial_rotary_factor` is the share of it that rotates, and `share` is the family's default.
    Without, that key is refused unless the caller handles a `partial` rotation, or the scaling is proportional.
    """
    top = config.parse(_with_base(theta_key))
    given, by_type = getattr(top, theta_key), bool(rope_layer_types(config))
    p = rope_settings(config, layer_type) if by_type or scaled else RopeSettings()
    own, proportional = p.partial_rotary_factor, (p.rope_type or p.type) == "proportional"
    share = config.get("partial_rotary_factor", share) if own is None else own
    if share != 1 and not (partial or head_dim or proportional):
        raise config.fault("partial_rotary_factor", "rotating a part of each head is not supported")
    shared = not by_type and scaled and theta_key == "rope_theta"  # Then the one set's base is this layer type's.
    base = (p.rope_theta if by_type or shared else None) or given or theta or _DEFAULT_BASE
    rope = _build(config, p, base, top.max_position_embeddings or max_positions)
    _check_spellings_agree(config, p)
    if shared:
        _check_bases_agree(config, given, base)
    return _with_share(config, rope, share, head_dim) if proportional or head_dim else rope


def _with_share(config: Config, rope: Rope, share: Any, head_dim: int | None) -> Rope:
    if type(share) not in (int, float) or not 0 < share <= 1:
        raise config.fault("partial_rotary_factor", f"expected a number above 0 and up to 1, not {share!r:.60}")
    if rope.scaling == "proportional" or not head_dim:
        return replace(rope, proportion=share)
    if (first := int(head_dim * share)) % 2 or not first:
        raise config.fault("partial_rotary_factor", f"RoPE rotates pairs, and not {first} of a head's {head_dim}")
    return rope if first == head_dim else replace(rope, first=first)


def rope_layer_types(config: Config) -> list[str]:
    """Those that have settings of their own. There are none if the file has one set for all layers."""
    return _layer_types(config, _key(config))


def rope_settings(config: Config, layer_type: str | None = None) -> RopeSettings:
    """The checked keys of `rope_scaling` or `rope_parameters`, for a model that reads one of them itself."""
    if not config.get(key := _key(config)):
        return RopeSettings()
    keys: tuple[str, ...] = (key,)
    if types := rope_layer_types(config):
        if layer_type is None:
            message = f"{types[0]:.60} has settings of its own, but this family has the same in every layer"
            raise config.fault(key, message)
        if layer_type not in types:
            raise config.fault(key, f"it has no settings for {layer_type!r:.60}, only for {', '.join(types):.200}")
        keys = (key, layer_type)
    p = config.parse(RopeSettings, *keys)
    absent = [name for name in RopeSettings.model_fields if name not in p.model_fields_set]
    config.note_ignored(keys, list(p.model_extra or {}), absent)
    return p


def _key(config: Config) -> str:
    """As in transformers, `rope_scaling` wins over `rope_parameters`."""
    return "rope_scaling" if config.get("rope_scaling") else "rope_parameters"


def _layer_types(config: Config, key: str) -> list[str]:
    """Their entries are mappings. Beside plain settings, only a known name counts: others are unknown keys."""
    if not isinstance(given := config.get(key), dict):
        return []
    nested = [name for name, value in given.items() if isinstance(value, dict)]
    return nested if len(nested) == len(given) else [name for name in nested if name in _KNOWN_LAYER_TYPES]


def _check_spellings_agree(config: Config, p: RopeSettings) -> None:
    """transformers lets one win without a word, so a hand edit can cost a model its settings."""
    if p.type and p.rope_type and p.type != p.rope_type:
        raise config.fault(_key(config), f"its type is {p.type}, but its rope_type is {p.rope_type}; keep one")
    if not rope_layer_types(config) and _layer_types(config, "rope_parameters"):
        message = "it replaces rope_parameters, which has settings for each layer type; merge the two"
        raise config.fault("rope_scaling", message)


def _check_bases_agree(config: Config, top_level: float | None, base: float) -> None:
    if top_level and top_level != base:
        raise config.fault("rope_theta", f"{_key(config)} has another, {base:g}; keep one")
    if config.get("rope_scaling") and config.get("rope_parameters"):
        lost = config.parse(RopeSettings, "rope_parameters").rope_theta
        if lost and lost != base:
            message = f"it replaces rope_parameters, whose rope_theta of {lost:g} would become {base:g}; merge the two"
            raise config.fault("rope_scaling", message)


def _build(config: Config, p: RopeSettings, theta: float, max_positions: int) -> Rope:
    key = _key(config)
    kind = p.rope_type or p.type or "default"
    for name in _REQUIRED.get(kind, ()):
        if getattr(p, name) is None:
            raise config.fault(key, f"{kind} scaling needs {name}")
    original = config.get("original_max_position_embeddings", p.original_max_position_embeddings or max_positions)
    if type(original) is not int or original < 1:
        raise config.fault("original_max_position_embeddings", f"expected a positive integer, not {original!r}")
    factor = p.factor or max_positions / original
    if kind == "default":
        return Rope(theta)
    if kind == "linear":
        return Rope(theta, scaling=kind, factor=factor)
    if kind == "proportional":
        return Rope(theta, scaling=kind, factor=p.factor or 1.0)
    if kind == "longrope":
        assert p.short_factor and p.long_factor
        grown = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original, 2)))
        rope = Rope(theta, factor=factor, original_context=original, amplitude=p.attention_factor or grown)
        return replace(rope, scaling=kind, short_factors=p.short_factor, long_factors=p.long_factor)
    if kind == "llama3":
        assert p.low_freq_factor and p.high_freq_factor
        if p.high_freq_factor <= p.low_freq_factor:
            raise config.fault(key, "high_freq_factor must be above low_freq_factor")
        return Rope(theta, "halves", kind, factor, original, p.low_freq_factor, p.high_freq_factor)
    amplitude = p.attention_factor
    if amplitude is None and p.mscale and p.mscale_all_dim:
        growth = 0.1 * math.log(max(factor, 1))
        amplitude = (1 + growth * p.mscale) / (1 + growth * p.mscale_all_dim)
    return Rope(
        theta,
        scaling=kind,
        factor=factor,
        original_context=original,
        beta_fast=p.beta_fast or 32.0,
        beta_slow=p.beta_slow or 1.0,
        truncate=p.truncate,
        amplitude=amplitude,
    )
