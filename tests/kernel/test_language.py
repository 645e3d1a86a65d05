"""Graphs that no built-in family has, against transformers or against the same maths in PyTorch."""

import json
from contextlib import closing

import numpy as np
import pytest
import torch
from architectures import cohere, everything, olmo2
from checkpoints import accuracy, random_ids, save_checkpoint
from runners import open_runner
from torch.nn import functional

import kogen
from kogen.bench.accuracy import judge
from kogen.bench.together import run_together
from kogen.bench.verify import verify
from kogen.engine.jobs import Job
from kogen.runtime.launcher import Sampling

SHUFFLED = kogen.Simulation(seed=5)


@pytest.mark.parametrize(("arch", "rows"), [(cohere, 1), (olmo2, 1), (olmo2, 8)])
def test_other_architectures_match_transformers(tmp_path, device, arch, rows):
    folder = save_checkpoint(tmp_path, arch.__name__, hidden_size=72)
    ids = random_ids(folder, 30)
    with kogen.load(folder, device=device, arch=arch, knobs={"rows": rows}, simulation=SHUFFLED) as engine:
        assert accuracy(engine.logits(ids), folder, ids).passed


def everything_in_torch(ids, w):
    x = functional.rms_norm(w["table"][ids], (13,), eps=1e-6) @ w["widen"].T
    for i in range(2):
        h = x / (1 + x.abs().amax(-1, keepdim=True)) @ w[f"{i}.vote"].T
        low, high = (h.tanh() @ w[f"{i}.fused"].T + w[f"{i}.fused_bias"]).chunk(2, -1)
        mixed = torch.where(low > high, functional.gelu(low), -(high.relu() ** 2))
        mixed = mixed + low.exp().clamp(max=2) * high.sigmoid()
        mixed = mixed * (h * h + 1).sqrt().mean(-1, keepdim=True) - (2 + high.erf()).log() + h @ w[f"{i}.skip"].T
        x = x * (1 + w[f"{i}.gain"]) + mixed @ w[f"{i}.down"].T
    logits = x @ w["head"].T
    return (logits - logits.amax(-1, keepdim=True)).float().numpy()


@pytest.mark.parametrize("knobs", [{}, {"rows": 8, "warps": 4, "blocks": 3}], ids=str)
def test_every_element_wise_operator(tmp_path, device, knobs):
    (tmp_path / "config.json").write_text(json.dumps({}))
    model, runner, _ = open_runner(tmp_path / "config.json", device=device, arch=everything, knobs=knobs)
    with closing(runner):
        ids = list(range(19))
        logits = runner.logits(ids)
        weights = {}
        for weight in sorted(model.graph.weights, key=lambda weight: weight.start):
            part = torch.from_numpy(runner.memory.read_weight(weight).astype(np.float32))
            weights[weight.names[0]] = torch.cat([weights[weight.names[0]], part]) if weight.start else part
        run_together(runner, [job := Job(ids[:5], 6, Sampling(), ())])
        assert job.tokens[5:] == [logits[4].argmax()]
        assert verify(model, runner, 19).first_difference is None
    in_bf16 = {name: weight.bfloat16() for name, weight in weights.items()}
    assert judge(logits, everything_in_torch(ids, weights), everything_in_torch(ids, in_bf16)).passed
    assert weights["0.skip"].std() == pytest.approx(1100**-0.5, rel=0.02)
    assert not torch.equal(weights["0.skip"], weights["1.skip"])
