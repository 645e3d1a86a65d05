"""Chooses what a load runs on: GPUs or the simulator, and the target that describes them."""

from __future__ import annotations

from collections.abc import Sequence

from kogen.compiler.spec import BuildSpec
from kogen.engine.load_options import LoadOptions
from kogen.ir.knobs import read_knobs
from kogen.models.source import Model
from kogen.runtime.cards import choose_card
from kogen.runtime.device import Device
from kogen.runtime.peers import choose_cards, open_devices
from kogen.runtime.simulator import SCALED_DOWN_SMS, simulate_gpus
from kogen.target.card import target_on
from kogen.target.loading import DEFAULT_TARGET, load_target
from kogen.target.schema import Target


class Hardware:
    """It takes no device memory until `open`. `card` is the first GPU, or None for the simulator."""

    def __init__(self, spec: BuildSpec, options: LoadOptions) -> None:
        self._spec, self._simulation = spec, options.simulation
        self.card = choose_card(options.device, spec.target.vendor if spec.target else None)
        self._cards = choose_cards(self.card, spec.parallel.gpus) if self.card else []
        self._card_target = target_on(self.card, spec.target) if self.card else None

    def target_for(self, model: Model) -> Target:
        """The simulator runs a few of the target's blocks, unless it is asked for all or the source is a folder's."""
        if self._card_target:
            return self._card_target
        target = self._spec.target or load_target(DEFAULT_TARGET)
        if self._simulation.full_grid or self._spec.edited:
            return target
        hosted = self._spec.parallel.hosted(model.graph.model_lanes)
        sms = hosted * (read_knobs(self._spec.knobs).blocks or max(2, SCALED_DOWN_SMS // hosted))
        return target.with_sms(min(target.compute.sms, sms))

    def open(self, target: Target) -> Sequence[Device]:
        if self.card:
            return open_devices(self._cards)
        return simulate_gpus(target, self._simulation, self._spec.parallel.gpus)
