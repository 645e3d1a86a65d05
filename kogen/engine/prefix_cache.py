"""The prefixes that requests have left in the KV cache, and the choice of one for a new request."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from kogen.engine.jobs import Job
from kogen.engine.prefixes import PROMPT_TAIL, Prefix
from kogen.engine.reuse import common_prefix, continues, reusable
from kogen.ir.geometry import PAGE_TOKENS
from kogen.runtime.memory import ModelMemory
from kogen.runtime.pages import Kind, PageTable
from kogen.runtime.token_ids import id_array

MOST_PREFIXES = 256  # Each is compared with each request.
MOST_TOKENS = 1 << 23  # Pages that are shared cost the GPU nothing, but the host lists each prefix's tokens.


class Match(NamedTuple):
    """A request can go on from `start` positions of `source`, with which it has `shared` tokens that it may reuse.

    It is the next turn of the `continued` prefixes, which are of no more use after it.
    """

    source: Prefix | None = None
    start: int = 0
    shared: int = 0
    continued: Collection[Prefix] = ()


class PrefixCache:
    """`prefixes` are in the order of their last use. Those that `in_use` gives belong to requests, and never leave."""

    def __init__(self, memory: ModelMemory, in_use: Callable[[], Collection[Prefix]]) -> None:
        self._memory, self._in_use = memory, in_use
        self.prefixes: list[Prefix] = []
        memory.pool.evict = self._evict

    def empty_prefix(self) -> Prefix:
        memory = self._memory
        return Prefix(memory.pool.new_table(), memory.window, memory.needs_snapshots)

    def match(self, job: Job, prefilled: int, standing: Mapping[Prefix, int | None]) -> Match:
        """`standing` has the position of the recurrent state in each batch slot that the job could take.

        The last token whose logits the job needs is always read again.
        """
        tokens, best, continued = id_array(job.tokens), Match(), []
        for prefix in self.prefixes:
            agreed = prefix.shared_with(tokens[: reusable(job.turn, prefix.turn)])
            if agreed >= prefix.prompt_length or continues(job.turn, prefix.turn):
                continued.append(prefix)
            shared = min(agreed, job.needed_position, prefix.made_alike(prefilled))
            if agreed and shared >= best.start:
                start = prefix.last_start(shared, standing.get(prefix))
                if (start, shared) >= (best.start, best.shared):
                    best = Match(prefix, start, shared)
        return best._replace(continued=continued)

    def open(self, job: Job, match: Match) -> Prefix:
        """The job's own prefix, which shares pages with the match."""
        prefix, source, turn = self.empty_prefix(), match.source, job.turn
        if source:
            prefix.copy_of(source)
            prefix.cut(match.start)
            prefix.draft_tokens = prefix.draft_tokens[: common_prefix(prefix.draft_tokens, job.tokens)]
            self.touch(source)
        if turn and source and source.turn is not turn:
            turn.follow(source.turn)
        prefix.turn, prefix.prompt_length, last = turn, job.prompt_length, job.prompt_length - 1
        # If it must read much again that it shares with another, a third may part at the same place.
        branch = match.shared if match.shared - match.start > 2 * PROMPT_TAIL else 0
        prefix.plan_checkpoints([last, last - PROMPT_TAIL, turn.system_length if turn else 0, branch])
        self.add(prefix, match.continued)
        return prefix

    def add(self, prefix: Prefix, replaced: Collection[Prefix] = ()) -> None:
        in_use = self._in_use()
        idle = [other for other in self.prefixes if other not in in_use]
        for other in idle:
            if other in replaced or not other.tokens:
                self.drop(other)
        most_tokens = max(MOST_TOKENS, self._memory.pool.limits["full"] * PAGE_TOKENS)
        for other in (other for other in idle if other.tokens):
            if len(self.prefixes) < MOST_PREFIXES and self._listed_tokens() <= most_tokens:
                break
            self.drop(other)
        self.prefixes.append(prefix)

    def _listed_tokens(self) -> int:
        """A prefix's turn has all of its prompt, however little of that was read."""
        return sum(max(len(prefix.tokens), prefix.prompt_length) for prefix in self.prefixes)

    def touch(self, prefix: Prefix) -> None:
        self.prefixes.sort(key=lambda other: other is prefix)

    def drop(self, prefix: Prefix) -> None:
        prefix.cut(0)
        self.prefixes.remove(prefix)

    def _evict(self, kind: Kind, wanting: PageTable) -> bool:
        """The least recently used that has pages of this kind. It says whether there was one."""
        in_use = self._in_use()
        for prefix in self.prefixes:
            if prefix.table.pages[kind] and prefix.table is not wanting and prefix not in in_use:
                self.drop(prefix)
                return True
        return False
