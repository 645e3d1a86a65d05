"""The tensors in a checkpoint's safetensors files."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import pydantic
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from kogen.checkpoint.names import is_of_other_part
from kogen.errors import CheckpointError
from kogen.io.documents import read_json
from kogen.io.text_files import MAX_TABLE_BYTES, check_not_pointer, read_text, spell_bytes

FLOATS: dict[str, Any] = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32}
INTEGERS = ("I32", "I64")
_TYPES = {**FLOATS, "I32": np.int32, "I64": np.int64, "F8_E8M0": ml_dtypes.float8_e8m0fnu}
_TYPES |= dict.fromkeys(("F8_E4M3", "U8", "I8"), np.uint8)
_LENGTH_BYTES = 8
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
MAX_SHARDS, MAX_TENSORS, MAX_HEADER_BYTES = 4096, 500_000, 32 << 20


class _Index(pydantic.BaseModel):
    weight_map: dict[str, str]


@dataclass(frozen=True)
class Entry:
    name: str
    file: Path
    shape: tuple[int, ...]
    dtype: str
    offset: int

    def read(self, place: Any = slice(None), layer: tuple[int, ...] = (), transposed: bool = False) -> NDArray[Any]:
        """`place` indexes the tensor, or that `layer` of a stack. Only those elements are copied from the file.

        FP8 comes as bytes. The library's own reader cannot give NumPy any type of 8 bits.
        """
        # The file is mapped anew for each read: a mapping kept open would count the whole model as resident memory.
        try:
            mapped = np.memmap(str(self.file), _TYPES[self.dtype], "r", self.offset, self.shape or (1,))[layer]
            return np.array((mapped.T if transposed else mapped)[place])
        except (OSError, ValueError) as cause:
            raise CheckpointError(f"{self.file}: cannot read {self.name}: {cause}") from None


def find_weights(folder: Path, names: Sequence[str] = (SINGLE, INDEX)) -> Path | None:
    """The first of these that is there: a file of tensors, or an index of shards."""
    return next((folder / name for name in names if os.path.lexists(folder / name)), None)


def shard_names(file: Path) -> list[str]:
    """The files that an index lists for the text model. A file of tensors lists none."""
    return _text_shards(_read_index(file))


def _text_shards(homes: dict[str, str]) -> list[str]:
    return sorted({shard for name, shard in homes.items() if not is_of_other_part(name)} or set(homes.values()))


def is_inside(name: str) -> bool:
    """Whether it names one file in a checkpoint's folder, or below it."""
    return not re.search(r"[\x00-\x1f\ud800-\udfff\\]|^/|(^|/)\.\.(/|$)|(^|/)\.?$", name)


def read_entries(folder: Path, names: Sequence[str] = (SINGLE, INDEX)) -> dict[str, Entry]:
    """It checks every file's header and length. Of a tensor in several shards, the index says which copy counts."""
    if not (file := find_weights(folder, names)):
        raise _no_weights(folder, names)
    homes = _read_index(file)
    entries: dict[str, Entry] = {}
    for shard in _text_shards(homes) or [str(file.relative_to(folder))]:
        for entry in _header(folder / shard):
            if entry.name not in entries or homes.get(entry.name) == shard:
                entries[entry.name] = entry
        if len(entries) > MAX_TENSORS:
            raise CheckpointError(f"{folder}: the checkpoint has more than the limit of {MAX_TENSORS:,} tensors")
    return entries


def _read_index(path: Path) -> dict[str, str]:
    if path.suffix != ".json":
        return {}
    _count_index(path)
    document = read_json(path, CheckpointError, MAX_TABLE_BYTES)
    homes = document.parse(_Index).weight_map
    shards = {shard: name for name, shard in homes.items()}
    _check_count(path, "tensors", len(homes), MAX_TENSORS, least=1)
    _check_count(path, "shards", len(shards), MAX_SHARDS)
    for shard, name in shards.items():
        if not is_inside(shard):
            raise document.fault(("weight_map", name), f"{shard!r:.60} is not a file inside the checkpoint's folder")
    return homes


def _count_index(path: Path) -> None:
    """Parsing an index that is past a limit would take seconds, so its strings are counted first."""
    text = read_text(path, CheckpointError, MAX_TABLE_BYTES)
    listed = text.partition('"weight_map"')[2].partition("}")[0]
    _check_count(path, "tensors", listed.count('"') // 4, MAX_TENSORS)
    _check_count(path, "shards", len(set(listed.split('"')[3::4])), MAX_SHARDS)


def _check_count(path: Path, noun: str, found: int, most: int, least: int = 0) -> None:
    if not least <= found <= most:
        raise CheckpointError(f"{path}: weight_map: it lists {found:,} {noun}; kogen reads from 1 to {most:,}")


def _no_weights(folder: Path, names: Sequence[str]) -> CheckpointError:
    if pickles := sorted(file for suffix in PICKLES for file in folder.glob(f"*{suffix}")):
        return CheckpointError(
            f"{pickles[0]}: kogen does not unpickle weights, because a pickle can run code; "
            "convert the checkpoint to safetensors"
        )
    way_out = "for random weights, name the config.json instead of its folder" if SINGLE in names else "put it there"
    return CheckpointError(f"{folder}: no {' or '.join(names)}; {way_out}")


def _header(path: Path) -> list[Entry]:
    try:
        with path.open("rb") as raw:
            check_not_pointer(path, start := raw.read(64), CheckpointError)
            length = int.from_bytes(start[:_LENGTH_BYTES], "little")
            if MAX_HEADER_BYTES < length < path.stat().st_size:
                raise CheckpointError(
                    f"{path}: its header has {length:,} bytes, and the limit is {spell_bytes(MAX_HEADER_BYTES)}; "
                    "save the checkpoint in more shards"
                )
            with safe_open(path, framework="numpy"):
                raw.seek(_LENGTH_BYTES)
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
