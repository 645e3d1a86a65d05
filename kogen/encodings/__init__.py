"""The quantised weight formats, one file each.

A file has the format's `ScaledEncoding` (ir/encoding.py), which says how the device holds it, and its `StoredFormat`
(checkpoint/stored.py), which says how checkpoints hold it. A new one is added to the two lists below. The lossless
encoding has no scales, and no checkpoint holds it.
"""

from kogen.checkpoint.stored import StoredFormat
from kogen.encodings.fp8 import FP8, FP8_BLOCKS, Fp8Format
from kogen.encodings.int4 import INT4_ENCODINGS
from kogen.encodings.int4_formats import Int4Format
from kogen.encodings.lossless import LOSSLESS
from kogen.encodings.mxfp4 import MXFP4, Mxfp4Format
from kogen.encodings.nvfp4 import NVFP4
from kogen.encodings.nvfp4_stored import Nvfp4Format
from kogen.ir.encoding import ScaledEncoding

ENCODINGS: tuple[ScaledEncoding, ...] = (FP8, FP8_BLOCKS, MXFP4, NVFP4, *INT4_ENCODINGS)
# The first that finds a matrix reads it.
FORMATS: tuple[StoredFormat, ...] = (Fp8Format(), Nvfp4Format(), Mxfp4Format(), Int4Format())
QUANTISERS = {encoding.name: encoding for encoding in ENCODINGS if encoding.quantiser}
AT_LOAD = (*QUANTISERS, LOSSLESS.name)  # The choices of `--weights`.
