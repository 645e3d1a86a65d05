"""The settings of `generation_config.json` that choose tokens."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import pydantic
from pydantic import Field, NonNegativeInt

from kogen.checkpoint.config import Config, read_config

# What transformers would apply and kogen cannot, each with the value that asks for nothing.
_UNSUPPORTED: dict[str, Any] = {
    "num_beams": 1,
    "penalty_alpha": 0,
    "dola_layers": None,
    "guidance_scale": 1,
    "typical_p": 1,
    "top_h": None,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "force_words_ids": [],
    "token_healing": False,
    "watermarking_config": None,
}
_WAY_OUT = "remove it, or pass --no-generation-config (generation_config=False) to ignore the file's settings"

Tokens = Annotated[list[NonNegativeInt], Field(fail_fast=True)]
Fraction = Annotated[float, Field(ge=0, le=1)]


class GenerationConfig(pydantic.BaseModel):
    """The names and meanings are those of transformers. None is a setting that the checkpoint leaves out."""

    model_config = pydantic.ConfigDict(frozen=True, allow_inf_nan=False)

    do_sample: bool | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    top_p: Fraction | None = None
    min_p: Fraction | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    suppress_tokens: Tokens | None = None
    begin_suppress_tokens: Tokens | None = None
    bad_words_ids: Annotated[list[Tokens], Field(fail_fast=True)] | None = None
    sequence_bias: Annotated[list[tuple[Tokens, float]], Field(fail_fast=True)] | None = None
    min_length: NonNegativeInt | None = None
    min_new_tokens: NonNegativeInt | None = None
    stop_strings: Annotated[list[Annotated[str, Field(min_length=1)]], Field(max_length=256)] | None = None

    @pydantic.field_validator("stop_strings", mode="before")
    @classmethod
    def _one_stop(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @pydantic.field_validator("bad_words_ids", "sequence_bias")
    @classmethod
    def _single_tokens(cls, entries: list[Any] | None) -> list[Any] | None:
        if any(len(entry[0] if isinstance(entry, tuple) else entry) != 1 for entry in entries or ()):
            raise ValueError(f"kogen applies this to single tokens, not to sequences; {_WAY_OUT}")
        return entries

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """Those of `temperature`, `top_k` and `top_p` that the checkpoint sets."""
        temperature = self.temperature
        if self.do_sample is False:
            temperature = 0.0
        elif self.do_sample and temperature is None:
            temperature = 1.0
        top_k = None if self.top_k is None else max(self.top_k, 0)
        settings = {"temperature": temperature, "top_k": top_k, "top_p": self.top_p}
        return {name: value for name, value in settings.items() if value is not None}


def read_generation_config(file: Path | None, model_config: Config) -> GenerationConfig:
    """As in transformers, an older checkpoint without the `file` has these settings in its `config.json`."""
    config = read_config(file) if file else model_config
    for key, neutral in _UNSUPPORTED.items():
        if config.get(key, neutral) != neutral:
            raise config.fault(
                key, f"kogen cannot apply this setting, so replies would differ from transformers'; {_WAY_OUT}"
            )
    return config.parse(GenerationConfig)
