"""The count of inner loops on compiled kernels, and the costs that the descriptors have from it."""

import json

import pytest
from builds import require_compiler
from click.testing import CliRunner

import kogen
from kogen.cli import main
from kogen.resources import TARGETS
from kogen.target.loading import bundled_targets, load_target
from tools import costs


@pytest.mark.parametrize("target", ["h200", "mi300x"])
def test_the_loops_of_a_dense_kernel_are_found_and_keep_up_with_memory(target):
    loops = kogen.build("qwen3-0.6b", target=target).inner_loops
    assert {loop.weights for loop in loops} == {"16-bit", "int8 head"}
    assert all(loop.stages % 1 == 0 and 128 < loop.cycles < loop.allowed_cycles for loop in loops)


def test_build_reports_them_but_keeps_them_out_of_the_folder(tmp_path):
    words = ["build", "qwen3-0.6b", "--target", "mi300x", "-o", str(tmp_path)]
    text, figures = (CliRunner().invoke(main, [*words, *more]).stdout for more in ([], ["--json"]))
    loop = next(loop for loop in json.loads(figures)["inner_loops"] if loop["weights"] == "int8 head")
    assert f"int8 head: {loop['cycles']:,} in 1 loop; memory allows {loop['allowed_cycles']:,}" in text
    assert all("inner_loops" not in file.read_text() for file in tmp_path.glob("*.json"))


@pytest.mark.full
@pytest.mark.parametrize("name", [target.name for target in bundled_targets() if target.derived_costs])
def test_derived_costs_are_not_stale(name):
    """They need compiling only if their sources have changed."""
    target = load_target(name)
    if costs.digest(target) not in (TARGETS / f"{name}.yaml").read_text():
        require_compiler(name)
        stated, way_out = dict(target.derived_costs), f"run `python -m tools.costs {name} --write`"
        assert dict(costs.derive(target)) == pytest.approx(stated, rel=0.1, abs=5), way_out
