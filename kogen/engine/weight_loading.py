"""Fetches the weights of a model and its drafter, and puts them on the devices."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import rich.console
import rich.progress

from kogen.ir.schedule import Schedule
from kogen.models.source import Model, Source
from kogen.runtime.memory import ModelMemory
from kogen.runtime.packing import DeviceWeights, placements
from kogen.runtime.upload import upload_weights

_log = logging.getLogger("kogen")


def fetch_models(
    model: Source, draft: Source | None, check: Callable[[Model, Model | None], None], progress: bool
) -> tuple[Model, Model | None]:
    """The model and its drafter, with their weights. If any must be downloaded, `check` first gets both without."""
    sources = [model, draft] if draft else [model]
    loaded = {source: source.load() for source in sources if not source.checkpoint.needs_download}
    if len(loaded) < len(sources):
        with _notes_hidden():
            known = [loaded.get(source) or source.describe() for source in sources]
            check(known[0], known[1] if draft else known[0].mtp)
    opened = [loaded.get(source) or source.load(progress) for source in sources]
    return opened[0], opened[1] if draft else opened[0].mtp


@contextmanager
def _notes_hidden() -> Iterator[None]:
    """For work on this thread that is done again later, and would give each note twice."""
    thread = threading.get_ident()

    def from_another(record: logging.LogRecord) -> bool:
        return record.thread != thread

    _log.addFilter(from_another)
    try:
        yield
    finally:
        _log.removeFilter(from_another)


def load_weights(memory: ModelMemory, largest: Schedule, models: Sequence[Model], progress: bool) -> None:
    size = len(memory.ranks) * sum(placed.size for schedule in largest.models for placed in placements(schedule))
    with _bar("Loading weights", size, progress) as advance:
        for model, schedule, made in zip(models, largest.models, ("replies", "drafts"), strict=False):
            ranks = [DeviceWeights(rank.device, schedule, rank.weights.address, rank.number) for rank in memory.ranks]
            if model.files:
                upload_weights(model.files, ranks, advance)
                continue
            _log.warning("%s has no checkpoint, so its weights are random and its %s mean nothing", model.name, made)
            for rank in ranks:
                rank.randomise(advance)
        memory.stop()


@contextmanager
def _bar(title: str, total: int, shown: bool) -> Iterator[Callable[[int], None]]:
    console = rich.console.Console(stderr=True)
    columns = ("{task.description}", rich.progress.BarColumn(), rich.progress.DownloadColumn())
    with rich.progress.Progress(
        *columns, console=console, transient=True, disable=not (shown and console.is_terminal)
    ) as bar:
        task = bar.add_task(title, total=total)
        yield lambda size: bar.advance(task, size)
