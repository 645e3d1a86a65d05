"""Runs a test's cases on every `machine`, and leaves most cases to `make test-full`."""

import pytest

MACHINES = ("h200", "mi300x", "gpu")


def on_machines(names, cases, quick=(), machines=MACHINES):
    """Each case is a tuple with a value for each of `names`. Those in `quick` start with their machine."""
    every = [(machine, *case) for case in cases for machine in machines]
    assert all(values in every for values in quick)

    def marks(values):
        return [pytest.mark.gpu] * (values[0] == "gpu") + [pytest.mark.full] * (values not in quick)

    marked = [pytest.param(*values, marks=marks(values)) for values in every]
    return pytest.mark.parametrize(["machine", *names], marked, indirect=["machine"])


def cases(names, quick):
    """Parameters that are `full` unless they are in `quick`, on a GPU too."""
    return [pytest.param(name, marks=() if name in quick else pytest.mark.full) for name in names]
