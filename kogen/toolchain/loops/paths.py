"""Finds the innermost loops that take stages from the ring, and a warp's path through each while the ring is full."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from kogen.toolchain.check.instructions import Instruction
from kogen.toolchain.loops.steps import Reader, Role

_LABEL = re.compile(r"^(\.L\w+):(?=[^*]*/\*(\w+)\*/)", re.M)
_Score = tuple[int, int, int]


@dataclass
class _Block:
    code: Sequence[Instruction]
    roles: list[Role]
    successors: dict[int, bool] = field(default_factory=dict)  # Whether the jump to each is masked.


class Turn(NamedTuple):
    """The instructions of one turn of a loop in the order in which they run, and its branches that are taken."""

    code: list[Instruction]
    taken: set[Instruction]


def inner_turns(listing: str, reader: Reader) -> Iterator[Turn]:
    blocks = _blocks(listing, reader)
    usual = {number for number, block in enumerate(blocks) if "timeout" not in block.roles}
    for path in sorted(_inner_paths(blocks, usual), key=min):
        taken = {blocks[number].code[-1] for number, then in pairwise([*path, path[0]]) if then != number + 1}
        yield Turn([one for number in path for one in blocks[number].code], taken)


def _blocks(listing: str, reader: Reader) -> list[_Block]:
    code = reader.parse(listing)
    index = {one.offset: number for number, one in enumerate(code)}
    labels = {label: index.get(int(offset, 16)) for label, offset in _LABEL.findall(listing)}
    jumps = {number: jump for number, one in enumerate(code) if (jump := reader.jump(one))}
    targets = {number: to for number, jump in jumps.items() if (to := labels.get(jump.label)) is not None}
    edges = sorted({0, len(code), *targets.values(), *(number + 1 for number in jumps)})
    starts = {start: number for number, start in enumerate(edges[:-1])}
    blocks = []
    for start, end in pairwise(edges):
        block, jump = _Block(code[start:end], list(map(reader.role, code[start:end]))), jumps.get(end - 1)
        if jump and end - 1 in targets:
            block.successors[starts[targets[end - 1]]] = jump.masked
        if end in starts and (not jump or jump.falls_through):
            block.successors[starts[end]] = False
        blocks.append(block)
    return blocks


def _finishing_order(successors: Mapping[int, Iterable[int]], roots: Iterable[int], unseen: set[int]) -> list[int]:
    """Of a depth-first search, which takes what it visits out of `unseen`."""
    order: list[int] = []
    stack = [(-1, iter(roots))]
    while stack:
        following = next((number for number in stack[-1][1] if number in unseen), None)
        if following is None:
            order.append(stack.pop()[0])
        else:
            unseen.remove(following)
            stack.append((following, iter(successors[following])))
    return order[:-1]


def _inner_paths(blocks: Sequence[_Block], usual: set[int]) -> Iterator[list[int]]:
    """Without its header, a loop falls apart into the loops within it. Each is a strongly connected component."""
    after = {number: list(block.successors) for number, block in enumerate(blocks)}
    before: dict[int, list[int]] = {number: [] for number in after}
    for number, successors in after.items():
        for successor in successors:
            before[successor].append(number)
    rank = {number: place for place, number in enumerate(_finishing_order(after, after, set(after)))}

    def within(region: set[int]) -> Iterator[list[int]]:
        unseen = set(region)
        for root in reversed(_finishing_order(after, sorted(region), set(region))):
            loop = set(_finishing_order(before, [root], unseen))
            if not {"product", "release"} <= {role for number in loop for role in blocks[number].roles}:
                continue
            header = max(loop, key=rank.__getitem__)
            if inner := list(within(loop - {header})):
                yield from inner
            elif path := _best_path(blocks, after, header, loop):
                yield path

    return within(usual)


def _best_path(blocks: Sequence[_Block], after: Mapping[int, list[int]], header: int, loop: set[int]) -> list[int]:
    """It has the most products and releases, skips no masked code, and is otherwise the shortest."""
    best: dict[int, tuple[_Score, list[int]]] = {}  # From each block back to the header.
    for number in _finishing_order(after, [header], set(loop)):
        block, choices = blocks[number], []
        own = block.roles.count("product") + block.roles.count("release")
        for successor, masked in block.successors.items():
            if successor == header or successor in best:
                (work, skips, length), path = ((0, 0, 0), []) if successor == header else best[successor]
                choices.append(((work + own, skips - masked, length - len(block.code)), [number, *path]))
        if choices:
            best[number] = max(choices)
    return best[header][1] if header in best else []
