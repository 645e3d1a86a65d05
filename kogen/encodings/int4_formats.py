"""The settings of AWQ, GPTQ and compressed-tensors checkpoints in int4. int4_stored.py reads their tensors."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import BaseModel, Field, PositiveInt

from kogen.checkpoint.config import Config
from kogen.checkpoint.stored import Declared, Form, Reader, Search, StoredFormat, StoredQuantised
from kogen.encodings.int4 import INT4, WHOLE_ROW, encoding_for
from kogen.encodings.int4_stored import Awq, Compressed, Gptq
from kogen.errors import CheckpointError
from kogen.ir.weights import Weight

_PACKED = "pack-quantized"
_GPTQ_VERSIONS = {"gptq": 1, "gptq_v2": 2}
_WAY_OUT = "use another of the model's checkpoints, or its 16-bit one with --weights int4"
_GroupSize = PositiveInt | Literal[-1]


class _AwqSettings(BaseModel):
    """transformers lets `version` win over `format`."""

    bits: int = INT4.bits
    group_size: _GroupSize = 128
    zero_point: bool = True
    version: str | None = None
    format: str = "gemm"
    backend: str | None = None


class _GptqModule(BaseModel):
    """What GPTQModel's `dynamic` changes for some modules."""

    bits: int = INT4.bits
    group_size: _GroupSize | None = None
    sym: bool = True


class _GptqSettings(BaseModel):
    """transformers lets `checkpoint_format` win over `format`."""

    bits: int
    group_size: _GroupSize = 128
    sym: bool = True
    desc_act: bool = False
    static_groups: bool = False
    checkpoint_format: str | None = None
    format: str = "gptq"
    is_marlin_format: bool = False
    pack_dtype: str = "int32"
    dynamic: dict[str, _GptqModule | Literal[False]] | None = None


class _Scheme(BaseModel):
    type: str = "int"
    num_bits: int
    symmetric: bool = True
    strategy: str | None = None
    group_size: _GroupSize | None = None
    actorder: str | bool | None = None


class _Group(BaseModel):
    weights: _Scheme


class _CompressedSettings(BaseModel):
    config_groups: Annotated[dict[str, _Group], Field(min_length=1)]


class Int4Format(StoredFormat):
    """The layouts share their tensors' names, and a square matrix its shapes too, so the settings choose the reader."""

    methods = ("awq", "gptq", "compressed-tensors")
    modelopt_algorithms = ()
    element_types = ()

    def declared(self, config: Config, keys: tuple[str, ...], method: str) -> Declared | None:
        if method == "awq":
            return _awq(config, keys)
        if method == "gptq":
            return _gptq(config, keys)
        return _compressed(config, keys) if config.get(keys[0]).get("format") == _PACKED else None

    def find(self, name: str, weight: Weight, search: Search) -> StoredQuantised | None:
        module = name.removesuffix(".weight")
        if not (codes := search.entries.get(f"{module}.qweight") or search.entries.get(f"{module}.weight_packed")):
            return None
        if not search.reader:
            raise CheckpointError(
                f"{codes.file}: {codes.name} holds packed codes, but config.json does not say how they are packed; "
                f"give it a quantization_config whose quant_method is one of {', '.join(self.methods)}"
            )
        return search.reader(codes, weight, search)


def _check(config: Config, keys: tuple[str, ...], what: str, found: Iterable[object], *known: object) -> None:
    for value in (value for value in found if value not in known):
        listed = " or ".join(map(str, known))
        raise config.fault(
            keys[0], f"{what} is {value!r:.60}, which is not supported; kogen reads {listed}: {_WAY_OUT}"
        )


def _declared(size: int, scattered: str, reader: Reader) -> Declared:
    form = Form(encoding_for(size), None) if size == WHOLE_ROW else Form(encoding_for(size), size, scattered)
    return Declared(form, form, None, reader)


def _awq(config: Config, keys: tuple[str, ...]) -> Declared:
    settings = config.parse(_AwqSettings, *keys)
    _check(config, keys, "AWQ's bits", [settings.bits], INT4.bits)
    _check(config, keys, "AWQ's zero_point", [settings.zero_point], True)
    layout = "llm-awq" if settings.backend == "llm-awq" else settings.version or settings.format
    _check(config, keys, "AWQ's version", [layout.lower()], "gemm")
    return _declared(settings.group_size, "", Awq((settings.group_size,)))


def _gptq(config: Config, keys: tuple[str, ...]) -> Declared:
    settings = config.parse(_GptqSettings, *keys)
    modules = [module for module in (settings.dynamic or {}).values() if module]
    _check(config, keys, "GPTQ's bits", [settings.bits, *(module.bits for module in modules)], INT4.bits)
    _check(config, keys, "GPTQ's pack_dtype", [settings.pack_dtype.removeprefix("torch.")], "int32")
    layout = "marlin" if settings.is_marlin_format else (settings.checkpoint_format or settings.format).lower()
    _check(config, keys, "GPTQ's checkpoint_format", [layout], *_GPTQ_VERSIONS)
    sizes = dict.fromkeys([settings.group_size, *(module.group_size for module in modules if module.group_size)])
    act_order = settings.desc_act and not settings.static_groups and settings.group_size != WHOLE_ROW
    symmetric = settings.sym and all(module.sym for module in modules)
    reader = Gptq(tuple(sizes), _GPTQ_VERSIONS[layout], symmetric, act_order)
    return _declared(settings.group_size, "g_idx" if act_order else "", reader)


def _compressed(config: Config, keys: tuple[str, ...]) -> Declared:
    schemes = [group.weights for group in config.parse(_CompressedSettings, *keys).config_groups.values()]
    _check(config, keys, "the type of packed weights", (scheme.type for scheme in schemes), "int")
    _check(config, keys, "num_bits of packed weights", (scheme.num_bits for scheme in schemes), INT4.bits)
    strategies = (scheme.strategy or ("group" if scheme.group_size else "tensor") for scheme in schemes)
    _check(config, keys, "the strategy of packed weights", strategies, "group", "channel")
    sizes = tuple(dict.fromkeys(scheme.group_size or WHOLE_ROW for scheme in schemes))
    act_order = all(scheme.actorder in (True, "group", "dynamic") for scheme in schemes)
    asymmetric = not any(scheme.symmetric for scheme in schemes)
    return _declared(sizes[0], "weight_g_idx" if act_order else "", Compressed(sizes, asymmetric, act_order))
