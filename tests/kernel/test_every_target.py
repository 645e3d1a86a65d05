"""Every bundled shape on every bundled target, on the fewest cards that hold it."""

from functools import cache

import pytest
from builds import require_compiler

import kogen
from kogen.compiler.spec import BuildSpec
from kogen.models.shapes import SHAPES
from kogen.plan.forecast import forecast
from kogen.target.loading import bundled_targets


@cache
def fewest_cards(shape, target):
    """None if no number holds it. Planning a large shape takes many seconds."""
    plan = forecast(BuildSpec.of(shape, target=target), position=0, tokens=1)
    return plan.fewest_gpus or (plan.parallel.tp if plan.fit.fits else None)


@pytest.mark.full
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("prefill", [False, True], ids=["decode", "prefill"])
@pytest.mark.parametrize("target", [target.name for target in bundled_targets()])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_shape_that_fits_builds_without_spills(shape, target, prefill, caplog):
    if not (tp := fewest_cards(shape, target)):
        pytest.skip("no number of these cards holds it")
    require_compiler(target)
    built = kogen.build(shape, target, tp=tp, prefill=prefill)
    assert (built.resources.spill_bytes, built.resources.stack_bytes) == (0, 0)
    if target == "mi300x" and not prefill:
        assert "the default knobs spill" not in caplog.text
        assert {loop.scalar_spills for loop in built.inner_loops} == {0}
