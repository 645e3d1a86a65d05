"""4-bit matrices that each format's makers wrote and read back. tests/stored/four_bit/record.py recorded them."""

import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import kogen.dsl as kg
from kogen.checkpoint.shards import SINGLE, read_entries
from kogen.ir.meaning import Interpreter
from kogen.models.source import open_model

RECORDED = Path(__file__).parents[1] / "stored" / "four_bit"
ROWS, COLUMNS = 32, 128
ENCODINGS = {
    "awq": "int4_g64",
    "gptq-rows": "int4",
    "gptq-act-order": "int4_g32",
    "gptqmodel-v1": "int4_g32",
    "gptqmodel-v2": "int4_g32",
    "w4a16": "int4",
    "w4a16-zero-points": "int4_g32",
    "w4a16-channels": "int4",
    "w4a16-act-order": "int4_g32",
    "nvfp4-compressed": "nvfp4",
    "nvfp4-modelopt": "nvfp4",
}


def column_of_head(tokens, w, config):
    x = kg.embedding(tokens, w.identity, COLUMNS, COLUMNS)
    return kg.linear(kg.layers(lambda x, _: kg.linear(x, w.identity, COLUMNS), x, 1), w.head.weight, ROWS)


@pytest.mark.parametrize("case", ENCODINGS)
def test_every_weight_has_the_value_that_its_makers_read(tmp_path, case):
    entries = read_entries(folder := shutil.copytree(RECORDED / case, tmp_path / case))
    (folder / SINGLE).rename(folder / "head.safetensors")
    save_file({"identity": np.eye(COLUMNS, dtype=np.float32)}, folder / "identity.safetensors")
    homes = dict.fromkeys(entries, "head.safetensors") | {"identity": "identity.safetensors"}
    (folder / f"{SINGLE}.index.json").write_text(json.dumps({"weight_map": homes}))

    model, expected = open_model(folder, column_of_head, weights=True), read_entries(folder)["expected"].read()
    assert model.graph.epilogue.result.own_weight.encoding.name == ENCODINGS[case]
    assert model.files.unused(model.graph.weights) == ["expected"]
    found = Interpreter(list(range(COLUMNS)), model.files.read).logits(model.graph).T
    # The makers round a weight, and some its scale too, to 16 bits.
    np.testing.assert_allclose(found, expected.astype(np.float32), rtol=float(ml_dtypes.finfo(expected.dtype).eps))
