"""A hybrid's reply does not depend on what its batch slot held, on its neighbours, or on how its steps were cut.

The replies have log-probabilities, so a state that is wrong in its last bit shows.
"""

from contextlib import contextmanager
from dataclasses import replace

import pytest
from checkpoints import random_ids
from combinations import on_devices
from engines import sharded, tireless
from family_cases import FAMILY_CASES, GLOBAL, LINEAR, save_family
from grammars import PERSON, add_tokenizer

import kogen
from kogen.bench.speed import measure
from kogen.engine.prefixes import PROMPT_TAIL
from kogen.runtime.launcher import Sampling
from kogen.runtime.resident import Resident

pytestmark = pytest.mark.full
SMALL = {"hidden_size": 24, "intermediate_size": 16, "vocab_size": 420, "num_attention_heads": 2}
SMALL |= {
    "num_hidden_layers": 2,
    "layer_types": [LINEAR, GLOBAL],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
KNOBS = {"blocks": 3, "warps": 4}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return add_tokenizer(save_family(tmp_path_factory.mktemp("hybrid"), **FAMILY_CASES["qwen3.5"] | SMALL))


def load(folder, device, **options):
    return kogen.load(
        folder, device=device, **{"knobs": KNOBS, "context": 256, "simulation": kogen.Simulation(seed=2), **options}
    )


def request(prompt, tokens=6, **options):
    return kogen.Request(prompt, tokens, **{"logprobs": 1, "min_tokens": tokens, **options})


def reply(engine, one):
    return engine.generate_batch([one])[0]


def afresh(engine, one):
    engine._runner.forget()
    return reply(engine, one)


def reused(engine):
    return engine._runner.launches.reused


@contextmanager
def no_second_tries(engine, monkeypatch):
    """A state that knows itself to be stale is NaN, and a batch kernel would then quietly start again."""
    with monkeypatch.context() as patch:
        patch.setattr(engine._runner.launches, "_doubt", lambda *_: pytest.fail("the logits were not finite"))
        yield engine


@pytest.fixture(scope="module")
def ids(folder):
    return random_ids(folder, 100)


@pytest.fixture(scope="module")
def plain(folder, device):
    with load(folder, device) as engine:
        yield engine


@pytest.fixture(scope="module")
def batched(folder, device):
    with load(folder, device, batch=2, speculate="lookup", draft_tokens=3) as engine:
        yield tireless(engine)


@pytest.fixture(scope="module")
def prefilling(folder, device):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("kogen.engine.prefills.DEFAULT_CHUNK", 21)
        with load(folder, device, prefill=True) as engine:
            yield engine


@pytest.fixture(params=["plain", "batched", "prefilling"])
def engine(request, device, monkeypatch):
    with no_second_tries(request.getfixturevalue(request.param), monkeypatch) as engine:
        engine._runner.forget()
        yield engine


def assert_as_afresh(engine, requests):
    """Returns how many positions each request reused."""
    found = [(reply(engine, one), reused(engine)) for one in requests]
    assert [got for got, _ in found] == [afresh(engine, one) for one in requests]
    return [count for _, count in found]


def test_a_repeated_prompt_starts_from_its_last_token(engine, ids):
    assert assert_as_afresh(engine, [request(ids[:24]), request(ids[:24], temperature=1.0, seed=1)]) == [0, 23]


def test_a_conversation_goes_on_where_the_state_stands(engine, ids):
    first = request(ids[:20])
    following = request(ids[:20] + afresh(engine, first).token_ids + ids[50:53])
    engine._runner.forget()
    # Prefill rounds differently, so it reads the reply again.
    assert assert_as_afresh(engine, [first, following]) == [0, 19 if engine._runner.launches.kernels.prefills else 25]


def test_a_rewritten_history_goes_back_to_a_snapshot(engine, ids):
    prompts = [ids[:60], ids[:57] + ids[70:76], ids[:35] + ids[80:99], ids[:35] + ids[70:88], ids[:3] + ids[70:90]]
    counts = assert_as_afresh(engine, [request(prompt, 3) for prompt in prompts])
    assert counts == [0, 59 - PROMPT_TAIL, 0, 35, 0]


def test_a_cancelled_reply_leaves_nothing_behind(engine, ids):
    stream = engine.stream(ids[:20], 200, min_tokens=200)
    taken = [next(stream).token_ids[0] for _ in range(3)]
    stream.close()
    assert assert_as_afresh(engine, [request(ids[:20] + taken[:1] + ids[50:52])]) == [19]


def test_a_scored_prompt_has_the_reply_of_any_other(engine, ids):
    scored = request(ids[:22], prompt_logprobs=1)
    assert_as_afresh(engine, [request(ids[:22]), scored, scored, request(ids[:24])])
    assert replace(afresh(engine, scored), prompt_logprobs=None) == afresh(engine, request(ids[:22]))


def test_logits_leave_no_state_that_a_reply_would_trust(engine, ids):
    reply(engine, request(ids[40:60]))
    engine.logits(ids[:20])
    assert assert_as_afresh(engine, [request(ids[:22])]) == [0]


def test_an_interrupt_just_after_a_launch_loses_the_state_and_no_more(plain, ids, monkeypatch):
    prompt = ids[:20] + afresh(plain, request(ids[:20])).token_ids

    def interrupted(self, order, start=Resident.start):
        start(self, order)
        self.outcome()
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(Resident, "start", interrupted)
    with pytest.raises(KeyboardInterrupt):
        reply(plain, request(prompt))
    assert assert_as_afresh(plain, [request(prompt)]) == [19]


def mixed_requests(ids):
    """Lookup is sometimes right about the first, and the grammar of the last forces tokens."""
    cycle = dict.fromkeys(ids[:3], 9.0)
    return [
        request(ids[:3] * 3, 30, logit_bias=cycle, temperature=0.7, seed=4),
        request(ids[20:41], 9, temperature=1.0, seed=5),
        kogen.Request(ids[50:54], 30, schema=PERSON, logprobs=1),
        request(ids[20:38] + ids[:2], 5),
    ]


def assert_same_together(engine, plain, ids, monkeypatch):
    requests = mixed_requests(ids)
    with no_second_tries(engine, monkeypatch):
        replies = engine.generate_batch(requests)
    assert replies == [afresh(plain, one) for one in requests]
    return replies


def test_a_batch_with_drafts_and_forced_tokens_changes_no_reply(batched, plain, ids, monkeypatch):
    looked_up, _, forced, _ = assert_same_together(batched, plain, ids, monkeypatch)
    assert 0 < looked_up.accepted < looked_up.drafted and forced.accepted


@pytest.mark.parametrize("draft", ["itself", "another"])
def test_a_hybrid_drafts_for_a_hybrid(folder, device, plain, ids, tmp_path, monkeypatch, draft):
    other = FAMILY_CASES["qwen3.5"] | SMALL | {"linear_value_head_dim": 7}
    with load(folder, device, batch=2, draft=folder if draft == "itself" else save_family(tmp_path, **other)) as engine:
        first, sampled, *_ = assert_same_together(tireless(engine), plain, ids, monkeypatch)
        assert first.accepted > 0 and (sampled.accepted < sampled.drafted) == (draft == "another")
        if draft == "itself":  # Its own state is right too, after it has gone back.
            again = reply(engine, request(ids[20:30] + ids[:9], 9))
            assert again.accepted == again.drafted > 0


@pytest.mark.parametrize("options", [{"knobs": KNOBS | {"rows": 5}}, {"batch": 2}], ids=["rows", "batch"])
def test_a_step_whose_mask_is_late_is_made_again(folder, device, plain, ids, plant, monkeypatch, options):
    """In every third step of a launch, no mask is there."""
    requests = [kogen.Request(ids[:length], 12, schema=PERSON, logprobs=1) for length in (14, 2)]
    vote = r"(?m)(?=^ +if \(choice.flags & kMaskLate\))"
    plant(vote, r"\g<0> if (b.steps % 3 == 2) choice.flags |= kMaskLate;")
    with load(folder, device, **options) as engine, no_second_tries(engine, monkeypatch):
        assert engine.generate_batch(requests) == [afresh(plain, one) for one in requests]


def test_a_timeout_leaves_nothing_behind(folder, device, plain, ids, plant):
    plant(
        r"publish\(channel\(b, LAYER0_GATE_UP",
        r"if (b.position != 27 || column != 9) \g<0>",
    )
    with load(folder, device) as engine:
        engine._runner.resident.timeout_s = 0.5
        with pytest.raises(kogen.DeviceError, match="at position 27"):
            reply(engine, request(ids[:20], 20))
        assert reply(engine, request(ids[:20])) == afresh(plain, request(ids[:20])) and reused(engine) == 0


def test_each_rank_keeps_its_own_snapshots(folder, device, ids):
    with kogen.load(folder, context=64, **sharded({"device": device}, 2)) as engine:
        assert assert_as_afresh(engine, [request(ids[:20], 3), request(ids[:18] + ids[:2], 3)]) == [0, 3]


def test_a_state_that_stands_elsewhere_fails_its_request(plain, ids, monkeypatch):
    monkeypatch.setattr(plain._runner.memory, "needs_snapshots", False)
    afresh(plain, request(ids[:20]))
    with pytest.raises(kogen.DeviceError, match="not finite"):
        reply(plain, request(ids[:10]))


FAULTS = {
    "rejected drafts stay": (
        r"<kTogether>\(from, to\);",
        "<kTogether>(from, position == 0 || snapshot >= 0 ? to : larger(logged, to));",
    ),
    "early snapshot": (
        r"if \(orders.saves\(snapshot, position \+ 1\)\) store",
        "if (orders.saves(snapshot, position + 2)) store",
    ),
    "window not restored": (r"if \(starts && past.orders.restored\(position\) >= 0\)", "if (false)"),
    "short ring": (r"kRing = kTaps - 1 \+ kStepPositions", "kRing = kTaps"),
    "no reset": (r"if \(position == 0\) from = 0, fill\(0.0f\);", "if (position == 0) from = 0;"),
}


@on_devices(["fault"], by_turns=[(fault,) for fault in FAULTS])
def test_a_planted_fault_changes_a_reply(folder, device, plain, ids, plant, fault):
    requests = [mixed_requests(ids)[0], request(ids[20:40], 24), request(ids[20:39] + ids[:1], 5, logprobs=2)]
    requests.append(request(ids[60:64]))
    plant(*FAULTS[fault], batch=True)
    with load(folder, device, speculate="lookup", draft_tokens=3) as engine:
        found = [reply(tireless(engine), one) for one in requests]
    assert found != [afresh(plain, one) for one in requests]


def test_the_benchmark_times_no_prompt_and_replays_the_experts(tmp_path, device, monkeypatch):
    monkeypatch.setattr("kogen.bench.speed.read_rate", lambda *_: 1e9)
    sizes = FAMILY_CASES["qwen3.5-moe"] | SMALL
    with load(save_family(tmp_path, **sizes), device) as engine:
        speed = measure(engine._runner, position=20, tokens=4, repeats=1, sampling=Sampling())
        assert reused(engine) == 20 and speed.routing.experts_a_step == 2
        assert engine._runner.resident.outcome().finish.name == "LENGTH"


def test_a_step_of_sixteen_rows_rolls_back_to_its_first(folder, device, plain, ids, monkeypatch):
    with load(folder, device, speculate="lookup", draft_tokens=15) as engine:
        looked_up, *_ = assert_same_together(tireless(engine), plain, ids, monkeypatch)
    assert 0 < looked_up.accepted < looked_up.drafted
