"""`kogen tune` on the simulator, with a scripted clock. A candidate's poll delay selects its time and its fault."""

import os
from dataclasses import replace
from pathlib import Path

from builds import with_fault

from kogen.cli import main, tuning
from kogen.render.kernel import render_kernel
from kogen.runtime.gpu import DRAIN_S
from kogen.runtime.simulator import SimulatedDevice, Simulation
from kogen.target.loading import load_target
from kogen.tune.space import Axis
from kogen.tune.workload import plan_workload

SMS = 4
GOOD, FAIR, SLOW, LEVEL, UNCOMPILABLE, CRASHING, HANGING, STARVING, WRONG, WRONG_LATE, NAN, FLAKY = range(1, 13)
DEFAULT_US = 100.0
SPEED = {GOOD: 0.9, FAIR: 0.95, SLOW: 1.2, LEVEL: 0.999, FLAKY: 0.6}
_ENTRY, _SCALE = r"KERNEL\(generate.*\{", r"Task::kScale \* kLog2E"
FAULTS = {
    UNCOMPILABLE: (_ENTRY, r"\g<0> no such statement;"),
    CRASHING: (_ENTRY, r"\g<0> __builtin_trap();"),
    HANGING: (_ENTRY, r'\g<0> for (;;) asm volatile("");'),
    STARVING: (r"!has_weights\(b\)", r"\g<0> || b.index == 1"),
    WRONG: (_SCALE, r"\g<0> * 1.01f"),
    WRONG_LATE: (_SCALE, r"\g<0> * (b.position >= 256 ? 1.1f : 1.0f)"),
    NAN: (_SCALE, r"\g<0> * as_float(0x7fc00000u)"),
}


def target():
    return load_target("h200").with_sms(SMS)


class SimulatedHarness:
    """`pace` is this card's time against that of another. Each worker leaves its process id in `folder`."""

    name = "simulator"
    timeout_s = 0.5

    def __init__(self, folder, pace=1.0):
        self.folder, self.pace, self.flaky_replies = Path(folder), pace, 0

    def compile(self, schedule):
        source = render_kernel(schedule, "sim", "kogen tune")
        if fault := FAULTS.get(schedule.stream.poll_delay_cycles):
            source = with_fault(source, *fault)
        return SimulatedDevice(target(), Simulation()).compile(source, "")

    def open(self):
        (self.folder / f"worker-{os.getpid()}").touch()
        return SimulatedDevice(target(), Simulation())

    def seconds(self, runs, orders):
        resident, order = runs.launcher, orders[0]
        runs.start(orders)
        resident.device.wait(DRAIN_S)
        delay = resident.schedule.stream.poll_delay_cycles
        self.flaky_replies += delay == FLAKY
        if self.flaky_replies > 6:  # In the third round of the finals.
            os.abort()
        share = 0.5 if delay in FAULTS else SPEED.get(delay, 1.0)
        return (order.limit - len(order.tokens)) * DEFAULT_US * 1e-6 * share * self.pace


def short_workload(graph, default, position):
    """Without a position beyond 250, it reaches no edge of a span."""
    whole = plan_workload(graph, default, position)
    return replace(whole, tokens=4, windows=tuple(window for window in whole.windows if window.start < position + 8))


def arrange(set_attribute, harness, **values):
    space = {name: Axis((None, *listed), ordered=True) for name, listed in values.items()}
    set_attribute(tuning, "_choose_harness", lambda device, name: (harness, target()))
    set_attribute(tuning, "derive_space", lambda workload: space)
    set_attribute(tuning, "plan_workload", short_workload)


def run_alone(pace, delays):
    """The command, in a process of its own."""
    arrange(setattr, SimulatedHarness(Path.cwd(), pace), poll_delay_cycles=delays)
    main()
