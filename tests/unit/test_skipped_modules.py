"""The patterns with which a quantised checkpoint names the modules that stay in 16 bits."""

import time

import pytest

from kogen.checkpoint.quantisation import Quantisation

NAME = "model.layers.11.mlp.experts.3.gate_proj.weight"


@pytest.mark.parametrize(
    ("pattern", "skipped"),
    [("re:.*gate_proj$", True), (r"re:model\.layers\.1", True), ("re:.*gate$", False), ("re:layers", False)],
)
def test_an_expression_matches_from_the_start_of_the_modules_name(pattern, skipped):
    assert Quantisation(None, ("re:lm_head", pattern)).skips(NAME) == skipped


def test_an_expression_that_would_backtrack_takes_no_time():
    began = time.process_time()
    assert not Quantisation(None, ("re:(.*.*)*z",)).skips(NAME)
    assert time.process_time() - began < 1


def test_a_plan_says_what_it_assumes_of_look_around(caplog):
    assert not Quantisation(None, (r"re:.*mlp\.(?!gate)",)).skips(NAME)
    assert "counted as quantised" in caplog.text
