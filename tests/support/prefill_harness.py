"""Runs prefill and the decode kernel by hand, on one KV cache."""

from contextlib import closing, contextmanager

import ml_dtypes
import numpy as np
from builds import with_fault
from runners import open_runner

import kogen
from kogen.bench.accuracy import judge, relative_error, transformers_logits
from kogen.render.prefill import render_prefill
from kogen.runtime.launcher import Order
from kogen.runtime.prefill import Prefiller
from kogen.schedule.prefill import plan_prefill
from kogen.toolchain.kernels import compile_prefill

FOLLOWING = 12  # Tokens after the prompt, whose logits are judged.
UNWRITTEN = 0xFFFF  # NaN.
# Prefill and decode round at the same places, but sum in other orders. bf16 keeps 8 bits.
CACHE_ERROR = 2**-7


def decode(runner, ids, start):
    """The decode kernel's logits for `ids[start:]`, on a cache that holds the positions below `start`."""
    resident = runner.resident
    logits = np.empty((len(ids) - start, resident.schedule.vocabulary), np.float32)
    address = resident.device.allocate(logits.nbytes)
    resident.start(Order(ids, start, len(ids)), [address])
    resident.outcome()
    resident.device.download(address, logits)
    resident.device.free(address)
    return logits


class Harness:
    """A loaded model with prefill beside it."""

    def __init__(self, runner, chunk, fault):
        self.runner, self.device, schedule = runner, runner.resident.device, runner.resident.schedule
        self.plan = plan_prefill(schedule, chunk)
        source = render_prefill(self.plan, self.device.prelude, "a test")
        if fault:
            source = with_fault(source, *fault)
        if self.device.prelude == "sim":
            binary = self.device.compile(source, schedule.target.architecture)
        else:
            binary = compile_prefill(source, self.plan).code
        self.prefiller = Prefiller(runner.memory, self.plan, binary)
        runner.memory.map_pages(0, 0, runner.memory.context)
        self.extents = runner.memory.extents(0, runner.memory.ranks[0])
        self.forget()

    def forget(self):
        for address, size in self.extents:
            self.device.upload(address, np.full(size // 2, UNWRITTEN, "u2"))

    def cache(self):
        pages = [np.empty(size // 2, np.uint16) for _, size in self.extents]
        for (address, _), bits in zip(self.extents, pages, strict=True):
            self.device.download(address, bits)
        return np.concatenate(pages)

    def read(self, ids, start=0):
        for first in range(start, len(ids), self.plan.chunk):
            self.prefiller.read(ids[first : first + self.plan.chunk], first)

    def accuracy(self, folder, ids, start=0):
        """Prefill reads from `start`, and the decode kernel the last few tokens."""
        self.read(ids[:-FOLLOWING], start)
        logits = decode(self.runner, ids, len(ids) - FOLLOWING)
        return judge(logits, *(part[-FOLLOWING:] for part in transformers_logits(folder, ids)))

    def assert_cache_like_decodes(self, ids):
        self.forget()
        decode(self.runner, ids, 0)
        expected = self.cache()
        self.forget()
        self.read(ids)
        found, written = self.cache(), expected != UNWRITTEN
        np.testing.assert_array_equal(found != UNWRITTEN, written)
        values = (bits[written].view(ml_dtypes.bfloat16).astype(np.float32) for bits in (found, expected))
        assert (error := relative_error(*values)) < CACHE_ERROR, error


@contextmanager
def load(model, device, target=None, chunk=256, context=320, fault=None, **options):
    _, runner, _ = open_runner(model, target, device, context=context, simulation=kogen.Simulation(seed=1), **options)
    with closing(runner):
        yield Harness(runner, chunk, fault)


def assert_cuts_change_no_bit(harness, ids, cuts):
    harness.forget()
    harness.read(ids)
    whole = harness.cache()
    harness.forget()
    for start, end in zip((0, *cuts), (*cuts, len(ids)), strict=True):
        harness.read(ids[:end], start)
    np.testing.assert_array_equal(harness.cache(), whole)
