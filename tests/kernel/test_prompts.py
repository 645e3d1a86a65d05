"""Prefill behind the engine: chunk edges, reused prefixes, batch slots and draft models."""

from dataclasses import replace

import pytest
from caches import assert_same_cache, cached_bits
from checkpoints import assert_greedy, random_ids
from combinations import quick_on

import kogen
from kogen.compiler import pipeline
from kogen.engine import loading, prefills
from kogen.engine.prompt_reading import SHORTEST_PREFILL
from kogen.errors import DeviceError, ScheduleError, SpillError, ToolchainError
from kogen.runtime.prefill import Prefiller
from kogen.runtime.simulator import SimulatedDevice

pytestmark = pytest.mark.usefixtures("few_blocks")
MODEL, CHUNK, CONTEXT = "qwen2-two-classes", 24, 96


@pytest.fixture(scope="module")
def engine(tiny, machine):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prefills, "DEFAULT_CHUNK", CHUNK)
        loaded = kogen.load(tiny(MODEL), context=CONTEXT, prefill=True, **machine)
    with loaded:
        yield loaded


@pytest.fixture
def passes(monkeypatch):
    """The first position and the length of each."""
    found, read = [], Prefiller.read

    def noted(self, tokens, start, *places):
        found.append((start, len(tokens)))
        read(self, tokens, start, *places)

    monkeypatch.setattr(Prefiller, "read", noted)
    return found


@pytest.mark.parametrize(
    ("length", "expected"),
    [
        (SHORTEST_PREFILL, []),
        (CHUNK, [(0, CHUNK - 1)]),
        (CHUNK + 1, [(0, CHUNK)]),
        (CHUNK + 2, [(0, CHUNK), (CHUNK, 1)]),
        (CONTEXT - 1, [(0, CHUNK), (CHUNK, CHUNK), (2 * CHUNK, CHUNK), (3 * CHUNK, CHUNK - 2)]),
    ],
)
def test_all_but_the_last_token_is_read_in_chunks(engine, tiny, passes, length, expected):
    engine._runner.forget()
    prompt = random_ids(tiny(MODEL), length, length)
    assert_greedy(tiny(MODEL), prompt, engine.generate(prompt, 3).token_ids)
    assert passes == expected


@quick_on("h200")
def test_a_turn_goes_on_from_the_last_prompt_and_earlier_requests_change_no_bit(engine, tiny, passes):
    """What decode wrote for the last reply is read again, since prefill rounds it differently."""
    engine._runner.forget()
    first = random_ids(tiny(MODEL), 20)
    second = first + engine.generate(first, 4).token_ids + [7, 8, 9]
    reply = engine.generate(second, 3, 1.0, seed=1)
    assert engine.generate(second, 3, 1.0, seed=1) == reply
    assert passes == [(0, 19), (19, 7)]
    reused = cached_bits(engine, second)
    engine._runner.forget()
    engine.logits(second)  # Fills the cache by decode.
    assert engine.generate(second, 3, 1.0, seed=1) == reply
    assert passes[2:] == [(0, CHUNK), (CHUNK, 2)]
    assert all((ours == theirs).all() for ours, theirs in zip(reused, cached_bits(engine, second), strict=True))


@pytest.mark.full
def test_slots_and_a_draft_model_are_prefilled(engine, tiny, machine, passes):
    folder = tiny(MODEL)
    prompts = [random_ids(folder, length, length) for length in (30, 41, 5)]
    with kogen.load(folder, context=CONTEXT, prefill=True, batch=2, draft=folder, **machine) as batched:
        replies = batched.generate_batch(prompts, 8)
        assert passes == [(0, 29), (0, 29), (0, 40), (0, 40)]
        assert all(0 < reply.accepted == reply.drafted for reply in replies)
        assert replies == [engine.generate(prompt, 8) for prompt in prompts]
        assert_same_cache(batched, engine, prompts[-1] + replies[-1].token_ids[:-1])


def test_its_buffers_count_before_allocation(monkeypatch):
    monkeypatch.setattr(SimulatedDevice, "free_bytes", lambda _: 2_800_000_000)  # Enough without them.
    monkeypatch.setattr(SimulatedDevice, "allocate", lambda *_: pytest.fail("it allocated"))
    with pytest.raises(kogen.DeviceError, match=r"needs 2\.[89]\d GB \(2\.47 of weights and 0\.28 of KV"):
        kogen.load("llama-3.2-1b", device="sim", prefill=True, context=8192)


@pytest.mark.parametrize(("asked", "expected"), [(None, [(0, 19)]), (False, [])])
def test_a_card_prefills_unless_told_not_to(tiny, passes, monkeypatch, asked, expected):
    monkeypatch.setattr(prefills, "pays_on", lambda card: True)
    with kogen.load(tiny(MODEL), device="sim", context=CONTEXT, prefill=asked) as engine:
        engine.generate(random_ids(tiny(MODEL), 20), 1)
    assert passes == expected


@pytest.mark.parametrize("obstacle", ["plan_prefill", "render_prefill", "Prefiller", "memory"])
def test_only_prefill_that_was_asked_for_fails_a_load(tiny, passes, monkeypatch, caplog, obstacle):
    def refuse(*_):
        raise {"plan_prefill": ScheduleError, "render_prefill": ToolchainError, "Prefiller": DeviceError}[obstacle](
            "too large"
        )

    monkeypatch.setattr(prefills, "pays_on", lambda card: True)
    if obstacle == "memory":
        plan = prefills.plan_prefill
        monkeypatch.setattr(prefills, "plan_prefill", lambda *given: replace(plan(*given), scratch_bytes=1 << 50))
    else:
        monkeypatch.setattr(pipeline if obstacle == "render_prefill" else prefills, obstacle, refuse)
    prompt = random_ids(tiny(MODEL), 18)
    with kogen.load(tiny(MODEL), device="sim", context=CONTEXT) as engine:
        assert_greedy(tiny(MODEL), prompt, engine.generate(prompt, 1).token_ids)
    assert not passes and "going on without prefill" in caplog.text
    with pytest.raises(kogen.KogenError, match=r"too large|GB free"):
        kogen.load(tiny(MODEL), device="sim", context=CONTEXT, prefill=True)


def test_prefill_follows_a_kernel_that_falls_back_to_other_knobs(tiny, passes, monkeypatch):
    """The knobs that fail, as tuned ones may, would put the weights in another order."""
    plan_single, compile_for = loading.plan_single, loading.compile_for

    def tuned(spec, model):
        apart = plan_single(replace(spec, knobs={**spec.knobs, "projections": "apart"}), model)
        return replace(apart, lighter=lambda: [plan_single(spec, model)])

    def spilling(device, kernel):
        if kernel.planned.knobs.get("projections"):
            raise SpillError("it spills")
        return compile_for(device, kernel)

    monkeypatch.setattr(loading, "plan_single", tuned)
    monkeypatch.setattr(loading, "compile_for", spilling)
    prompt = random_ids(tiny(MODEL), 20)
    with kogen.load(tiny(MODEL), device="sim", context=CONTEXT, prefill=True) as engine:
        assert_greedy(tiny(MODEL), prompt, engine.generate(prompt, 3).token_ids)
    assert passes == [(0, 19)]


@pytest.mark.full
def test_phases_with_wgmma_that_spill_give_way_to_the_portable_ones(tiny, passes, monkeypatch, caplog):
    compile_for = prefills.compile_for

    def spilling(device, kernel):
        if "template=warpgroup" in str(kernel.prefill):
            raise SpillError("it spills")
        kernel.check(kernel.source)
        return compile_for(device, kernel)

    monkeypatch.setattr(prefills, "pays_on", lambda card: True)
    monkeypatch.setattr(prefills, "compile_for", spilling)
    prompt = random_ids(tiny(MODEL), 20)
    with kogen.load(tiny(MODEL), device="sim", context=CONTEXT) as engine:
        assert_greedy(tiny(MODEL), prompt, engine.generate(prompt, 3).token_ids)
    assert passes == [(0, 19)] and "without wgmma, which is slower: it spills" in caplog.text
