"""Rules on AMD's machine code. Buffer instructions are kept for polls, publishes and weights, so each is known."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from kogen.target.isa import BinaryRules
from kogen.target.schema import Target
from kogen.toolchain.check.accessors import find_accessors
from kogen.toolchain.check.instructions import Instruction, count_fences, forbid
from kogen.toolchain.check.waits import unawaited_uses
from kogen.toolchain.code_object import Metadata

_LINE = re.compile(r"^\s*/\*(\w+)\*/\s+(\w+) *(.*)", re.M)
_CACHE_BITS = {"sc0", "sc1", "nt"}
_DEVICE, _SYSTEM, _STREAMING = {"sc1"}, {"sc0", "sc1"}, {"nt"}
_SCOPED_CALL = re.compile(r"\bgcn::(buffer_\w+|global_\w+_sc0_sc1)\b")
_ACCESSORS = {
    "poll_word": ("buffer_load_dword", "sc1"),
    "poll": ("buffer_load_dwordx4", "sc1"),
    "poll_host": ("global_load_dword", "sc0 sc1"),
    "publish_word": ("buffer_store_dword", "sc1"),
    "publish_pairs": ("buffer_store_dwordx4", "sc1"),
    "publish_host": ("global_store_dword", "sc0 sc1"),
}
_PEER_ACCESSORS = {
    "poll_peer": "buffer_load_dword",
    "poll_pairs_peer": "buffer_load_dwordx4",
    "publish_peer": "buffer_store_dword",
    "publish_pairs_peer": "buffer_store_dwordx4",
}


def parse(listing: str) -> list[Instruction]:
    return [Instruction(int(offset, 16), opcode, operands) for offset, opcode, operands in _LINE.findall(listing)]


def metadata_faults(metadata: Metadata, target: Target) -> Iterator[str]:
    if metadata.lanes != target.compute.lanes:
        yield (
            f"it is compiled for waves of {metadata.lanes} lanes, but scheduled for {target.compute.lanes}; "
            "correct the target's architecture"
        )
    if metadata.dynamic_stack:
        yield "its stack has no bound; remove recursion and calls through pointers"


def faults(
    source: str, listing: str, rules: BinaryRules, stage_loads: int, linked: bool = False, fenced_steps: int = 0
) -> Iterator[str]:
    code = parse(listing)
    yield from code_faults(code, fenced_steps)
    if linked:
        way_out = "read the kernel's argument through WithArgument"
        yield from forbid(_named(code, "flat_"), "flat accesses, which wait for LDS and memory alike", way_out)
        peers = {one for one in _named(code, "buffer_load", "buffer_store") if _bits(one) == _SYSTEM}
        for function, opcode in _PEER_ACCESSORS.items():
            if all(one.opcode != opcode for one in peers):
                yield f"it has no `{opcode} ... sc0 sc1`; make {function} that instruction"
        code = [one for one in code if one not in peers]
    yield from _scope_faults(code, rules, stage_loads)
    for accessor in find_accessors(source):
        if not _SCOPED_CALL.search(accessor.body):
            yield f"{accessor.name}, at line {accessor.lines[0]}, makes no access with a scope; call the prelude's own"
    if not _named(code, rules.matrix_opcode):
        yield f"it has no {rules.matrix_opcode} instruction; multiply through the prelude's inner_product"
    if not any(one.opcode.endswith("_dpp") for one in code):
        yield "it has no DPP instruction; move values between lanes through the prelude's shuffles"


def code_faults(code: Sequence[Instruction], fenced_steps: int = 0) -> Iterator[str]:
    """The rules for any kernel, whether or not its blocks exchange values."""
    # A long branch is an `s_setpc` too, but the listing gives it a label.
    calls = [one for one in _named(code, "s_swappc", "s_call", "s_setpc") if ".L" not in one.operands]
    yield from forbid(calls, "calls", "inline the function, or avoid the operation that needs it")
    for fence, does in (("buffer_wb", "write back"), ("buffer_inv", "drop")):
        yield from count_fences(_named(code, fence), fenced_steps, f"fences that {does} a whole cache")
    atomics = [one for one in code if "_atomic_" in one.opcode and one.opcode != "global_atomic_add"]
    yield from forbid(atomics, "atomics other than the ticket's global_atomic_add", "use an exchange")
    if early := unawaited_uses(code):
        use, register, load = early[0]
        yield (
            f"uses of a load's result before its s_waitcnt: {len(early)} found and none is allowed, the first being "
            f"{use}, which takes {register} from {load}; load through a builtin, or wait inside the same asm"
        )


def _named(code: Sequence[Instruction], *prefixes: str) -> list[Instruction]:
    return [one for one in code if one.opcode.startswith(prefixes)]


def _bits(instruction: Instruction) -> set[str]:
    return _CACHE_BITS.intersection(instruction.operands.split())


def _scope_faults(code: Sequence[Instruction], rules: BinaryRules, stage_loads: int) -> Iterator[str]:
    loads, stores = _named(code, "buffer_load"), _named(code, "buffer_store")
    weights = {one for one in code if one.opcode == rules.weight_load_opcode and _bits(one) == _STREAMING}
    polls = [one for one in loads if one not in weights]
    for accesses, what in (
        (polls, "buffer loads that are neither polls (exactly sc1) nor weight loads (dwordx4, exactly nt)"),
        (stores, "buffer stores that are not publishes (exactly sc1)"),
    ):
        yield from forbid([one for one in accesses if _bits(one) != _DEVICE], what, "correct its cache bits")
    if not weights or len(weights) % stage_loads:
        yield (
            f"it has {len(weights)} weight loads (`{rules.weight_load_opcode} ... nt`), but stages come whole, of "
            f"{stage_loads} each; give nt to every weight load, and to nothing else"
        )
    # Every kernel uses each of these functions. So one that has become a plain access shows by its absence.
    # The alarm, whose address is the same in every lane, does not count.
    present = {one.opcode for one in (*polls, *stores) if "offen" in one.operands.split()}
    present |= {one.opcode for one in _named(code, "global_") if _bits(one) == _SYSTEM}
    for function, (opcode, bits) in _ACCESSORS.items():
        if opcode not in present:
            yield f"it has no `{opcode} ... {bits}`; make {function} that instruction"
