"""What the author of an operator wrote: a NumPy function, and a C++ body that has the same names."""

from __future__ import annotations

import hashlib
import inspect
import re
import textwrap
import traceback
from collections import namedtuple
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

import numpy as np

from kogen.errors import ModelError
from kogen.ir.graph import MAX_COUNT
from kogen.ir.library import Library
from kogen.ir.op import Array
from kogen.ir.weights import UNLISTED
from kogen.ops.core.tensor import LARGEST_FLOAT32, refuse
from kogen.ops.projection.lowering import Fused

Setting = bool | int | float
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,63}")


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:8]


@dataclass(frozen=True)
class Definition:
    """The function's positional parameters are the operator's `inputs`, and its keyword-only ones are its settings."""

    name: str
    inputs: tuple[str, ...]
    code: str
    function: Callable[..., Any] = field(compare=False)
    where: str = field(compare=False)

    @classmethod
    def of(cls, function: Callable[..., Any], code: str, reserved: Collection[str]) -> Definition:
        """The device code defines the `reserved` names itself."""
        if not inspect.isfunction(function):
            refuse(f"an operator's meaning is a Python function, not {function!r}")
        if not isinstance(code, str) or not re.search(r"\breturn\b", code):
            refuse("an operator's code is the body of a C++ function that returns a float, such as `return x * x;`")
        parameters = inspect.signature(function).parameters.values()
        for name in (function.__name__, *(parameter.name for parameter in parameters)):
            if not _NAME.fullmatch(name):
                refuse(f"{name!r} must be a name in C++ too: up to 64 ASCII letters, digits and underscores")
        for parameter in parameters:
            if parameter.name in reserved:
                refuse(f"the device code of {function.__name__} already has `{parameter.name}`; rename the parameter")
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                refuse(f"{function.__name__} must name each of its parameters, so it cannot have `{parameter}`")
        inputs = tuple(parameter.name for parameter in parameters if parameter.kind is not parameter.KEYWORD_ONLY)
        if not inputs:
            refuse(f"{function.__name__} needs at least one input before its `*`")
        where = f"{function.__code__.co_filename}:{function.__code__.co_firstlineno}"
        return cls(function.__name__, inputs, textwrap.dedent(code).strip(), function, where)

    def bind(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[list[Any], Any]:
        """The inputs of a call, and its settings as a named tuple."""
        try:
            bound = inspect.signature(self.function).bind(*arguments, **keywords)
        except TypeError as error:
            refuse(f"{self.name}: {error}")
        bound.apply_defaults()
        settings = {name: _setting(name, value) for name, value in bound.arguments.items() if name not in self.inputs}
        return [bound.arguments[name] for name in self.inputs], namedtuple("Settings", settings)(**settings)

    def evaluate(self, inputs: Sequence[Any], settings: Any, shape: tuple[int, ...]) -> Array:
        """The function gets copies, so that it may change them."""
        try:
            result = self.function(*(np.array(x, np.float32) for x in inputs), **settings._asdict())
            found = np.asarray(result, np.float32)
        except Exception as error:
            file = self.function.__code__.co_filename
            lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
            where = f"{file}:{lines[-1]}" if lines else self.where
            raise ModelError(f"{where}: the meaning of {self.name} raised {type(error).__name__}: {error}") from error
        if found.shape != shape:
            raise ModelError(
                f"{self.where}: {self.name} must return an array of {list(shape)}, not {list(found.shape)}"
            )
        return found


def _setting(name: str, value: Any) -> Setting:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, Integral):
        if abs(int(value)) <= MAX_COUNT:
            return int(value)
    elif isinstance(value, Real) and abs(float(value)) <= LARGEST_FLOAT32:
        return float(value)
    refuse(f"the setting {name} must be a bool, an integer up to {MAX_COUNT:,} or a finite 32-bit float, not {value!r}")


@dataclass(frozen=True)
class Custom(Fused):
    """One use of a definition. `code` is a digest, so that the schedule shows a change to the C++."""

    definition: Definition = field(metadata=UNLISTED)
    code: str
    settings: Any

    @property
    def name(self) -> str:
        return self.definition.name

    def library(self, constants: Mapping[str, Setting], elementwise: bool) -> tuple[str, Library]:
        """The name of its C++ function, and the library that has it. Each set of constants has its own."""
        definition = self.definition
        identifier = f"{self.name}_{digest(repr((definition.inputs, definition.code, constants, elementwise)))}"
        view = {
            "identifier": identifier,
            "inputs": definition.inputs,
            "constants": [(type(value).__name__, name, value) for name, value in constants.items()],
            "code": definition.code,
            "elementwise": elementwise,
        }
        return identifier, Library(96, "ops/custom/functions.j2", {"custom": {identifier: view}})
