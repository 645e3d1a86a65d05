"""The kernel that serves one request."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from kogen.render import abi
from kogen.runtime.launcher import Launcher, Order, Outcome
from kogen.runtime.memory import RankMemory
from kogen.runtime.token_states import token_states


class Resident(Launcher):
    def start(
        self, order: Order, logits: Sequence[int] = (), trace: Sequence[int] = (), marks: tuple[int, int] = (0, 0)
    ) -> None:
        """`logits` and `trace` have an address in each rank, for those of every position read.

        `marks` are for the first rank of a profiling kernel: an address, and the marks that each block has room for.
        """
        self._prepare([order], order.limit - order.position)
        ends = np.zeros(abi.MAX_END_TOKENS, np.int32)
        ends[: len(order.end_tokens)] = order.end_tokens
        request = np.frombuffer(bytes(abi.REQUEST.native(order.position, len(order.tokens), order.limit)), np.int32)
        words = np.concatenate([request, ends, np.asarray(order.tokens, np.int32)])
        listed = token_states(order, self.schedule.sampled_vocabulary)

        def fields(rank: RankMemory) -> dict[str, float]:
            at = self._at[rank]["request"]
            rank.device.upload(at, words)
            if len(listed):
                rank.device.upload(self._at[rank]["listed_states"], listed)
            return {
                "request": at,
                "end_tokens": at + request.nbytes,
                "tokens": at + request.nbytes + ends.nbytes,
                "logits": logits[rank.number] if logits else self._at[rank]["logits"],
                "trace": trace[rank.number] if trace else 0,
                "marks": marks[0],
                "mark_room": 0 if rank.number else marks[1],
                "keep_from": order.position if logits else -1,
                "end_count": len(order.end_tokens),
                "listed_states": self._at[rank]["listed_states"],
                "token_states": self._at[rank]["token_states"],
                "state_count": len(listed),
                **order.sampling.scalars,
            }

        self._launch(order.slot, fields)

    def outcome(self) -> Outcome:
        """Wait for the launch to end."""
        self._await_end()
        request = np.empty(abi.REQUEST.size, np.uint8)
        self.device.download(self._at[self.memory.ranks[0]]["request"], request)
        state = abi.REQUEST.native.from_buffer_copy(request.tobytes())
        return Outcome(state.position, abi.Finish(state.finish))
