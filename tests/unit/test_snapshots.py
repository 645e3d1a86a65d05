"""The host's bookkeeping of a recurrent state, against a device whose state is the list of the tokens that it read."""

from hypothesis import given, settings
from hypothesis import strategies as st

from kogen.engine.batch_slots import BatchSlot
from kogen.engine.snapshots import PROMPT_TAIL, Snapshots
from kogen.ir.state import SNAPSHOTS


class Device:
    def __init__(self):
        self.state, self.snapshots = None, [None] * SNAPSHOTS

    def read(self, tokens, start, stop, orders):
        """Like the kernel, it does nothing at all if it leaves before its first step."""
        for position in range(start, stop):
            if position == 0:
                self.state = []
            elif -position in orders:
                self.state = self.snapshots[orders.index(-position)]
            assert self.state == tokens[:position]
            self.state = [*self.state, tokens[position]]
            if position + 1 in orders:
                self.snapshots[orders.index(position + 1)] = self.state


def serve(slot, device, prompt, reply=(), launches=((None, True),)):
    """Each launch makes so many steps, or all, and its end is noted or lost. Returns the positions that were reused."""
    tokens = [*prompt, *reply]
    slot.keep_for(prompt, prefilled=0)
    reused = len(slot.tokens)
    for steps, noted in launches:
        slot.rewind()
        passage = slot.state.begin(start := len(slot.tokens), len(prompt))
        stop = len(tokens) if steps is None else min(len(tokens), start + steps)
        device.read(tokens, start, stop, list(passage.orders))
        if noted:
            slot.tokens = tokens[:stop]
            passage.end(stop)
    return reused


LAUNCHES = st.lists(st.tuples(st.sampled_from([None, None, 0, 1, 20]), st.booleans()), max_size=3)
REQUESTS = st.tuples(st.sampled_from([0, 1, 5, 18, 40, 999]), st.integers(1, 70), st.integers(0, 20), LAUNCHES)


@settings(max_examples=200)
@given(st.lists(REQUESTS, max_size=8))
def test_every_step_starts_from_the_state_of_its_own_tokens(requests):
    slot, device, history = BatchSlot(0, state=Snapshots(SNAPSHOTS)), Device(), []
    for number, (dropped, added, replied, launches) in enumerate(requests):
        prompt, reply = history[: max(0, len(history) - dropped)] + [number] * added, [-number] * replied
        serve(slot, device, prompt, reply, launches)
        history = prompt + reply


def test_a_chat_whose_template_rewrites_each_prompts_end_rereads_little():
    slot, device, history = BatchSlot(0, state=Snapshots(SNAPSHOTS)), Device(), [0] * 100
    serve(slot, device, [*history, 1, 1], [2] * 50)
    for turn in range(3, 12):
        shared, history = len(history), history + [turn] * 60
        assert serve(slot, device, [*history, 1, 1], [2] * 50) == shared + 1 - PROMPT_TAIL


def test_a_shared_system_prompt_is_reused_from_the_third_chat_on():
    slot, device = BatchSlot(0, state=Snapshots(SNAPSHOTS)), Device()
    assert [serve(slot, device, [0] * 200 + [chat] * 40, [9] * 5) for chat in range(1, 6)] == [0, 0, 200, 200, 200]
