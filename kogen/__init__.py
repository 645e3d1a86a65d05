"""kogen compiles a language model into one persistent GPU kernel.

The names below and `kogen.dsl` are the public interface. Every other module may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from kogen.errors import (
    CheckpointError,
    DeviceError,
    KogenError,
    ModelError,
    RequestError,
    ScheduleError,
    TargetError,
    ToolchainError,
)

# The compiler and its libraries load when one of these is first used.
_MODULES = {
    "Build": "compiler.result",
    "Resources": "compiler.result",
    "build": "compiler.pipeline",
    "Engine": "engine.engine",
    "load": "engine.loading",
    "TokenLogprob": "engine.logprobs",
    "Piece": "engine.replies",
    "Reply": "engine.replies",
    "Request": "engine.replies",
    "Simulation": "runtime.simulator",
    "CallArguments": "text.deltas",
    "CallEnd": "text.deltas",
    "CallStart": "text.deltas",
    "Reasoning": "text.deltas",
    "Text": "text.deltas",
    "ToolCall": "text.deltas",
}

if TYPE_CHECKING:
    from kogen.compiler.pipeline import build
    from kogen.compiler.result import Build, Resources
    from kogen.engine.engine import Engine
    from kogen.engine.loading import load
    from kogen.engine.logprobs import TokenLogprob
    from kogen.engine.replies import Piece, Reply, Request
    from kogen.runtime.simulator import Simulation
    from kogen.text.deltas import CallArguments, CallEnd, CallStart, Reasoning, Text, ToolCall
else:

    def __getattr__(name: str) -> object:
        if name == "dsl":
            return import_module("kogen.dsl")
        if name not in _MODULES:
            raise AttributeError(f"module 'kogen' has no attribute {name!r}")
        return getattr(import_module(f"kogen.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "Build",
    "CallArguments",
    "CallEnd",
    "CallStart",
    "CheckpointError",
    "DeviceError",
    "Engine",
    "KogenError",
    "ModelError",
    "Piece",
    "Reasoning",
    "Reply",
    "Request",
    "RequestError",
    "Resources",
    "ScheduleError",
    "Simulation",
    "TargetError",
    "Text",
    "TokenLogprob",
    "ToolCall",
    "ToolchainError",
    "build",
    "load",
]
