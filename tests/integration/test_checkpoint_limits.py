"""Checkpoint files past a limit are refused within a second of CPU, in a process whose memory is capped."""

import json
import subprocess
import sys

import numpy as np
from builds import save_config
from safetensors.numpy import save_file

_CHILD = """
import json, resource, sys, time
from kogen import CheckpointError
from kogen.models.source import open_model

used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (400 << 20),) * 2)
for folder in sys.argv[1:]:
    start = time.process_time()
    try:
        open_model(folder, None, weights=True)
    except CheckpointError as error:
        print(json.dumps([str(error), time.process_time() - start]))
"""


def adapter(**settings):
    return {"adapter_config.json": {"peft_type": "LORA", "base_model_name_or_path": ".", **settings}}


def index(tensors, shards):
    homes = {f"model.layers.0.mlp.experts.{n}.up_proj.weight": f"{n % shards}.safetensors" for n in range(tensors)}
    return {"model.safetensors.index.json": {"weight_map": homes}}


def test_each_limit(tmp_path):
    many = [f"key{n}" for n in range(100_000)]
    cases = {
        "limit of 2 MiB": adapter(target_modules=many * 3),
        "keys, and the limit is 1,000": adapter(**dict.fromkeys(many)),
        "name no module of the adapter; the limit is 256": adapter(rank_pattern=dict.fromkeys(many, 1)),
        "regular expression of under 2,000": adapter(alpha_pattern={"a*" * 500_000: 1}),
        "list the modules by name": adapter(alpha_pattern={f"((\\w{{9}}){{9}}){{{n}}}": 1 for n in range(1, 256)}),
        "characters; the limit is 256": adapter(alpha_pattern={"a": 1}),
        "unknown keys, and the limit is 1,000": {"config.json": {"rope_scaling": dict.fromkeys(many, 1)}},
        "the limit is 100,000": {"hf_quant_config.json": {"quant_algo": "FP8", "ignore": [f"{x}*" for x in many]}},
        "4,097 shards": index(200_000, 4097),
        "from 1 to 500,000": index(500_001, 10),
    }
    folders = [tmp_path / str(number) for number in range(len(cases))]
    for folder, (message, files) in zip(folders, cases.items(), strict=True):
        save_config(folder / "config.json", **files.pop("config.json", {}))
        if "adapter_config.json" in files:
            files["adapter_config.json"]["base_model_name_or_path"] = str(folder)
            name = "a." * (10**6 if message.startswith("characters") else 1) + "lora_A.weight"
            save_file({name: np.zeros(1)}, folder / "adapter_model.safetensors")
        for name, content in files.items():
            (folder / name).write_text(json.dumps(content))
    done = subprocess.run([sys.executable, "-c", _CHILD, *folders], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-2000:]
    results = dict(zip(cases, map(json.loads, done.stdout.splitlines()), strict=True))
    assert {message: result for message, result in results.items() if message not in result[0] or result[1] > 1} == {}
