"""What the KV cache holds of one sequence, and where a request can go on from it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from kogen.engine.reuse import Turn
from kogen.ir.geometry import PAGE_TOKENS
from kogen.ir.state import SNAPSHOTS
from kogen.runtime.pages import Kind, PageTable, numbers_of
from kogen.runtime.token_ids import id_array

# A chat template often renders the last few tokens of a prompt otherwise once the reply has become history.
PROMPT_TAIL = 16


class Prefix:
    """`tokens` are in its pages, the first `prefilled` of them by prefill. `draft_tokens` are in the draft model's.

    Layers with a `window` and `recurrent` layers cannot go back to any position. `checkpoints` are the few at which a
    later request is likely to part from this one, and for which it keeps window pages and snapshots.
    """

    def __init__(self, table: PageTable, window: int, recurrent: bool) -> None:
        self.table, self.window, self.recurrent = table, window, recurrent
        self._has_checkpoints = bool(window) or recurrent
        self.tokens: list[int] = []  # Replaced, never changed in place.
        self.draft_tokens: list[int] = []
        self.prefilled = self.prompt_length = 0
        self.checkpoints: list[int] = []
        self.turn: Turn | None = None  # Whose the tokens are.
        self._array = self.tokens, np.empty(0, np.int32)

    def shared_with(self, tokens: NDArray[np.int32]) -> int:
        """The length of their common start."""
        if not len(tokens):
            return 0
        if self._array[0] is not self.tokens:
            self._array = self.tokens, id_array(self.tokens)
        own = self._array[1][: len(tokens)]
        differing = np.flatnonzero(own != tokens[: len(own)])
        return int(differing[0]) if len(differing) else len(own)

    def made_alike(self, prefilled: int) -> int:
        """The positions that were made as they would be for a request of which prefill reads so many.

        Prefill and decode round differently, and no reply may depend on earlier ones.
        """
        return len(self.tokens) if prefilled == self.prefilled else min(prefilled, self.prefilled)

    def last_start(self, length: int, stands_at: int | None) -> int:
        """The last position up to `length` from which it can go on. `stands_at` is that of a batch slot's state."""
        if not self._has_checkpoints:
            return length
        pages = self.table.pages
        if self.recurrent:
            starts = [*pages["snapshot"], stands_at or 0]
        else:
            starts = [length, *((number + 1) * PAGE_TOKENS for number in pages["window"])]
        latest_first = sorted((start for start in starts if start <= length), reverse=True)
        return next((x for x in latest_first if all(n in pages["window"] for n in self._window_of(x))), 0)

    def copy_of(self, source: Prefix) -> None:
        """From here on they share all pages."""
        for kind, pages in source.table.pages.items():
            self.table.pages[kind] = dict(pages)
        self.tokens, self.draft_tokens, self.prefilled = source.tokens, source.draft_tokens, source.prefilled
        self.checkpoints = source.checkpoints

    def cut(self, length: int) -> None:
        """Forgets all beyond so many tokens."""
        if self.recurrent:
            self._keep("snapshot", (position for position in self.table.pages["snapshot"] if position <= length))
        self.prefilled, self.tokens = min(self.prefilled, length), self.tokens[:length]
        self.draft_tokens = self.draft_tokens[:length]
        self.release_beyond(length)

    def plan_checkpoints(self, wanted: Sequence[int]) -> None:
        """Of the earlier ones, those stay that save the most tokens over the one before them."""
        if not self._has_checkpoints:
            return
        own = list(dict.fromkeys(position for position in wanted if position > 0))
        earlier = [x for x in self.checkpoints if x <= len(self.tokens) and x not in own]
        every = [0, *own, *earlier]
        earlier.sort(key=lambda position: max(x for x in every if x < position) - position)
        self.checkpoints = [*own, *earlier][:SNAPSHOTS]

    def release_beyond(self, end: int, window_end: int | None = None) -> None:
        """The pages that were granted for positions from `end` on. Window pages may have an end of their own."""
        ends: dict[Kind, int] = {"full": end, "window": end if window_end is None else window_end}
        for kind, own in ends.items():
            if max(self.table.pages[kind], default=-1) * PAGE_TOKENS >= own:
                self._keep(kind, (number for number in self.table.pages[kind] if number * PAGE_TOKENS < own))

    def release_behind(self, position: int | None = None) -> None:
        """The window pages and snapshots that neither `position`, by default the next, nor a checkpoint needs."""
        if not self._has_checkpoints:
            return
        position = len(self.tokens) if position is None else position
        kept, first = [position, *self.checkpoints], self._window_of(position).start
        needed = {number for one in kept for number in self._window_of(one)}
        self._keep("window", (x for x in self.table.pages["window"] if x in needed or x >= first))
        self._keep("snapshot", (x for x in self.table.pages["snapshot"] if x in kept))

    def _window_of(self, position: int) -> range:
        """The window pages that must be there to go on from it."""
        return numbers_of(position - self.window, position)

    def _keep(self, kind: Kind, keys: Iterable[int]) -> None:
        pages = self.table.pages[kind]
        self.table.pages[kind] = {key: pages[key] for key in keys}
