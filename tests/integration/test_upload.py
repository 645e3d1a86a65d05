"""Loading weights into ranks: what each gets, what is read for it, and by which threads."""

import threading
from collections import Counter

import numpy as np
import pytest
from quantised_checkpoints import quantised_values

import kogen
from kogen.checkpoint.shards import Entry
from kogen.compiler.parallelism import Parallelism
from kogen.compiler.scheduling import plan_single
from kogen.compiler.spec import BuildSpec
from kogen.models.source import open_model
from kogen.runtime import upload
from kogen.runtime.packing import DeviceWeights, placements
from kogen.target.loading import load_target

_BASE = 256


class Memory:
    """As much of a device as weights need."""

    def __init__(self):
        self.uploaded = 0

    def allocate(self, size):
        self.data = np.zeros(_BASE + size, np.uint8)
        return _BASE

    def upload(self, address, data):
        self.data[address : address + data.nbytes] = np.ascontiguousarray(data).view(np.uint8).reshape(-1)
        self.uploaded += data.nbytes

    def download(self, address, into):
        into[:] = self.data[address : address + into.nbytes]


def ranks_of(folder, tp, quantised=None):
    model = open_model(folder, None, weights=True, quantised=quantised)
    schedule = plan_single(
        BuildSpec(folder, load_target("h200"), tuned=False, parallel=Parallelism(tp)), model
    ).schedule
    ranks = [DeviceWeights(Memory(), schedule, rank=rank) for rank in range(tp)]
    return model.files, schedule, ranks


@pytest.mark.parametrize(
    ("case", "twin", "quantised"),
    [("fp8-channels", 0, None), ("fp8-blocks", 0, None), ("mxfp4", 0, None), ("v3-fp8", 0, None), ("mxfp4", 1, "fp8")],
)
def test_each_rank_gets_its_shards_and_no_byte_is_read_to_be_dropped(
    tiny_quantised, monkeypatch, case, twin, quantised
):
    files, schedule, ranks = ranks_of(tiny_quantised(case)[twin], 8, quantised)
    reads, read, sizes = [], Entry.read, []

    def counted(entry, *place, **more):
        found = read(entry, *place, **more)
        reads.append((entry, found.size))
        return found

    with monkeypatch.context() as patch:
        patch.setattr(Entry, "read", counted)
        patch.setattr(upload, "_PIECE_BYTES", 16 << 10)
        upload.upload_weights(files, ranks, sizes.append)
    assert sum(sizes) == sum(rank.device.uploaded for rank in ranks) == 8 * sum(p.size for p in placements(schedule))

    matrices = [weight for weight in ranks[0].placed if weight.role == "matrix"]
    wanted = Counter()
    for weight in matrices:
        for rank in ranks[::7]:
            own = weight.on(rank.rank)
            expected = quantised_values(files, own) if own.encoding else files.read(own)
            np.testing.assert_allclose(rank.read(weight).astype("f4"), expected.astype("f4"), 2**-8)
        stored = files.stored(weight)
        # Rows that ranks share, whole or by columns, are read once for all of them.
        rows = weight.rows * (8 if weight.row_share else 1)
        wanted[stored.entry] += rows * weight.all_columns // (2 if str(stored.encoding) == "mxfp4" else 1)
    found = Counter()
    for entry, size in reads:
        found[entry] += size
    assert not [entry.name for entry, size in wanted.items() if not 0 < found[entry] <= size]
    assert sum(found.values()) < sum(sizes)


def test_ranks_are_loaded_side_by_side(tiny):
    files, _, ranks = ranks_of(tiny("llama"), 2)
    meeting, met = threading.Barrier(2, timeout=30), []

    def first(address, data):
        met.append(0)
        if met.count(0) == 2:
            meeting.wait()

    def second(address, data):
        met.append(1)
        if met.count(1) == 1:
            meeting.wait()

    # The second rank's first upload ends only during a later one to the first rank.
    ranks[0].device.upload, ranks[1].device.upload = first, second
    upload.upload_weights(files, ranks, lambda size: None)
    assert not meeting.broken and met.count(0) == met.count(1) > 2


def test_an_error_stops_every_thread(tiny):
    files, schedule, ranks = ranks_of(tiny("qwen3-moe"), 2)

    def fail(address, data):
        raise kogen.DeviceError("the GPU is lost")

    ranks[1].device.upload = fail
    with pytest.raises(kogen.DeviceError, match="lost"):
        upload.upload_weights(files, ranks, lambda size: None)
    assert ranks[0].device.uploaded < schedule.weight_bytes / 2
    assert not any(thread.name.startswith("kogen-upload") for thread in threading.enumerate())
