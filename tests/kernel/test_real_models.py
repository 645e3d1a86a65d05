"""Real weights and tokenizers, through the commands."""

import json
import os

import pytest
import transformers
from builds import invoke
from checkpoints import EXAMPLES, SMOL_FOLDER, accuracy, assert_greedy
from combinations import on_devices

import kogen
from kogen.models.source import open_model

pytestmark = pytest.mark.hub

# A machine without a network can name a folder that holds the model.
GPT2_FOLDER = os.environ.get("KOGEN_TEST_DISTILGPT2", "distilbert/distilgpt2")
GRANITE_FOLDER = os.environ.get("KOGEN_TEST_GRANITE", "ibm-granite/granite-3.1-1b-a400m-instruct")
PYTHIA_FOLDER = os.environ.get("KOGEN_TEST_PYTHIA", "EleutherAI/pythia-160m")


@on_devices([], quick=[("h200",), ("gpu",)])
def test_smollm2_answers_with_transformers_tokens_in_one_launch(device):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "The capital of France?"}]
    count = 4 if device == "sim" else 200
    if device != "sim":
        messages = [{"role": "user", "content": "Explain why the sky is blue."}]
    with kogen.load(SMOL_FOLDER, device=device, knobs={"rows": 8} if device == "sim" else None) as engine:
        reply = engine.generate(messages, count)
        folder = engine._model.folder
        assert engine._runner.memory.launches == 1
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    near_ties = assert_greedy(folder, prompt, reply.token_ids)
    print(f"{len(reply.token_ids)} tokens, {near_ties} near-ties: {reply.text!r}")
    assert reply.text == tokenizer.decode(reply.token_ids, skip_special_tokens=True)


@pytest.mark.full
def test_smollm2_gives_transformers_tokens_from_the_mi300x_source():
    simulation = kogen.Simulation(seed=1, xcd_rotation=3, iod_phase=1, uneven_dispatch=True)
    with kogen.load(SMOL_FOLDER, "mi300x", "sim", knobs={"rows": 8}, simulation=simulation) as engine:
        reply = engine.generate("The capital of France is", 3)
        folder = engine._model.folder
    prompt = transformers.AutoTokenizer.from_pretrained(folder)("The capital of France is")["input_ids"]
    assert assert_greedy(folder, prompt, reply.token_ids) == 0
    assert reply.text.startswith(" Paris")


@pytest.mark.timeout(1800)
@on_devices(["family"], [("pythia",)], also=[("h200", "granite"), ("gpu", "granite")])
def test_other_families_give_transformers_greedy_tokens(device, family):
    """transformers makes its own choices of Granite's experts here."""
    model = {"granite": GRANITE_FOLDER, "pythia": PYTHIA_FOLDER}[family]
    prompt = "The three largest cities in France are"
    with kogen.load(model, device=device, context=64) as engine:
        reply = engine.generate(prompt, 16)
        folder = engine._model.folder
    ids = transformers.AutoTokenizer.from_pretrained(folder)(prompt, return_tensors="pt")
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    expected = reference.generate(**ids, max_new_tokens=16, do_sample=False)[0, ids["input_ids"].shape[1] :]
    print(f"{len(reply.token_ids)} tokens: {reply.text!r}")
    assert reply.token_ids == expected.tolist()


@pytest.mark.full
def test_distilgpt2_runs_from_the_example_and_matches_transformers(device):
    arch = EXAMPLES / "gpt2.py"
    result = invoke("run", GPT2_FOLDER, "The moon is", "--arch", arch, "--max-tokens", 6, "--device", device, "--json")
    reply = json.loads(result.stdout)
    folder = open_model(GPT2_FOLDER, arch, weights=True).folder
    prompt = transformers.AutoTokenizer.from_pretrained(folder)("The moon is")["input_ids"]
    assert_greedy(folder, prompt, reply["token_ids"])
    ids = prompt + reply["token_ids"]
    with kogen.load(GPT2_FOLDER, device=device, arch=arch, knobs={"rows": 8}) as engine:
        found = accuracy(engine.logits(ids), folder, ids)
    print(f"{reply['text']!r}: {found}")
    assert found.passed
