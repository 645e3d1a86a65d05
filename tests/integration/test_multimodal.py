"""The text model of a multimodal checkpoint, against the whole model in transformers."""

import functools
import json

import numpy as np
import pytest
import torch
import transformers
from adapters import meaning_logits, peft_logits, save_adapter
from builds import save_config
from checkpoints import copy_with
from combinations import cases
from configs import CONFIGS
from hubs import Hub

import kogen
from kogen.bench.accuracy import relative_error
from kogen.bench.port import Transformers
from kogen.engine.context import choose_context
from kogen.models.source import open_model
from kogen.text.chat_checks import checked
from kogen.text.chats import Conversation
from kogen.text.formats import Tags

IDS = list(range(20, 50))
SAME_IN_FP32 = 1e-4
_VISION = {"hidden_size": 32, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 2}
_QWEN_VISION = {"depth": 2, "num_heads": 2, "out_hidden_size": 72, "patch_size": 4, "num_position_embeddings": 16}
WHOLE = {
    "gemma3": ("gemma3", {"image_size": 32, "patch_size": 8}),
    "gemma4": ("gemma4-shared", {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 8}),
    "mistral3": ("ministral3", {"model_type": "pixtral", "head_dim": 16}),
    "qwen3_5": ("qwen3.5", _QWEN_VISION),
    "qwen3_5_moe": ("qwen3.5-moe", _QWEN_VISION),
}


@pytest.fixture(scope="module")
def multimodal(tiny, tmp_path_factory):
    @functools.cache
    def make(family, published_names=True):
        case, vision = WHOLE[family]
        text = transformers.AutoModelForCausalLM.from_pretrained(tiny(case), dtype=torch.float32)
        tied = text.config.tie_word_embeddings
        settings = {"text_config": text.config, "vision_config": _VISION | vision, "tie_word_embeddings": tied}
        whole = transformers.AutoModelForImageTextToText.from_config(
            transformers.AutoConfig.for_model(family, **settings)
        )
        whole.model.language_model.load_state_dict(text.model.state_dict())
        whole.lm_head.load_state_dict(text.lm_head.state_dict())
        folder = tmp_path_factory.mktemp(family)
        whole.eval().save_pretrained(folder, max_shard_size="80KB", save_original_format=published_names)
        with torch.no_grad():
            return folder, whole(torch.tensor([IDS]), use_cache=False).logits[0].numpy()

    return make


@pytest.mark.parametrize(
    ("family", "published_names"), cases([(name, x) for name in WHOLE for x in (True, False)], [("gemma3", True)])
)
def test_it_loads_as_it_is_without_the_shards_of_other_parts(
    multimodal, tmp_path, monkeypatch, caplog, family, published_names
):
    folder, expected = multimodal(family, published_names)
    hub = Hub(tmp_path / "cache", monkeypatch)
    hub.publish("owner/name", folder)
    model = open_model("owner/name", None, weights=True)
    assert relative_error(meaning_logits(model, IDS), expected) < SAME_IN_FP32
    assert not [record for record in caplog.records if record.name == "kogen"]

    homes = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    of_text = {shard for name, shard in homes.items() if "language_model" in name or "lm_head" in name}
    assert set(hub.weights) == of_text < set(homes.values()) and not model.checkpoint.needs_download
    reference = Transformers(model)  # `kogen verify` manages without the others too.
    port, _ = reference.check_port(IDS, (), None)
    assert port and port.passed, reference.obstacle


def test_the_text_models_settings_count_and_faults_name_their_place(multimodal, tmp_path):
    folder, _ = multimodal("gemma3")
    text = json.loads((folder / "config.json").read_text())["text_config"]

    def opened(name, outer, **changes):
        return open_model(copy_with(folder, tmp_path / name, text_config=text | changes, **outer), None, weights=True)

    model = opened("a", {"max_position_embeddings": 9, "eos_token_id": [1, 6]}, max_position_embeddings=77)
    assert choose_context(model, None) == 77 and model.end_tokens[:2] == (1, 6)
    with pytest.raises(kogen.CheckpointError, match=r"config.json:\d+: text_config.head_dim: "):
        opened("b", {}, head_dim=7)
    with pytest.raises(kogen.CheckpointError, match=r"config.json:\d+: quantization_config: "):
        opened("c", {"quantization_config": {"quant_method": "unheard of"}})
    with pytest.raises(kogen.CheckpointError, match=r"text_config.final_logit_softcapping: "):
        opened("capped", {}, final_logit_softcapping=30.0)
    with pytest.raises(kogen.CheckpointError, match="'paligemma' is not built in"):
        opened("d", {"model_type": "paligemma"})


def test_modules_that_stay_in_16_bits_are_found_under_the_text_model(tmp_path):
    skipped = ["model.language_model.layers.1.self_attn"]
    quantised = {"quant_method": "fp8", "modules_to_not_convert": skipped}
    path = save_config(
        tmp_path / "config.json", model_type="mistral3", text_config=CONFIGS["mistral"], quantization_config=quantised
    )
    weights = open_model(path, None, weights=False).graph.weights
    assert [bool(weight.encoding) for weight in weights if weight.label == "q_proj"] == [True, False]


def test_an_image_in_a_chat_is_refused():
    message = {"role": "user", "content": [{"type": "image", "path": "cat.png"}, {"type": "text", "text": "What?"}]}
    with pytest.raises(kogen.RequestError, match="reads no images"):
        checked(Conversation([message]), Tags("<think>", "</think>"))


@pytest.mark.full
def test_an_adapter_is_merged_into_the_text_model(multimodal, tmp_path):
    base, plain = multimodal("gemma3")
    adapter = save_adapter(tmp_path, base, target_modules=["q_proj", "v_proj"])  # The vision tower has these too.
    logits = meaning_logits(open_model(adapter, None, weights=True), IDS)
    assert relative_error(logits, peft_logits(adapter, base, IDS)) < SAME_IN_FP32
    assert not np.allclose(logits, plain, atol=0.01)
