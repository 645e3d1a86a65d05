"""Laneformer in PyTorch, from its equations, and tiny random checkpoints of it. It shares no code with kogen."""

import json
import math
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

DEFAULTS = {
    "model_type": "laneformer",
    "vocab_size": 264,
    "hidden_size": 96,
    "intermediate_size": 136,
    "num_hidden_layers": 5,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "max_position_embeddings": 2048,
    "num_lanes": 8,
    "broadcast_delay": 2,
    "use_early_comm": False,
    "use_attention_comm": True,
    "use_mlp_comm": True,
    "lm_head_type": "vocab_parallel",
    "pre_norm_lane_agg": False,
    "replicated_rmsn_scale": True,
    "tie_word_embeddings": False,
    "norm_eps": 1e-5,
    "rope_theta": 10000.0,
}
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
OPTIONS = {
    "vocab-parallel": {},
    "replicate-early": {"lm_head_type": "replicate", "use_early_comm": True, "vocab_size": 257},
    "replicate-own-gains-tied": {
        "lm_head_type": "replicate",
        "replicated_rmsn_scale": False,
        "tie_word_embeddings": True,
    },
    "pre-norm-own-gains": {"lm_head_type": "replicate", "pre_norm_lane_agg": True, "replicated_rmsn_scale": False},
    "lane-head-own-gains": {"lm_head_type": "lane", "replicated_rmsn_scale": False, "vocab_size": 67},
    "delay-0": {"broadcast_delay": 0, "num_hidden_layers": 2},
    "delay-0-silent-mlp": {"broadcast_delay": 0, "num_hidden_layers": 2, "use_mlp_comm": False},
    "delay-1-silent-attention": {"broadcast_delay": 1, "use_attention_comm": False, "use_early_comm": True},
    "silent": {"use_attention_comm": False, "use_mlp_comm": False, "num_hidden_layers": 3},
    "window-scaled-rope": {
        "sliding_window": 5,
        "swa_layers": [0, 1, 3],
        "rope_theta": 500.0,
        "rope_scaling": {"rope_type": "llama3", **_LLAMA3},
        "norm_eps": 1e-2,
    },
    "4-lanes-delay-3": {"num_lanes": 4, "broadcast_delay": 3, "num_hidden_layers": 8, "head_dim": 10},
    "2-lanes-linear-rope": {"num_lanes": 2, "rope_scaling": {"rope_type": "linear", "factor": 3.0}},
}


def save_laneformer(folder, dtype=torch.bfloat16, **settings):
    c = {**DEFAULTS, **settings}
    lanes, hidden, vocabulary, size = c["num_lanes"], c["hidden_size"], c["vocab_size"], _head_size(c)
    q, kv = (c[key] // lanes * size for key in ("num_attention_heads", "num_key_value_heads"))
    columns = c["intermediate_size"] // lanes
    generator, tensors = torch.Generator().manual_seed(0), {}

    def matrix(name, *shape):
        tensors[f"{name}.weight"] = torch.randn(shape, generator=generator) / shape[-1] ** 0.5

    def gain(name, shared):
        kind, shape = ("weight", (hidden,)) if shared else ("scale", (lanes, hidden))
        tensors[f"{name}.{kind}"] = 1 + 0.3 * torch.randn(shape, generator=generator)

    matrix("model.tok_embeddings", vocabulary, hidden)
    for layer in (f"model.layers.{index}" for index in range(c["num_hidden_layers"])):
        for name in ("attention_norm", "ffn_norm"):
            gain(f"{layer}.{name}", c["replicated_rmsn_scale"])
        for name, rows in (("wq", q), ("wk", kv), ("wv", kv)):
            matrix(f"{layer}.attention.{name}", lanes, rows, hidden)
        matrix(f"{layer}.attention.wo", lanes, hidden, q)
        for name in ("w1", "w3"):
            matrix(f"{layer}.feed_forward.{name}", lanes, columns, hidden)
        matrix(f"{layer}.feed_forward.w2", lanes, hidden, columns)
    gain("model.norm", c["replicated_rmsn_scale"] or c["pre_norm_lane_agg"])
    if c["lm_head_type"] == "vocab_parallel":
        matrix("lm_head", lanes, vocabulary // lanes, hidden)
    elif c["lm_head_type"] == "lane":
        matrix("lm_head.linear", vocabulary, lanes * hidden)
    elif not c["tie_word_embeddings"]:
        matrix("lm_head", vocabulary, hidden)
    return _save(folder, c, {name: tensor.to(dtype) for name, tensor in tensors.items()})


def laneformer_from_llama(llama_folder, folder, lanes):
    """With delay 0 every lane holds Llama's residual, so the logits are Llama's."""
    llama, old = _load(llama_folder)
    assert not any(name.endswith("bias") for name in old), "a Laneformer has no biases"
    kept = [key for key in (*DEFAULTS, "head_dim", "rope_parameters", "rope_scaling") if key in llama]
    c = {**DEFAULTS, **{key: llama[key] for key in kept}, "model_type": "laneformer", "norm_eps": llama["rms_norm_eps"]}
    c |= {"num_lanes": lanes, "broadcast_delay": 0, "lm_head_type": "replicate"}
    c["rope_theta"] = llama["rope_parameters"]["rope_theta"]
    assert c["num_key_value_heads"] % lanes == c["intermediate_size"] % lanes == 0, "lanes take equal shares"

    def rows(weight):
        return weight.unflatten(0, (lanes, -1))

    def columns(weight):
        return weight.unflatten(1, (lanes, -1)).transpose(0, 1)

    def paired_rows(weight):
        """Rows i and i + size/2 of each head become rows 2i and 2i + 1."""
        return rows(weight.unflatten(0, (-1, 2, _head_size(c) // 2)).transpose(1, 2).flatten(0, 2))

    modules = {
        "input_layernorm": ("attention_norm", torch.clone),
        "post_attention_layernorm": ("ffn_norm", torch.clone),
        "self_attn.q_proj": ("attention.wq", paired_rows),
        "self_attn.k_proj": ("attention.wk", paired_rows),
        "self_attn.v_proj": ("attention.wv", rows),
        "self_attn.o_proj": ("attention.wo", columns),
        "mlp.gate_proj": ("feed_forward.w1", rows),
        "mlp.up_proj": ("feed_forward.w3", rows),
        "mlp.down_proj": ("feed_forward.w2", columns),
    }
    tensors = {name.replace("embed_tokens", "tok_embeddings"): old[name] for name in old if ".layers." not in name}
    for layer in (f"model.layers.{index}" for index in range(c["num_hidden_layers"])):
        for source, (target, convert) in modules.items():
            tensors[f"{layer}.{target}.weight"] = convert(old[f"{layer}.{source}.weight"])
    return _save(folder, c, tensors)


def laneformer_logits(folder, ids):
    """In fp32 and in bf16, each [tokens, vocabulary]."""
    c, tensors = _load(folder)
    return tuple(
        _forward(torch.tensor(list(ids)), {name: tensor.to(dtype) for name, tensor in tensors.items()}, c)
        .float()
        .numpy()
        for dtype in (torch.float32, torch.bfloat16)
    )


def _forward(ids, w, c):
    """Activations are [lanes, tokens, width]."""
    lanes, delay, size = c["num_lanes"], c["broadcast_delay"], _head_size(c)
    position = torch.arange(len(ids))
    angles, age = position[:, None] * _rates(c), position[:, None] - position

    def norm(x, name):
        gain = w[f"{name}.weight"] if f"{name}.weight" in w else w[f"{name}.scale"][:, None]
        return (x.float() / (x.float().square().mean(-1, keepdim=True) + c["norm_eps"]).sqrt()).to(x.dtype) * gain

    def project(x, name):
        return x @ w[f"{name}.weight"].mT

    def rotate(x):
        even, odd = x[..., 0::2].float(), x[..., 1::2].float()
        pairs = even * angles.cos() - odd * angles.sin(), even * angles.sin() + odd * angles.cos()
        return torch.stack(pairs, -1).flatten(-2).to(x.dtype)

    def attention(h, name, window):
        q, k, v = (project(h, f"{name}.w{part}").unflatten(-1, (-1, size)).transpose(1, 2) for part in "qkv")
        read = torch.arange(q.shape[1]) // (q.shape[1] // k.shape[1])
        scores = (rotate(q) @ rotate(k)[:, read].mT / size**0.5).masked_fill((age < 0) | (age >= window), -math.inf)
        return project((scores.float().softmax(-1).to(h.dtype) @ v[:, read]).transpose(1, 2).flatten(2), f"{name}.wo")

    def swiglu(h, name):
        return project(functional.silu(project(h, f"{name}.w1")) * project(h, f"{name}.w3"), f"{name}.w2")

    def mix(o, i, lane, communicates):
        if i < delay:
            return o[i].sum(0) if c["use_early_comm"] else lanes**0.5 * o[i][lane]
        if not communicates:
            return lanes**0.5 * o[i][lane]
        return o[i][lane] + o[i - delay][torch.arange(lanes) != lane].sum(0)

    x, a, m = w["model.tok_embeddings.weight"][ids].expand(lanes, -1, -1), [], []
    for i in range(c["num_hidden_layers"]):
        layer, window = f"model.layers.{i}", c["sliding_window"] if i in c.get("swa_layers", ()) else len(ids)
        a.append(attention(norm(x, f"{layer}.attention_norm"), f"{layer}.attention", window))
        x = x + torch.stack([mix(a, i, lane, c["use_attention_comm"]) for lane in range(lanes)])
        m.append(swiglu(norm(x, f"{layer}.ffn_norm"), f"{layer}.feed_forward"))
        x = x + torch.stack([mix(m, i, lane, c["use_mlp_comm"]) for lane in range(lanes)])
    if c["lm_head_type"] == "vocab_parallel":
        return torch.cat(list(project(norm(x, "model.norm"), "lm_head")), -1)
    if c["lm_head_type"] == "lane":
        return project(torch.cat(list(norm(x, "model.norm")), -1), "lm_head.linear")
    joined = norm(x.sum(0), "model.norm") if c["pre_norm_lane_agg"] else norm(x, "model.norm").mean(0)
    return project(joined, "model.tok_embeddings" if c["tie_word_embeddings"] else "lm_head")


def _rates(c):
    """Radians a position, for each pair of a head."""
    rope = {"rope_type": "default", **(c.get("rope_scaling") or c.get("rope_parameters") or {})}
    rates = rope.get("rope_theta", c["rope_theta"]) ** -(torch.arange(0, _head_size(c), 2) / _head_size(c))
    if rope["rope_type"] == "llama3":
        turns = rope["original_max_position_embeddings"] * rates / math.tau
        kept = (turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])
        return torch.lerp(rates / rope["factor"], rates, kept.clamp(0, 1))
    return rates / {"default": 1, "linear": rope.get("factor")}[rope["rope_type"]]


def _head_size(c):
    return c.get("head_dim") or c["hidden_size"] // c["num_attention_heads"]


def _load(folder):
    tensors = {name: t for file in Path(folder).glob("*.safetensors") for name, t in load_file(file).items()}
    return json.loads((Path(folder) / "config.json").read_text()), tensors


def _save(folder, config, tensors):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    save_file({name: t.contiguous() for name, t in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    return folder
