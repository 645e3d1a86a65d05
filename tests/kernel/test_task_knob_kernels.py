"""A kernel in which single tasks have knobs of their own."""

import numpy as np

import kogen


def test_the_knobs_of_single_tasks_change_no_bit(tiny, device):
    knobs = {"down_proj.held_stages": 0, "o_proj.exchange": "counter", "gate_up.poll_delay_cycles": 40}
    found = []
    for given in ({}, knobs):
        with kogen.load(tiny("llama"), device=device, knobs=given) as engine:
            found.append(engine.logits(list(range(12))))
    assert np.isfinite(found[0]).all()
    np.testing.assert_array_equal(*found)
