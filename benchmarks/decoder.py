"""The baseline's model: one greedy step in plain PyTorch, with fused QKV and gate/up, and a static KV cache."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kogen.dsl import DecoderSettings, read_rope
from kogen.errors import KogenError
from kogen.ir.geometry import round_up
from kogen.ir.op import WINDOW
from kogen.ir.weights import Weight
from kogen.models.source import Model

CHUNK = 128  # The cache holds a whole number of these positions.
SPLIT_BEYOND = 1024  # With more positions, one product for each KV head would leave most of the card idle.


class Weights:
    """A checkpoint's tensors by name; or, like kogen's for a shape, random ones of deviation 1/sqrt(fan-in)."""

    def __init__(self, model: Model, dtype: Any, device: str) -> None:
        self.by_name = {name: weight for weight in model.graph.weights for name in weight.names}
        self._files, self._like = model.files, {"dtype": dtype, "device": device}

    def __call__(self, *names: str) -> Tensor:
        """The named modules' weights, one under the other."""
        return torch.cat([self._tensor(self.by_name[f"{name}.weight"]) for name in names])

    def _tensor(self, weight: Weight) -> Tensor:
        if self._files:
            return torch.from_numpy(self._files.read(weight).astype(np.float32)).to(**self._like)
        noise = torch.randn(weight.shape, **self._like)
        return noise * weight.columns**-0.5 if weight.role == "matrix" else 1 + 0.1 * noise


def _norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    fp32 = x.float()
    return (fp32 * torch.rsqrt(fp32.square().mean(-1, keepdim=True) + eps)).to(x.dtype) * gain


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


class Layer:
    def __init__(self, weights: Weights, prefix: str, c: DecoderSettings, context: int) -> None:
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        self.qkv = weights(f"{attention}.q_proj", f"{attention}.k_proj", f"{attention}.v_proj")
        self.out = weights(f"{attention}.o_proj")
        self.gate_up, self.down = weights(f"{mlp}.gate_proj", f"{mlp}.up_proj"), weights(f"{mlp}.down_proj")
        self.gains = [weights(f"{prefix}.input_layernorm"), weights(f"{prefix}.post_attention_layernorm")]
        self.qk_norm = f"{attention}.q_norm.weight" in weights.by_name
        if self.qk_norm:
            self.gains += [weights(f"{attention}.q_norm"), weights(f"{attention}.k_norm")]
        self.eps, self.heads = c.rms_norm_eps, c.num_attention_heads
        self.head_dim = self.out.shape[1] // self.heads
        self.kv_heads = (self.qkv.shape[0] // self.head_dim - self.heads) // 2
        self.chunks = context // CHUNK if context > SPLIT_BEYOND else 1
        # Random entries stand for the prompt, which is not timed.
        self.keys, self.values = (self.qkv.new_empty(1, self.kv_heads, context, self.head_dim).normal_() for _ in "kv")

    def apply(self, x: Tensor, at: Tensor, cos: Tensor, sin: Tensor, seen: Tensor) -> Tensor:
        heads = functional.linear(_norm(x, self.gains[0], self.eps), self.qkv).view(1, -1, 1, self.head_dim)
        q, k, v = heads.split([self.heads, self.kv_heads, self.kv_heads], 1)
        if self.qk_norm:
            q, k = _norm(q, self.gains[2], self.eps), _norm(k, self.gains[3], self.eps)
        self.keys[:, :, at] = _rotate(k, cos, sin)
        self.values[:, :, at] = v
        grouped = _rotate(q, cos, sin).view(1, self.kv_heads, -1, self.head_dim)
        scores = (grouped @ self.keys.transpose(2, 3)).float() * self.head_dim**-0.5
        attended = self._weigh(scores.masked_fill(~seen, -torch.inf).softmax(-1).to(x.dtype))
        x = x + functional.linear(attended.reshape(1, -1), self.out)
        gate, up = functional.linear(_norm(x, self.gains[1], self.eps), self.gate_up).chunk(2, -1)
        return x + functional.linear(functional.silu(gate) * up, self.down)

    def _weigh(self, shares: Tensor) -> Tensor:
        if self.chunks == 1:
            return shares @ self.values
        parts = shares.view(self.kv_heads, -1, self.chunks, CHUNK).transpose(1, 2)
        return (parts @ self.values.view(self.kv_heads, self.chunks, CHUNK, self.head_dim)).sum(1)


class Decoder:
    def __init__(self, model: Model, context: int, dtype: Any, device: str) -> None:
        weights, c = Weights(model, dtype, device), dense_settings(model, "pass --no-baseline")
        context = round_up(context, CHUNK)
        self.layers = [Layer(weights, f"model.layers.{n}", c, context) for n in range(c.num_hidden_layers)]
        self.embedding = weights("model.embed_tokens")
        self.head = self.embedding if c.tie_word_embeddings else weights("lm_head")
        self.gain, self.eps = weights("model.norm"), c.rms_norm_eps
        rope = read_rope(model.config, max_positions=c.max_position_embeddings)
        table = rope.table(self.layers[0].head_dim, context)
        self.cos, self.sin = (torch.from_numpy(table[..., n].copy()).to(device=device, dtype=dtype) for n in (0, 1))
        self.positions = torch.arange(context, device=device)

    def logits(self, token: Tensor, at: Tensor) -> Tensor:
        """Both arguments have one element. The token's key and value go into the cache."""
        x = functional.embedding(token, self.embedding)
        cos, sin, seen = self.cos[at], self.sin[at], self.positions <= at
        for layer in self.layers:
            x = layer.apply(x, at, cos, sin, seen)
        return functional.linear(_norm(x, self.gain, self.eps), self.head)

    def step(self, token: Tensor, at: Tensor) -> None:
        """Advances both in place, so that a replayed graph needs nothing from the host."""
        token.copy_(self.logits(token, at).argmax(-1))
        at.add_(1)


def dense_settings(model: Model, way_out: str) -> DecoderSettings:
    c = model.config.parse(DecoderSettings)
    nodes = [node for region in model.graph.layers for node in region.nodes]
    lacking = {
        "experts": bool(model.graph.routes),
        "quantised weights": any(weight.encoding for weight in model.graph.weights),
        "biases": any(weight.role == "bias" for weight in model.graph.weights),
        "a sliding window": any(onset.name == WINDOW for node in nodes for onset in node.op.onsets(node)),
        c.hidden_act: c.hidden_act not in ("silu", "swish"),
    }
    if found := [feature for feature, used in lacking.items() if used]:
        raise KogenError(f"{model.name} has {' and '.join(found)}, which the baseline lacks; {way_out}")
    return c
