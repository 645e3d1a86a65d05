"""RoPE settings in each spelling that `config.json` has had."""

from __future__ import annotations

import math
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, PositiveInt

import kogen.dsl as kg
from kogen.checkpoint.config import Config

Kind = Literal["default", "linear", "llama3", "yarn"]
_LAYER_TYPES = ("full_attention", "sliding_attention", "main", "compress")
_REQUIRED = {"default": (), "linear": ("factor",), "llama3": ("factor", "low_freq_factor", "high_freq_factor")}


class RopeSettings(BaseModel):
    """transformers reads no other key for these kinds of scaling."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    rope_type: Kind | None = None
    type: Kind | None = None
    rope_theta: Annotated[float, Field(gt=1)] | None = None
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
    finetuned: bool | None = None  # Written by early YaRN checkpoints; it changes nothing.


def rope_key(config: Config) -> str:
    """As in transformers, `rope_scaling` wins over `rope_parameters`."""
    return "rope_scaling" if config.get("rope_scaling") else "rope_parameters"


def rope_settings(config: Config, *keys: str) -> RopeSettings:
    if not config.get(key := rope_key(config)):
        return RopeSettings()
    p = config.parse(RopeSettings, key, *keys)
    unknown = p.model_extra or {}
    for name in (name for name, value in unknown.items() if isinstance(value, dict) and name in _LAYER_TYPES):
        raise config.fault(key, f"{name} has settings of its own, but this family has the same in every layer")
    absent = [name for name in RopeSettings.model_fields if name not in p.model_fields_set]
    config.note_ignored((key, *keys), list(unknown), absent)
    return p


def refuse_unknown_keys(config: Config) -> None:
    for name in config.get(key := rope_key(config), {}):
        if name not in RopeSettings.model_fields:
            raise config.fault(key, f"{name:.60}: unknown or unsupported key")


def score_gain(config: Config) -> float:
    """What latent attention multiplies its scores by when positions are stretched."""
    p = rope_settings(config)
    if (p.rope_type or p.type or "default") == "default" or not p.mscale_all_dim:
        return 1.0
    if p.factor is None:
        raise config.fault(rope_key(config), "mscale_all_dim needs factor")
    return (1 + 0.1 * math.log(max(p.factor, 1)) * p.mscale_all_dim) ** 2


def read_rope(config: Config, theta: float | None, max_positions: int) -> kg.Rope:
    p = rope_settings(config)
    if (p.partial_rotary_factor or config.get("partial_rotary_factor", 1)) != 1:
        raise config.fault("partial_rotary_factor", "rotating a part of each head is not supported")
    rope = build_rope(config, p, theta, max_positions)
    _check_spellings_agree(config, p, rope.theta)
    return rope


def _check_spellings_agree(config: Config, p: RopeSettings, theta: float) -> None:
    """transformers lets one win without a word, so a hand edit can cost a model its base."""
    if p.type and p.rope_type and p.type != p.rope_type:
        raise config.fault(rope_key(config), f"its type is {p.type}, but its rope_type is {p.rope_type}; keep one")
    if p.rope_theta and float(config.get("rope_theta", theta)) != theta:
        raise config.fault("rope_theta", f"{rope_key(config)} has another, {theta:g}; keep one")
    if config.get("rope_scaling") and config.get("rope_parameters"):
        lost = config.parse(RopeSettings, "rope_parameters").rope_theta
        if lost and lost != theta:
            message = f"it replaces rope_parameters, whose rope_theta of {lost:g} would become {theta:g}; merge the two"
            raise config.fault("rope_scaling", message)


def build_rope(config: Config, p: RopeSettings, theta: float | None, max_positions: int) -> kg.Rope:
    """A base inside the settings wins over `theta`."""
    key = rope_key(config)
    kind = p.rope_type or p.type or "default"
    theta = p.rope_theta or theta or 10000.0
    for name in _REQUIRED.get(kind, ()):
        if getattr(p, name) is None:
            raise config.fault(key, f"{kind} scaling needs {name}")
    original = config.get("original_max_position_embeddings", p.original_max_position_embeddings or max_positions)
    if type(original) is not int or original < 1:
        raise config.fault("original_max_position_embeddings", f"expected a positive integer, not {original!r}")
    factor = p.factor or max_positions / original
    if kind == "default":
        return kg.Rope(theta)
    if kind == "linear":
        return kg.Rope(theta, scaling=kind, factor=factor)
    if kind == "llama3":
        assert p.low_freq_factor and p.high_freq_factor
        if p.high_freq_factor <= p.low_freq_factor:
            raise config.fault(key, "high_freq_factor must be above low_freq_factor")
        return kg.Rope(theta, "halves", kind, factor, original, p.low_freq_factor, p.high_freq_factor)
    amplitude = p.attention_factor
    if amplitude is None and p.mscale and p.mscale_all_dim:
        growth = 0.1 * math.log(max(factor, 1))
        amplitude = (1 + growth * p.mscale) / (1 + growth * p.mscale_all_dim)
    return kg.Rope(
        theta,
        scaling=kind,
        factor=factor,
        original_context=original,
        beta_fast=p.beta_fast or 32.0,
        beta_slow=p.beta_slow or 1.0,
        truncate=p.truncate,
        amplitude=amplitude,
    )
