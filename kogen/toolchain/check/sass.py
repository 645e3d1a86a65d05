"""Rules on NVIDIA's machine code. The assembler waits for every plain load, in inline PTX too."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from kogen.target.isa import BinaryRules
from kogen.toolchain.check.accessors import Accessor, find_accessors
from kogen.toolchain.check.instructions import Instruction, count_fences, forbid

_LINE = re.compile(
    r"^\s*(?:// line (?P<lines>.*)|"
    r"/\*(?P<offset>\w+)\*/\s+(?:@(?P<guard>\S+) +)?(?P<opcode>[\w.]+) *(?P<operands>.*?) *;)",
    re.M,
)
_GLOBAL_ACCESS = re.compile(r"(LDG?|STG?)(\.|$)")
# An acquire at device scope shows as an invalidation of L1, a release as a barrier.
_FENCE = re.compile(r"MEMBAR(?!.*\.CTA)|CCTL.*\.IVALL")
# The assembler spells some long jumps as calls to a label, and re-joins a diverged warp in routines of its own.
_NO_REAL_CALL = re.compile(r"`\(\.L_|__cuda_sm\d+_(shflsync|warpsync|votesync|matchsync|barrier)|__cuda_reduxsync")
_CALLED = re.compile("call_check_wait|call_products")


def parse(listing: str) -> list[Instruction]:
    instructions = []
    lines: tuple[int, ...] = ()
    for found in _LINE.finditer(listing):
        if found["opcode"]:
            offset, guard = int(found["offset"], 16), found["guard"] or ""
            instructions.append(Instruction(offset, found["opcode"], found["operands"], lines, guard))
        else:
            lines = tuple(map(int, re.findall(r"\d+", found["lines"])))
    return instructions


def faults(listing: str, source: str, rules: BinaryRules, fenced_steps: int = 0) -> Iterator[str]:
    code = parse(listing)
    # The consumers may call their one copy of these. A producer warp has too few registers for a call.
    producing = {number for number, line in enumerate(source.split("\n"), 1) if "return fill_ring(b);" in line}
    inlined = [one for one in code if not _CALLED.search(one.operands) or producing.intersection(one.lines)]
    yield from code_faults(inlined, rules, fenced_steps)
    yield from _scope_faults([one for one in code if _GLOBAL_ACCESS.match(one.opcode)], find_accessors(source))


def code_faults(code: Sequence[Instruction], rules: BinaryRules, fenced_steps: int = 0) -> Iterator[str]:
    """The rules for any kernel, whether or not its blocks exchange values."""
    calls = [one for one in code if one.opcode.startswith("CALL") and not _NO_REAL_CALL.search(one.operands)]
    yield from forbid(calls, "calls", "inline the function, or avoid the operation that needs it")
    fences = [one for one in code if _FENCE.match(one.opcode)]  # A step has two fences, and each has both parts.
    yield from count_fences(fences, 4 * fenced_steps, "fences wider than a block")
    opcodes = {one.opcode for one in code}
    for copy, wait in rules.copy_waits:
        if not any(re.match(wait, opcode) for opcode in opcodes):
            copies = [one for one in code if one.opcode.startswith(copy)]
            yield from forbid(copies, "copies that nothing waits for", "wait before reading what they bring")


def _scope_faults(accesses: Sequence[Instruction], accessors: Sequence[Accessor]) -> Iterator[str]:
    seen = set()
    for accessor in accessors:
        own = [one for one in accesses if any(line in accessor.lines for line in one.lines)]
        needed = f"STRONG.{accessor.scope.upper()}"
        way_out = f"write it as inline PTX, `{accessor.ptx}`"
        if wrong := [one for one in own if needed not in one.opcode]:
            yield from forbid(wrong, f"accesses of {accessor.name} that are not {needed}", way_out)
        elif not accessor.spelt_right:
            # `ld.global.cg` gets the same opcode as a poll, but the assembler is free to lift it out of a wait.
            yield f"{accessor.name} (source line {accessor.lines[0]}) has a weak access, or none; {way_out}"
        seen |= {accessor.kind} if own else set()
    for kind in sorted({"poll", "publish"} - seen):
        yield f"no instruction comes from a function named {kind}*, so scopes cannot be checked; use the prelude's"
