"""The keys of `config.json` that a model reads, with their types and defaults, for `config.parse`."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from kogen.ir.graph import MAX_COUNT, MAX_HEADS, MAX_LAYERS, MAX_WIDTH

Count = Annotated[int, Field(gt=0, le=MAX_COUNT)]
Size = Annotated[int, Field(gt=0, le=MAX_WIDTH)]
Heads = Annotated[int, Field(gt=0, le=MAX_HEADS)]
Layers = Annotated[int, Field(gt=0, le=MAX_LAYERS)]
Epsilon = Annotated[float, Field(ge=0, le=1)]
LayerTypes = list[Literal["full_attention", "sliding_attention"]]


class Settings(BaseModel):
    """A model subclasses it with a field for each key. A key without a default must be in the file."""

    model_config = ConfigDict(allow_inf_nan=False)


class DecoderSettings(Settings):
    """The keys of a decoder like Llama, with the defaults of transformers. A family overrides those that differ."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Layers
    num_attention_heads: Heads
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: str = "silu"
    max_position_embeddings: Count = 2048
    rms_norm_eps: Epsilon = 1e-6
    tie_word_embeddings: bool = False
    rope_theta: Annotated[float, Field(gt=1)] | None = None
    is_causal: bool | None = True

    @field_validator("is_causal")
    @classmethod
    def _require_causal(cls, given: bool | None) -> bool | None:
        if given is False:
            raise ValueError("only causal attention is supported")
        return given

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads
