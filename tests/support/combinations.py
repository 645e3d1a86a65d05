"""Runs a test's cases on every `machine`, and leaves most cases to `make test-full`."""

import itertools

import pytest

MACHINES = ("h200", "mi300x", "gpu")
NEWER = ("b200", "rtx5090", "mi355x")  # Only some tests run on these too.


def on_machines(names, cases, quick=(), machines=MACHINES):
    """Each case is a tuple with a value for each of `names`. Those in `quick` start with their machine."""
    every = [(machine, *case) for case in cases for machine in machines]
    assert all(values in every for values in quick)

    def marks(values):
        return [pytest.mark.gpu] * (values[0] == "gpu") + [pytest.mark.full] * (values not in quick)

    marked = [pytest.param(*values, marks=marks(values)) for values in every]
    return pytest.mark.parametrize(["machine", *names], marked, indirect=["machine"])


def in_turn(every, values):
    """Gives each case the next of `values`, where a test needs each case and each value but not each pair."""
    return list(zip(every, itertools.cycle(values)))


def quick_on(machine):
    """Runs a test on every `machine`. The other simulated one is `full`. It goes below the test's other parameters."""
    marks = dict.fromkeys(MACHINES, pytest.mark.full) | {machine: (), "gpu": pytest.mark.gpu}
    assert machine in MACHINES
    return pytest.mark.parametrize(
        "machine", [pytest.param(name, marks=marks[name]) for name in MACHINES], indirect=True
    )


def cases(every, quick, others=pytest.mark.full):
    """Parameters that have the mark `others` unless they are in `quick`. A tuple has the values of several names."""
    assert all(case in every for case in quick)
    return [
        pytest.param(*(case if isinstance(case, tuple) else [case]), marks=() if case in quick else others)
        for case in every
    ]
