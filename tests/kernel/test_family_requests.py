"""The requests that break engines, on each family and encoding that `test_requests.py` leaves out."""

import json

import pytest
from checkpoints import DEEPSEEK_CASES, copy_with, edit_tensors
from combinations import on_machines

import kogen

CASES = ["mixtral", "qwen3-moe", "granitemoe", "gpt-oss", *DEEPSEEK_CASES, "fp8-blocks", "mxfp4"]
SAMPLED = {"temperature": 30.0, "seed": 1}
POISONED = 60


@on_machines(["case"], by_turns=[(case,) for case in CASES])
def test_edges_histories_seeds_end_tokens_and_nan(tiny, tiny_quantised, tmp_path, machine, case):
    sound = tiny_quantised(case)[0] if "fp" in case else tiny(case)
    with kogen.load(sound, **machine, context=8) as engine:
        first = engine.generate([1, 2, 9], 5, **SAMPLED)
        for length in (0, 8, 9):
            with pytest.raises(kogen.RequestError, match="context of 8" if length else "empty"):
                engine.generate([1] * length)
        last = engine.generate([1] * 7, 99)
        assert (len(last.token_ids), last.finish_reason) == (1, "length")
        greedy = engine.generate([1, 2, 3, 4], 4)
        assert engine.generate([1, 2, 9], 5, **SAMPLED) == first != engine.generate([1, 2, 9], 5, 30.0, seed=2)
        assert engine.generate([1, 2, 3, 4], 4, 30.0, top_k=1) == greedy

    def poison(tensors):
        tensors[next(name for name in tensors if "embed" in name)][POISONED, 3] = float("nan")

    end = first.token_ids[2]
    folder = copy_with(sound, tmp_path / "m", eos_token_id=first.token_ids[4])
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [first.token_ids[4], end]}))
    tied = json.loads((folder / "config.json").read_text())["tie_word_embeddings"]
    with kogen.load(folder if tied else edit_tensors(folder, poison), **machine, context=8) as engine:
        if not tied:  # Or the head would have the NaN too.
            with pytest.raises(kogen.DeviceError, match="not finite"):
                engine.generate([1, 2, POISONED, 4], 2)
        reply = engine.generate([1, 2, 9], 5, **SAMPLED)
        assert (reply.token_ids, reply.finish_reason) == (first.token_ids[:3], "stop")


@pytest.mark.full
def test_the_longest_window_is_no_window(tiny, tmp_path, machine):
    logits = []
    for window in (None, 1 << 30):
        with kogen.load(copy_with(tiny("mixtral"), tmp_path / str(window), sliding_window=window), **machine) as engine:
            logits.append(engine.logits(range(9)))
    assert (logits[0] == logits[1]).all()
