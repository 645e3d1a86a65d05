"""The bundled shapes at full size, against transformers on the same card, or on the CPU if torch cannot use it."""

import json
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
import torch
import transformers
from runners import open_runner

import kogen
from kogen.bench.accuracy import judge
from kogen.models.shapes import SHAPES
from kogen.runtime.cards import find_card

pytestmark = [pytest.mark.gpu, pytest.mark.alone]
TORCH_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # torch for ROCm also calls its GPU "cuda".
FILTER_BYTES = 128_256 * (2048 + 8)  # The int8 copy of llama-3.2-1b's head, with its bounds.


def reference_model(shape, graph, read):
    """transformers' model in fp32, with the weights that kogen made."""
    settings = dict(SHAPES[shape])
    with torch.device(TORCH_DEVICE):
        config = transformers.AutoConfig.for_model(settings.pop("model_type"), **settings)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    state = {}
    for weight in graph.weights:
        values = torch.from_numpy(read(weight).astype(np.float32))
        assert values.std() > 0
        state.update(dict.fromkeys(weight.names, values))
    model.load_state_dict(state)
    return model.eval()


@pytest.mark.timeout(600 if TORCH_DEVICE == "cuda" else 3600)
@pytest.mark.parametrize(
    ("shape", "options", "prefilled"),
    [
        ("llama-3.2-1b", {}, 0),
        ("qwen3-0.6b", {}, 0),
        ("llama-3.2-1b", {"prefill": True}, 2048),
        ("llama-3.2-1b", {"tp": 8, "shared_gpu": True}, 0),
    ],
    ids=["llama-3.2-1b", "qwen3-0.6b", "prefill", "tp8"],
)
def test_accuracy_near_the_start_and_far_into_the_context(shape, options, prefilled, gpu):
    opened, runner, _ = open_runner(shape, device=gpu, **options)
    with closing(runner):
        ids = np.random.default_rng(0).integers(opened.graph.vocabulary, size=4900).tolist()
        logits = runner.logits(ids, prefilled=prefilled)
        model = reference_model(shape, opened.graph, runner.memory.read_weight)
    places = torch.tensor(
        [place for start in (prefilled, prefilled + 200, 3992, 4884) for place in range(start, start + 16)]
    )
    references = []
    for dtype in (torch.float32, torch.bfloat16):
        for parameter in model.parameters():  # As `from_pretrained` does: the RoPE rates stay in fp32.
            parameter.data = parameter.data.to(dtype)
        with torch.no_grad():
            inputs = torch.tensor([ids], device=TORCH_DEVICE)
            output = model(inputs, logits_to_keep=places.to(TORCH_DEVICE), use_cache=False)
        references.append(output.logits[0].float().cpu().numpy())
    for first in range(0, len(places), 16):
        span = slice(first, first + 16)
        result = judge(logits[places[span] - prefilled], *(reference[span] for reference in references))
        print(f"{shape} from position {places[first]}: {result}")
        assert result.passed


def test_a_hundred_replies_give_the_same_bits(gpu):
    opened, runner, _ = open_runner("llama-3.2-1b", device=gpu)
    with kogen.Engine(opened, runner, None) as engine:
        prompt = list(range(100, 140))
        replies, digests = set(), set()
        for _ in range(100):
            engine._runner.forget()  # So that each repeat reads its prompt.
            reply = engine.generate(prompt, max_tokens=256).token_ids
            replies.add(tuple(reply))
            digests.add(hash(engine.logits(prompt + reply).tobytes()))
    assert len(reply) == 256 and len(set(reply)) > 16
    assert len(replies) == len(digests) == 1


def test_a_wide_model_gives_the_same_bits(gpu):
    """Its polls outlast L1, which holds up the reads of stages. Without their fence, one run in ten differed."""
    with kogen.load("llama-3.1-8b", device=gpu, context=32, prefill=False) as engine:
        assert len({engine.logits(list(range(100, 124)))[-1].tobytes() for _ in range(60)}) == 1


def test_a_full_batch_and_drafts_change_no_reply(gpu):
    requests = [
        kogen.Request(list(range(n, 40 * n)) * 2, 300, n % 2, top_k=50 * (n % 3) or None, seed=n) for n in range(1, 11)
    ]
    with kogen.load("llama-3.2-1b", device=gpu, batch=8, speculate="lookup") as engine:
        replies = engine.generate_batch(requests) + [engine.generate(**vars(request)) for request in requests]
    with kogen.load("llama-3.2-1b", device=gpu) as plain:
        assert replies == 2 * [plain.generate(**vars(request)) for request in requests]


def test_the_card_holds_one_copy_of_the_weights_and_the_host_a_few_tensors(tmp_path, gpu, default_knobs):
    settings = dict(SHAPES["llama-3.2-1b"])
    with torch.device(TORCH_DEVICE):
        config = transformers.AutoConfig.for_model(settings.pop("model_type"), **settings)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path)
    script = """if True:
        import json, sys, kogen
        from kogen.runtime.cards import find_card, open_device
        def peak(): return 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
        probe = open_device(find_card())
        model, device, knobs = json.loads(sys.argv[1])
        kogen.build(model, knobs=knobs)
        host, card = peak(), probe.free_bytes()
        with kogen.load(model, device=device, context=256, knobs=knobs, prefill=False) as engine:
            engine.generate([1], max_tokens=2)
            print(json.dumps({"host": peak() - host, "card": card - probe.free_bytes()}))
    """
    argument = json.dumps([str(tmp_path), gpu, default_knobs])
    done = subprocess.run([sys.executable, "-c", script, argument], capture_output=True, text=True, check=True)
    used, size = json.loads(done.stdout), sum(file.stat().st_size for file in tmp_path.glob("*.safetensors"))
    print(f"a checkpoint of {size:,} bytes took {used}")
    assert size <= used["card"] - FILTER_BYTES < 1.05 * size
    assert used["host"] < 0.15 * size


def bench(shape, knobs):
    settings = [f"--set={name}={value}" for name, value in knobs.items()]
    command = [sys.executable, "-m", "kogen", "bench", shape, "--json", *settings]
    figures = json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    print(figures)
    return figures


def measured_card():
    """Whether kogen's speed has been measured on this kind of card. On any other, no floor is known."""
    card = find_card()
    return card.sms == 132 and card.architecture == "sm_90"


def test_bench_reports_a_share_of_a_believable_read_rate(default_knobs):
    figures, card = bench("llama-3.2-1b", default_knobs), find_card()
    target = kogen.build("llama-3.2-1b").schedule.target
    peak = card.peak_bytes_per_s or target.memory.peak_bytes_per_s
    floor = 0.85 * peak if measured_card() else 0.25 * target.memory.read_bytes_per_s
    assert figures["card"] == card.name
    assert floor < figures["read_gb_s"] * 1e9 < peak
    layers = 2 * (1_235_814_400 + 2048 - 128_256 * 2048)
    assert figures["bytes_per_token"] == layers + FILTER_BYTES + 16 * 2 * 512 * 2 * 192.5
    assert 0 < figures["share"] < 1.05
    if measured_card() and default_knobs.get("stream") != "direct":
        assert figures["share"] >= 0.75


def test_direct_loads_come_near_the_read_rate_on_a_large_model():
    if not measured_card():
        pytest.skip("no speed is claimed for this card")
    assert 0.80 <= bench("llama-3.1-8b", {"stream": "direct"})["share"] < 1.05
