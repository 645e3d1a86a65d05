"""What every encoding must do, and that the code around the encodings knows none by name."""

import ast
import pickle
import re
from pathlib import Path

import numpy as np
import pytest

import kogen
from kogen.encodings import ENCODINGS
from kogen.encodings.nvfp4 import NVFP4, two_scales
from kogen.ir.encoding import Encoding, QuantisedMatrix, RandomFill, ScaledEncoding
from kogen.ir.geometry import QUAD, TILE_ROWS, tile_bytes
from kogen.render.sources import macros_of
from kogen.resources import TEMPLATES
from kogen.runtime.layouts import Layout
from kogen.target.isa import BLACKWELL, GFX942, GFX950, SM80


class ZeroPoints(ScaledEncoding):
    """Unlike the built-in ones, it has a record for a scale and keeps 4-bit codes in their stored order."""

    name = device_type = template = "zero_points"
    bits = 4
    column_multiple = group_columns = 32
    bundle_pieces = 1
    scale_type = np.dtype([("scale", "f2"), ("zero", "u2")])
    bytes_per_weight = 1 / 2 + 4 / 32
    quantiser = None

    def bit_places(self, fragment):
        return [range(first, first + 4) for first in range(0, 32, 4)]

    def scale_columns(self, columns):
        return 32

    def for_block(self, block):
        return self

    def dequantise(self, codes, scales):
        return (codes.astype(np.float32) - scales["zero"] % 16) * scales["scale"]

    def zero_bytes(self, scales):
        return (scales["zero"] % 16).astype(np.uint8) * 0x11

    def bundle_groups(self, piece_columns):
        return piece_columns // 32

    def pack_scales(self, matrix, bundles, piece_columns):
        return matrix.scales

    def unpack_scales(self, scales, piece_columns):
        return scales

    def order_scales(self, scales):
        return scales

    def random_fill(self, deviation):
        return RandomFill(15, 0, 0)

    def decode_cycles(self, costs):
        return 0

    def checked_row_bytes(self, pieces, piece_columns):
        return pieces * piece_columns * 20 // 32


every_encoding = pytest.mark.parametrize("encoding", [*ENCODINGS, ZeroPoints()], ids=str)
every_vendor = pytest.mark.parametrize("isa", [SM80, GFX942], ids=lambda isa: isa.vendor)


def random_matrix(random, encoding, rows, columns):
    """No byte of a code or a scale is one that a format takes for NaN."""
    group = encoding.scale_columns(columns)
    codes = random.integers(256, size=(rows, columns * encoding.bits // 8), dtype=np.uint8)
    codes[codes & 0x7F == 0x7F] = 0
    scales = random.integers(40, 90, (rows, -(-columns // group) * encoding.scale_type.itemsize), np.uint8)
    if encoding == NVFP4:
        tensors = random.random((rows, 1), np.float32)
        return QuantisedMatrix(encoding, codes, two_scales(scales, tensors), group)
    return QuantisedMatrix(encoding, codes, scales.view(encoding.scale_type), group)


@pytest.mark.parametrize("isa", [SM80, GFX942, GFX950], ids=lambda isa: isa.described)
@every_encoding
@pytest.mark.parametrize("rows", [1, TILE_ROWS, TILE_ROWS + 1])
def test_packing_can_be_undone(isa, encoding, rows):
    random, layout, lanes = np.random.default_rng(rows), Layout(isa.fragment), isa.lanes
    for columns in (32, 4 * lanes - 32, 4 * lanes, 4 * lanes + 32, 16 * lanes, 36 * lanes + 32):
        matrix = random_matrix(random, encoding, rows, columns)
        tiles = layout.pack_quantised(matrix)
        assert tiles.shape == (-(-rows // TILE_ROWS), tile_bytes(columns, lanes, encoding))
        found = layout.unpack_quantised(tiles, encoding).values()
        assert np.isfinite(found).all() and found.any()
        np.testing.assert_array_equal(found[:rows, :columns], matrix.values())
        assert not found[rows:].any() and not found[:, columns:].any()


@every_vendor
@every_encoding
def test_the_three_accounts_of_its_size_agree(isa, encoding):
    piece = QUAD * isa.lanes
    for pieces in range(1, 10):
        assert tile_bytes(pieces * piece, isa.lanes, encoding) == TILE_ROWS * encoding.checked_row_bytes(pieces, piece)
    packed = encoding.checked_row_bytes(64, piece) / (64 * piece)
    assert encoding.bits / 8 <= encoding.bytes_per_weight <= packed < encoding.bytes_per_weight * 1.04


@every_encoding
def test_a_word_has_one_place_for_each_bit_and_a_copy_is_equal(encoding):
    for places in (encoding.bit_places(isa.fragment) for isa in (SM80, BLACKWELL, GFX942)):
        assert sorted(bit for bits in places for bit in bits) == list(range(32))
        assert {len(bits) for bits in places} == {encoding.bits}
    assert pickle.loads(pickle.dumps(encoding)) == encoding


@pytest.mark.parametrize("encoding", ENCODINGS, ids=str)
def test_its_template_has_all_of_its_device_code(encoding):
    macros = macros_of(encoding.template)
    assert re.search(rf"(struct|using) {encoding.device_type}\b", macros.device_type(SM80.on_card))
    assert "struct PiecePart<" in macros.decode()
    assert all(f" {name}(" in macros.prefill() for name in ("step_scale", "decoded", "with_gain"))
    shared = (file for folder in ("library", "ops", "prefill") for file in (TEMPLATES / folder).rglob("*.j2"))
    assert not [file.name for file in shared if re.search(rf"\b{encoding.device_type}\b", file.read_text())]


def test_no_member_has_a_default():
    assert {name for name in vars(Encoding) if not name.startswith("_")} == Encoding.__abstractmethods__


def test_only_an_encodings_own_file_names_it():
    root, names = Path(kogen.__file__).parent, {encoding.name for encoding in ENCODINGS}
    allowed = (root / "encodings", root / "models" / "shapes.py")  # The shapes are copies of published settings.
    found = [
        f"{file.relative_to(root)}:{node.lineno}"
        for file in root.rglob("*.py")
        if not any(map(file.is_relative_to, allowed))
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Constant) and node.value in names
    ]
    assert not found
