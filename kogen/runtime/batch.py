"""The kernel that serves several requests, or checks drafts, in each step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kogen.render import abi
from kogen.runtime.footprint import TICKETS_AT, token_pitch
from kogen.runtime.launcher import Launcher, Order, Outcome
from kogen.runtime.memory import RankMemory
from kogen.runtime.token_states import token_states

CREDIT_STEPS = 16  # The steps in a row that may accept nothing before the kernel gives drafts up.
_EXPERTS_AT = TICKETS_AT // 2  # In the control buffer, behind the alarm.


class Made(NamedTuple):
    """A token, whether a draft had it, and with a step's first token the drafts that the step checked."""

    token: int
    accepted: int = 0
    drafted: int = 0


def read_word(word: int) -> Made:
    return Made(word & (1 << abi.GUESSED_BIT) - 1, word >> abi.GUESSED_BIT & 1, word >> abi.GUESSED_BIT + 1)


class ResidentBatch(Launcher):
    def start(self, orders: Sequence[Order], drafts: int, break_even: float, marks: tuple[int, int] = (0, 0)) -> None:
        """A step checks up to `drafts` tokens a request, and pays for them if it accepts `break_even`.

        `marks` are as for the kernel for one request.
        """
        slots, rows, pitch = self.schedule.slots, self.schedule.grid.rows, token_pitch(self.memory.context)
        assert orders and all(len(order.tokens) < order.limit for order in orders)
        # No request comes to a token whose logits it needs in `reads` passes, even with all rows to itself.
        reads = min((order.logprobs_from - 1 - order.position) // rows for order in orders)
        behind = sum(len(order.tokens) - 1 - order.draft_position for order in orders)
        draft_reads = behind // rows if self.schedule.draft and drafts else 0
        self._prepare(orders, draft_reads + (1 + drafts) * max(order.end - order.position for order in orders))

        requests = [abi.BATCH_REQUEST.native(finish=abi.Finish.LEFT)] * slots
        ends = np.zeros((slots, abi.MAX_END_TOKENS), np.int32)
        vocabulary = self.schedule.sampled_vocabulary
        lists = {order.slot: listed for order in orders if len(listed := token_states(order, vocabulary))}
        for order in orders:
            requests[order.slot] = abi.BATCH_REQUEST.native(
                position=order.position,
                length=len(order.tokens),
                limit=order.limit,
                draft_position=order.draft_position,
                end_count=len(order.end_tokens),
                state_count=len(lists.get(order.slot, ())),
                **order.sampling.scalars,
            )
            ends[order.slot, : len(order.end_tokens)] = order.end_tokens
        states = np.frombuffer(b"".join(map(bytes, requests)), np.int32)
        histories = {order.slot: np.asarray(order.tokens, np.int32) for order in orders}
        pauses = {order.slot: order.pause for order in orders}
        boards = next((order.boards for order in orders if order.boards), None)

        def fields(rank: RankMemory) -> dict[str, Any]:
            tokens_at, requests_at = self._at[rank]["request"], self._requests_at(rank)
            for slot, history in histories.items():
                rank.device.upload(tokens_at + 4 * pitch * slot, history)
            rank.device.upload(requests_at, np.concatenate([states, ends.ravel()]))
            lists_at = self._at[rank]["listed_states"]
            for slot, listed in lists.items():
                rank.device.upload(lists_at + slot * vocabulary * abi.TOKEN_STATE.size, listed)
            return {
                "requests": requests_at,
                "tokens": tokens_at,
                "end_tokens": requests_at + states.nbytes,
                "logits": self._at[rank]["logits"],
                "listed_states": lists_at if lists else 0,
                "token_states": self._at[rank]["token_states"],
                **self._logprob_fields(rank, orders, 0),
                "mask_boards": boards.address(rank.device) if boards else 0,
                "masked_slots": sum(1 << order.slot for order in orders if order.boards),
                "marks": marks[0],
                "mark_room": 0 if rank.number else marks[1],
                "experts_a_route": self._at[rank]["control"] + _EXPERTS_AT,
                "slot_bytes": self.memory.slot_bytes,
                "pauses": tuple(pauses.get(slot, 0) for slot in range(slots)),
                "token_pitch": pitch,
                "draft_reads": draft_reads,
                "reads": reads,
                "drafts": drafts,
                "break_even": break_even,
                "credit": CREDIT_STEPS * break_even,
            }

        self._launch(0, fields)

    def outcomes(self) -> list[Outcome]:
        """Waits for the launch to end, and returns an outcome for each batch slot."""
        self._await_end()
        requests = np.empty((self.schedule.slots, abi.BATCH_REQUEST.size), np.uint8)
        self.device.download(self._requests_at(self.memory.ranks[0]), requests)
        states = (abi.BATCH_REQUEST.native.from_buffer_copy(request.tobytes()) for request in requests)
        return [Outcome(state.position, abi.Finish(state.finish), state.draft_position) for state in states]

    def clear_logits(self) -> None:
        for rank, at in self._at.items():
            rank.device.zero(at["logits"], self._sizes["logits"])

    def last_logits(self) -> NDArray[np.float32]:
        """Those of each row of the last step. A row that it left idle has what it had before."""
        schedule, addresses = self.schedule, [at["logits"] for at in self._at.values()]
        ranks = self.memory.gather(addresses, (schedule.grid.rows, schedule.logit_pitch))
        return np.hstack(list(ranks[:, :, : schedule.own_logits]))[:, : schedule.sampled_vocabulary]

    def experts_a_route(self) -> float:
        """The distinct experts that a step of the last launch read in a layer with experts, on average."""
        count = np.empty(1, np.float32)
        self.device.download(self._at[self.memory.ranks[0]]["control"] + _EXPERTS_AT, count)
        return float(count[0])

    def _requests_at(self, rank: RankMemory) -> int:
        """Tokens come first, since the kernel reads them 16 bytes at a time."""
        return self._at[rank]["request"] + 4 * self.schedule.slots * token_pitch(self.memory.context)
