"""Spreads a test's cases over the machines, and leaves most cases to `make test-full`."""

import itertools

import pytest

MACHINES = ("h200", "mi300x", "gpu")
SIMULATED = MACHINES[:2]
NEWER = ("b200", "rtx5090", "mi355x")  # Only some tests run on these too.
_TURNS = (["h200"], ["mi300x", "gpu"])  # So each case runs in the simulator, and in NVIDIA's source.
_DEVICES = {"h200": "sim", "mi300x": "sim-mi300x", "gpu": "gpu"}


def on_machines(names, cases=(), quick=(), machines=MACHINES, *, by_turns=(), also=(), fixture="machine"):
    """Each case is a tuple with a value for each of `names`.

    `cases` run on all of `machines`. Those in `by_turns` alternate between the vendors, which suits cases that differ
    in nothing that is a vendor's own. Those in `quick` and `also` start with a machine, and run there in any event.
    """
    every = [(machine, *case) for case in cases for machine in machines]
    every += [(machine, *case) for case, turn in in_turn(by_turns, _TURNS) for machine in turn]
    every += [values for values in (*quick, *also) if values not in every]

    def marked(machine, *case):
        marks = [pytest.mark.gpu] * (machine == "gpu") + [pytest.mark.full] * ((machine, *case) not in quick)
        return pytest.param(_DEVICES[machine] if fixture == "device" else machine, *case, marks=marks)

    return pytest.mark.parametrize([fixture, *names], [marked(*values) for values in every], indirect=[fixture])


def on_devices(*given, **options):
    """The same for a test that takes `device`."""
    return on_machines(*given, **options, fixture="device")


def with_ranks(every):
    """For `by_turns`: each case has one rank with one vendor and two with the other, and the next case the reverse."""
    return [(case, tp) for case, counts in in_turn(every, [(1, 2), (2, 1)]) for tp in counts]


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
