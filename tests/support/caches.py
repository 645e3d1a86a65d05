"""Reads keys and values back from an engine."""

import numpy as np

from kogen.ir.geometry import PAGE_TOKENS, TILE_ROWS
from kogen.ops.attention.task import AttentionTask


def layer_words(runner, slot, paging, length):
    """What the last rank holds of a state: [layer, page, word]."""
    last, table = runner.memory.ranks[-1], runner.memory.tables[slot]
    words = np.empty((paging.layers, -(-length // PAGE_TOKENS), paging.layer_bytes // 2), np.uint16)
    with runner.alone():
        for layer, windowed in enumerate(paging.windowed):
            kind, first = ("window", paging.window_offset) if windowed else ("full", paging.offset)
            offset = first + paging.windowed[:layer].count(windowed) * paging.layer_bytes
            for number, into in enumerate(words[layer]):
                last.device.download(table.pages[kind][number].addresses[-1] + offset, into)
    return words


def cached_bits(engine, tokens):
    """What the last rank holds for `tokens`: for each layer and KV head, [key or value, position, dim]."""
    runner = engine._runner
    schedule = runner.resident.schedule
    slot = next(slot for slot in runner.launches.slots if slot.tokens[: len(tokens)] == tokens)
    lanes = schedule.grid.lanes
    pages, parts = -(-len(tokens) // PAGE_TOKENS) * PAGE_TOKENS // lanes, lanes // TILE_ROWS
    rows, places = np.transpose(schedule.target.isa.fragment.places())
    dots, found = TILE_ROWS // parts, []
    for routine, task in schedule.tasks():
        if not isinstance(task, AttentionTask):
            continue
        units = len(routine.regions) * task.units
        words = layer_words(runner, slot.number, task.paging, len(tokens))
        words = words.reshape(*words.shape[:2], task.units, -1).swapaxes(1, 2)
        fragments = words.reshape(units, pages, 2, -1, lanes, 8)[..., np.lexsort((places, rows)), :]
        keys = fragments[:, :, 0].reshape(units, pages, -1, parts, parts, dots, lanes).transpose(0, 1, 4, 3, 5, 2, 6)
        values = fragments[:, :, 1].reshape(units, pages, -1, lanes).transpose(0, 1, 3, 2)
        if schedule.target.isa.has_warpgroups:
            plain = words.reshape(units, pages, 2, -1, parts, 8)
            row = np.arange(plain.shape[3])[:, None]
            plain = plain[:, :, :, row, np.arange(parts) ^ row % 8 // 2]
            keys = plain[:, :, 0].reshape(units, pages, parts, -1, 8, lanes).transpose(0, 1, 2, 4, 3, 5)
            values = plain[:, :, 1].reshape(units, pages, -1, lanes).transpose(0, 1, 3, 2)
        both = np.stack([x.reshape(units, pages * lanes, -1) for x in (keys, values)], axis=1)
        found += list(both[:, :, : len(tokens), : task.head_dim])
    return found


def assert_same_cache(engine, other, tokens):
    for ours, theirs in zip(cached_bits(engine, tokens), cached_bits(other, tokens), strict=True):
        assert (ours & 0x7FFF < 0x7F80).all() and ours.any()
        np.testing.assert_array_equal(ours, theirs)
