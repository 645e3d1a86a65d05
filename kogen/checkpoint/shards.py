"""The tensors in a checkpoint's safetensors files."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import pydantic
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from kogen.documents import check_not_pointer, read_json
from kogen.errors import CheckpointError

FLOATS: dict[str, Any] = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32}
INTEGERS = ("I32", "I64")
_TYPES = {**FLOATS, "I32": np.int32, "I64": np.int64, "F8_E8M0": ml_dtypes.float8_e8m0fnu}
_TYPES |= dict.fromkeys(("F8_E4M3", "U8", "I8"), np.uint8)
_LENGTH_BYTES = 8


class _Index(pydantic.BaseModel):
    weight_map: dict[str, str]


@dataclass(frozen=True)
class Entry:
    name: str
    file: Path
    shape: tuple[int, ...]
    dtype: str
    offset: int

    def read(self, *place: int | slice) -> NDArray[Any]:
        """FP8 comes as bytes. The library's own reader cannot give NumPy any type of 8 bits."""
        # The file is mapped anew for each read: a mapping kept open would count the whole model as resident memory.
        try:
            return np.array(np.memmap(self.file, _TYPES[self.dtype], "r", self.offset, self.shape or (1,))[place])
        except (OSError, ValueError) as cause:
            raise CheckpointError(f"{self.file}: cannot read {self.name}: {cause}") from None


def read_entries(folder: Path) -> dict[str, Entry]:
    """It checks every file's header and length."""
    return {entry.name: entry for file in _shards(folder) for entry in _header(file)}


def _shards(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if index.exists():
        return [
            folder / name for name in sorted(set(read_json(index, CheckpointError).parse(_Index).weight_map.values()))
        ]
    pickles = sorted(file.name for pattern in ("*.bin", "*.pt", "*.pth") for file in folder.glob(pattern))
    if pickles:
        raise CheckpointError(
            f"{folder / pickles[0]}: kogen does not unpickle weights, because a pickle can run code; "
            "convert the checkpoint to safetensors"
        )
    raise CheckpointError(
        f"{folder}: no {single.name} or {index.name}; for random weights, name the config.json instead of its folder"
    )


def _header(path: Path) -> list[Entry]:
    try:
        with path.open("rb") as raw:
            check_not_pointer(path, raw.read(64), CheckpointError)
            with safe_open(path, framework="numpy"):
                raw.seek(0)
                length = int.from_bytes(raw.read(_LENGTH_BYTES), "little")
                tensors = json.loads(raw.read(length))
    except OSError as cause:
        raise CheckpointError(f"{path}: cannot read this shard ({cause.strerror}); download it again") from None
    except SafetensorError as cause:
        raise CheckpointError(f"{path}: truncated or damaged ({cause}); download it again") from None
    tensors.pop("__metadata__", None)
    return [
        Entry(name, path, tuple(found["shape"]), found["dtype"], _LENGTH_BYTES + length + found["data_offsets"][0])
        for name, found in tensors.items()
    ]
