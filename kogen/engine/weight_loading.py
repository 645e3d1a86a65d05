"""Fetches the weights of a model and its drafter, and puts them on the devices."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Sequence
from functools import partial

from kogen.io.notes import filtering_notes
from kogen.io.progress import byte_progress
from kogen.ir.schedule import Schedule
from kogen.models.draft_source import DraftSource, paired
from kogen.models.source import Model, Source
from kogen.runtime.memory import ModelMemory
from kogen.runtime.packing import DeviceWeights, placements
from kogen.runtime.upload import upload_weights

_log = logging.getLogger("kogen")


def fetch_models(
    model: Source,
    draft: DraftSource | None,
    check: Callable[[Model, Model | None], None],
    progress: bool,
    as_described: bool,
) -> tuple[Model, Model | None]:
    """The model and its drafter, with their weights. If any must be downloaded, `check` first gets both without.

    With `as_described`, the drafter keeps the graph that a build gives it.
    """
    opened = None if model.checkpoint.needs_download else model.load()
    if draft and not draft.checkpoint.needs_download:
        draft.fetch()
    if not opened or (draft and draft.checkpoint.needs_download):
        thread = threading.get_ident()
        with filtering_notes(lambda note: note.thread != thread):  # The load gives these notes again.
            known = opened or model.describe()
            check(*paired(known, draft.describe(known) if draft else None))
    if draft:  # It is the smaller download.
        draft.fetch(progress)
    opened = opened or model.load(progress)
    return paired(opened, draft.load(opened, as_described) if draft else None)


def load_weights(memory: ModelMemory, largest: Schedule, models: Sequence[Model], progress: bool) -> None:
    size = len(memory.ranks) * sum(placed.size for schedule in largest.models for placed in placements(schedule))
    with byte_progress(progress) as bar:
        advance = partial(bar.advance, bar.add_task("Loading weights", total=size))
        for model, schedule, made in zip(models, largest.models, ("replies", "drafts"), strict=False):
            ranks = [DeviceWeights(rank.device, schedule, rank.weights.address, rank.number) for rank in memory.ranks]
            if model.files:
                upload_weights(model.files, ranks, advance)
                continue
            _log.warning("%s has no checkpoint, so its weights are random and its %s mean nothing", model.name, made)
            for rank in ranks:
                rank.randomise(advance)
        memory.stop()
