"""What users stored or parse keeps working under the field's words, and generated source names its offsets."""

import json
import re
import shutil

import pytest
from builds import invoke, save_build

from kogen.compiler.folder import read_folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_build(tmp_path_factory.mktemp("words") / "a")


def test_a_schedule_that_calls_the_residual_carry_is_the_same_schedule(folder, tmp_path):
    older = shutil.copytree(folder, tmp_path / "b")
    text = (folder / "schedule.txt").read_text()
    assert "await=residual" in text
    (older / "schedule.txt").write_text(text.replace("residual", "carry"))
    assert "are identical" in invoke("diff", older, folder).stdout


def test_a_plan_keeps_its_key_for_the_batch_slots():
    figures = invoke("plan", "llama-3.2-1b", "--target", "h200", "--json").stdout
    assert json.loads(figures) and '"seats": 1' in figures


def test_tasks_and_the_main_loop_have_no_bare_offsets_and_no_comma_statements(folder):
    _, found, tasks = read_folder(folder).source.partition("// ---- Tasks: prologue ----")
    assert found and "b.weights<float>(WEIGHTS_INPUT_LAYERNORM)" in tasks
    assert not re.findall(r"weights<\w+>\(\d|trace\(b, \d|kept\(b, \d", tasks)
    statements = [re.sub(r"//.*", "", line).strip() for line in tasks.split("\n")]
    assert not [line for line in statements if re.match(r"b\.[\w.]+(\([^()]*\)| = [^,()]*), ", line)]
