"""The lossless form gives back every bit, whatever the weights."""

import ml_dtypes
import numpy as np
import pytest
from awkward_weights import KINDS, awkward

from kogen.encodings.lossless import LOSSLESS, compress, expand, overflow_offsets
from kogen.ir.geometry import QUAD, TILE_ROWS, tile_bytes
from kogen.target.isa import GFX942, SM80

every_vendor = pytest.mark.parametrize("isa", [SM80, GFX942], ids=lambda isa: isa.vendor)


def round_trip(matrix, isa):
    found, (rows, columns) = compress(matrix, isa.fragment), matrix.shape
    tiles = found.tiles(-4096)
    assert tiles.shape == (-(-rows // TILE_ROWS), tile_bytes(columns, isa.lanes, LOSSLESS))
    assert overflow_offsets(tiles, isa.lanes) == [16 * isa.lanes * n - 4096 for n in range(len(found.overflow))]
    back = expand(tiles, found.overflow, isa.fragment).view(np.uint16)
    np.testing.assert_array_equal(back[:rows, :columns], matrix.view(np.uint16))
    assert not back[rows:].any()
    return found


@every_vendor
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(1, 256), (8, 64), (17, 704)], ids=str)
def test_every_weight_comes_back(isa, kind, shape):
    round_trip(awkward(kind, *shape), isa)


@every_vendor
@pytest.mark.parametrize("shuffled", [False, True])
def test_every_bit_pattern_comes_back(isa, shuffled):
    every = np.arange(1 << 16, dtype=np.uint16)
    every = np.random.default_rng(0).permutation(every) if shuffled else every
    round_trip(every.reshape(-1, 512).view(ml_dtypes.bfloat16), isa)


@every_vendor
@pytest.mark.parametrize("step", [1, 37])
def test_a_piece_overflows_at_one_escape_more_than_it_lists(isa, step):
    listed = (isa.lanes - TILE_ROWS) // 2
    for escapes in (listed, listed + 1):
        matrix = np.ones((TILE_ROWS, QUAD * isa.lanes), ml_dtypes.bfloat16)
        matrix.reshape(-1)[: escapes * step : step] = 0
        found = round_trip(matrix, isa)
        assert (found.escapes, len(found.overflow)) == (escapes, escapes > listed)


@every_vendor
@pytest.mark.parametrize("kind", ["ordinary", "dead rows", "dead column", "padding"])
def test_what_trained_models_have_does_not_overflow(isa, kind):
    matrix = awkward("ordinary", 9, 320) if kind == "padding" else awkward(kind, 64, 1024)
    assert not compress(matrix, isa.fragment).overflow.size


@every_vendor
def test_the_three_accounts_of_its_size_agree(isa):
    piece = QUAD * isa.lanes
    size = tile_bytes(3 * piece, isa.lanes, LOSSLESS) / TILE_ROWS
    assert size == LOSSLESS.checked_row_bytes(3, piece) == 3 * piece * LOSSLESS.bytes_per_weight
