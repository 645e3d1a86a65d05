"""Random models, targets and knobs for property tests."""

from hypothesis import strategies as st

from kogen.target.loading import load_target


@st.composite
def machines(draw, most_blocks):
    """A descriptor's settings, changed at random, and knobs that suit it."""
    target = load_target(draw(st.sampled_from(["mi300x", "h200", "a100", "mi300x", "h100", "rtx4090"]))).model_dump(
        mode="json"
    )
    target["compute"] |= {"sms": draw(st.integers(8, max(8, most_blocks))), "gpcs": None}
    if target["chiplets"]:
        target["chiplets"] |= {"xcds": draw(st.integers(1, 8)), "iods": draw(st.sampled_from([1, 2, 4]))}
        target["l2"]["shared_by"] = draw(st.sampled_from(["xcd", "iod", "device"]))
        target["compute"]["shared_bytes_per_block"] = 1024 * draw(st.sampled_from([64, 96, 160]))
    stream = draw(st.sampled_from(target["streams"]))
    roomy = target["compute"]["shared_bytes_per_block"] > 200_000
    optional = {
        "rows": st.integers(1, 16),
        "blocks": st.integers(1, target["compute"]["sms"]),
        "warps": st.sampled_from([4] if target["chiplets"] else [4, 8]),
        "ring_stages": st.integers(2 if stream == "bulk" else 1, 6 if roomy else 2),
        "copies_in_flight": st.integers(1, 2 if stream == "bulk" else 4),
        "prefetch_stages": st.integers(0, 9 if stream == "bulk" else 0),
        "held_stages": st.integers(0, 8),
        "taken_together": st.integers(1, 8),
        "attention_sharers": st.integers(1, 40),
        "attention_slices": st.integers(1, 8),
        "exchange": st.sampled_from(["tags", "counter"]),
        "held_fragments": st.integers(1, 20),
    }
    return target, draw(st.fixed_dictionaries({"stream": st.just(stream)}, optional=optional))


@st.composite
def model_sizes(draw, largest):
    kv_heads = draw(st.integers(1, 3))
    heads = kv_heads * draw(st.integers(1, 10))
    return {
        "family": draw(st.sampled_from(["llama", "mistral", "qwen2", "qwen3"])),
        "hidden_size": heads * draw(st.integers(-(-24 // heads), max(24, largest // heads))),
        "intermediate_size": draw(st.integers(1, largest)),
        "vocab_size": draw(st.integers(16, largest)),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 2 * draw(st.integers(2, 40)),
        "num_hidden_layers": draw(st.integers(1, 3)),
        "tie_word_embeddings": draw(st.booleans()),
        "use_sliding_window": True,
        "sliding_window": draw(st.integers(2, 40)),
        "max_window_layers": draw(st.integers(0, 3)),
    }
