"""Drafts change how many steps a reply takes, and nothing else. No figure here says what a real model accepts."""

import json
import math

import pytest
import torch
from caches import assert_same_cache
from checkpoints import EXAMPLES, assert_greedy, copy_with, edit_tensors, random_ids
from combinations import cases, quick_on
from engines import SAMPLINGS, tireless
from tokenizer_files import add_tokenizer

import kogen
from kogen.engine.drafting import Drafting
from kogen.runtime.batch import Made
from kogen.schedule.rounds import RoundCosts

pytestmark = pytest.mark.usefixtures("few_blocks")
MODEL, CONTEXT = "qwen2-two-classes", 96
PROMPT = [5, 9, 200, 13]
HOT = {"temperature": 50.0, "seed": 1}  # Such a reply has nothing to look up.
FREE_ROWS = RoundCosts(1e3, (1.0, 1.01, 1.02, 1.03), draft=0.01, read=0.01)


@pytest.fixture(scope="module")
def plain(tiny, machine):
    with kogen.load(tiny(MODEL), context=CONTEXT, **machine) as engine:
        yield engine


def drafting(folder, draft, machine, **options):
    return kogen.load(folder, draft=draft, **{"context": CONTEXT, **machine, **options})


@pytest.fixture(scope="module")
def exact(tiny, machine):
    """Its own draft model, so every draft is right."""
    with drafting(tiny(MODEL), tiny(MODEL), machine) as engine:
        yield engine


@pytest.fixture(scope="module")
def rough(tiny, machine, tmp_path_factory):
    """A draft model with noise in its head, and an engine that never gives drafts up."""

    def blur(tensors):
        head = tensors["lm_head.weight"]
        head += 0.5 * head.std() * torch.randn(head.shape, generator=torch.Generator().manual_seed(1))

    draft = edit_tensors(copy_with(tiny(MODEL), tmp_path_factory.mktemp("rough") / "draft"), blur)
    with drafting(tiny(MODEL), draft, machine) as engine:
        yield tireless(engine)


@pytest.fixture(scope="module")
def counter(tiny, tmp_path_factory):
    """A model whose greedy reply counts up from the last token, whatever came before."""

    def count(tensors):
        for name, tensor in tensors.items():
            if name.endswith(("o_proj.weight", "down_proj.weight")):
                tensor *= 0.02
        tensors["model.norm.weight"].fill_(1)
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].roll(1, 0)

    return edit_tensors(copy_with(tiny(MODEL), tmp_path_factory.mktemp("counter") / "model"), count)


@pytest.fixture(scope="module")
def lookup(counter, machine):
    with kogen.load(counter, speculate="lookup", draft_tokens=3, context=256, **machine) as engine:
        yield engine


def span(first, last):
    return list(range(first, last + 1))


@pytest.mark.parametrize(
    ("machine", "options"),
    [
        pytest.param("h200", SAMPLINGS[0], id="h200-greedy"),
        pytest.param("h200", SAMPLINGS[1], id="h200-sampled"),
        pytest.param("mi300x", SAMPLINGS[0], id="mi300x-greedy"),
        pytest.param("mi300x", SAMPLINGS[1], id="mi300x-sampled", marks=pytest.mark.full),
        pytest.param("gpu", SAMPLINGS[0], id="gpu-greedy", marks=pytest.mark.gpu),
        pytest.param("gpu", SAMPLINGS[1], id="gpu-sampled", marks=pytest.mark.gpu),
    ],
    indirect=["machine"],
    scope="module",
)
def test_right_drafts_are_all_accepted_in_one_launch(exact, plain, options):
    exact.generate(PROMPT, 1)  # A step that still reads the prompt has no rows to spare.
    before = exact._runner.memory.launches
    reply = exact.generate(PROMPT, 12, **options)
    assert reply == plain.generate(PROMPT, 12, **options)
    assert (reply.drafted, reply.accepted, reply.acceptance) == (9, 9, 1.0)
    assert exact._runner.memory.launches == before + 1


@pytest.mark.parametrize(
    "options",
    cases(SAMPLINGS, quick=SAMPLINGS[:1], others=pytest.mark.full_on_cpu),
    ids=["greedy", "sampled", "filtered"],
)
@quick_on("mi300x")
def test_wrong_drafts_are_rolled_back(rough, plain, tiny, options):
    """The reply crosses the edge of a page on either vendor, and its window is shorter than a few steps."""
    prompt = random_ids(tiny(MODEL), 57)
    reply = rough.generate(prompt, 16, **options)
    assert reply == plain.generate(prompt, 16, **options)
    assert 0 < reply.accepted < reply.drafted
    assert_same_cache(rough, plain, prompt + reply.token_ids[:-1])
    if not options:
        assert_greedy(tiny(MODEL), prompt, reply.token_ids)


@pytest.mark.parametrize("room", cases(range(1, 7), quick=[3], others=pytest.mark.full_on_cpu))
@quick_on("h200")
@pytest.mark.full_on_cpu
def test_drafts_stop_at_the_end_of_the_context(exact, rough, plain, tiny, room):
    prompt = random_ids(tiny(MODEL), CONTEXT)[:-room]
    expected = plain.generate(prompt, 99)
    assert (len(expected.token_ids), expected.finish_reason) == (room, "length")
    assert exact.generate(prompt, 99) == rough.generate(prompt, 99) == expected
    assert exact.generate(prompt, 99).accepted == room - math.ceil(room / 4)
    assert_same_cache(rough, plain, prompt + expected.token_ids[:-1])


@pytest.mark.parametrize("place", [0, 1, 2, 3])
@quick_on("h200")
def test_an_end_token_inside_an_accepted_run(counter, machine, tmp_path, place):
    folder = copy_with(counter, tmp_path / "model", eos_token_id=13 + place)
    (folder / "generation_config.json").unlink()
    prompt = [*span(10, 20), 11, 12]
    with kogen.load(folder, speculate="lookup", context=256, **machine) as engine:
        reply = engine.generate(prompt, 30)
        assert (reply.token_ids, reply.finish_reason) == (span(13, 13 + place), "stop")
        assert reply.drafted == 3 and reply.accepted == min(place + 1, 3)
        assert engine._runner.launches.slots[0].tokens == prompt + reply.token_ids[:-1]


@quick_on("mi300x")
def test_lookup_follows_the_context_over_an_edit(lookup):
    prompt = [*span(10, 21), 99, *span(23, 36), 10, 11]
    reply = lookup.generate(prompt, 24)
    assert reply.token_ids == span(12, 35)
    # 12-15, 16-19, then 20, 21 and not 99; 23 and 24 have no drafts; then 25-28, 29-32 and 33-35.
    assert (reply.drafted, reply.accepted) == (17, 16)


@quick_on("h200")
def test_lookup_takes_the_longest_match_and_then_the_latest(lookup):
    right, wrong = span(13, 16), [90, 91, 92]
    for prompt in ([7, 11, 12, *right, 11, 12, *wrong, 7, 11, 12], [11, 12, *wrong, 11, 12, *right, 11, 12]):
        lookup.generate(prompt, 1)
        reply = lookup.generate(prompt, 4)
        assert (reply.token_ids, reply.accepted) == (right, 3)
    assert lookup.generate([12, *wrong, 12], 4).drafted == 0  # One token is no match.


@quick_on("h200")
def test_lookup_backs_off_to_the_plain_kernel_and_comes_back(lookup, monkeypatch):
    """The host watches the plain kernel's tokens, so how soon it sees a repeat depends on its pace."""
    prompt, launches = [*span(60, 130), 20], lookup._runner.launches
    monkeypatch.setattr(launches.drafting, "costs", RoundCosts(1e3, (1.2, 1.25, 1.3, 1.35)))
    before = launches.memory.launches
    reply = lookup.generate(prompt, 110)
    assert reply.token_ids == span(21, 130)
    assert launches.memory.launches == before + 3 or lookup.device != "simulator"
    assert reply.drafted == reply.accepted and (reply.accepted > 20 or lookup.device != "simulator")


@pytest.mark.parametrize("draft", ["mistral-long-window", pytest.param("llama-tied-fp16", marks=pytest.mark.full)])
@quick_on("h200")
def test_a_useless_draft_model_of_another_shape_is_given_up(counter, tiny, machine, draft):
    with drafting(counter, tiny(draft), machine, draft_tokens=2) as engine:
        engine._runner.launches.drafting.costs = RoundCosts(1e3, (1.2, 1.25, 1.3), draft=0.2, read=0.2)
        reply = engine.generate([10], 30)
        assert reply.token_ids == span(11, 40)
        assert 3 <= reply.drafted <= 11  # Its credit is 3.1 steps, and each draft loses a third of one or more.
        assert not engine._runner.launches._batched


def lengths(engine, monkeypatch, costs, prompt, tokens, **options):
    """The drafts of each round, at these costs, and the reply's tokens."""
    monkeypatch.setattr(engine._runner.launches, "drafting", Drafting(3, costs, relaunch_us=700.0))
    engine.generate(prompt, 1)
    reply = engine.generate(prompt, tokens, **options)
    made = engine._runner.launches.slots[0].job.made
    firsts = [one for before, one in zip([Made(0), *made], made, strict=False) if not before.accepted]
    return [one.drafted for one in firsts], reply.token_ids


@pytest.mark.parametrize(
    ("costs", "drafts"),
    [
        (RoundCosts(1e3, (1.0, 1.1, 1.2, 4.0), draft=0.1), 2),
        (RoundCosts(1e3, (1.0, 1.1, 3.0, 5.0), draft=0.1), 1),
        (RoundCosts(1e3, (1.0, 1.0, 1.0, 1.0), draft=1.1), 0),
    ],
)
@quick_on("h200")
def test_right_drafts_stop_where_a_row_or_a_pass_is_too_dear(exact, plain, monkeypatch, costs, drafts):
    found, tokens = lengths(exact, monkeypatch, costs, PROMPT, 6, **HOT)
    assert found == [drafts] * (6 // (1 + drafts)) and tokens == plain.generate(PROMPT, 6, **HOT).token_ids


@pytest.fixture(scope="module")
def misleading(counter, tmp_path_factory):
    """A draft model for `counter` that is right from 100 on, and wrong below."""

    def mislead(tensors):
        tensors["lm_head.weight"][:101] = tensors["lm_head.weight"][:101].roll(5, 0)

    return edit_tensors(copy_with(counter, tmp_path_factory.mktemp("misleading") / "draft"), mislead)


@pytest.fixture(scope="module")
def misled(counter, misleading, machine):
    with drafting(counter, misleading, machine) as engine:
        yield engine


@pytest.mark.full_on_cpu
def test_the_length_falls_with_acceptance_and_rises_again(misled, monkeypatch):
    costs = RoundCosts(1e5, (1.0, 1.1, 1.2, 1.3), draft=0.05, read=0.05)
    found, tokens = lengths(misled, monkeypatch, costs, [94], 36)
    assert tokens == span(95, 130)
    assert found[0] == 3 and found[6] == 1 and found[-3] == 3


@quick_on("h200")
def test_lookup_stands_in_for_the_drafter_which_then_catches_up(misled, monkeypatch):
    """The drafter is wrong while the prompt repeats, so only lookup can be right there."""
    prompt = [*span(80, 104), *span(80, 87)]
    found, tokens = lengths(misled, monkeypatch, FREE_ROWS, prompt, 16)
    assert (tokens, found) == (span(88, 103), [3] * 4)
    assert len(misled._runner.launches.slots[0].prefix.draft_tokens) < len(prompt)
    found, tokens = lengths(misled, monkeypatch, FREE_ROWS, prompt, 30)
    assert (tokens, found) == (span(88, 117), [3] * 8)  # Only the round that passes 104 loses drafts.


@pytest.mark.full
def test_each_request_of_a_batch_has_a_length_of_its_own(counter, misleading, machine):
    with drafting(counter, misleading, machine, batch=2) as engine:
        steps = tuple(1 + 0.1 * row for row in range(8))
        engine._runner.launches.drafting = Drafting(3, RoundCosts(1e5, steps, draft=0.02, read=0.02), 700.0)
        wrong, right = engine.generate_batch([kogen.Request([10], 15), kogen.Request([110], 60)])
    assert (wrong.token_ids, right.token_ids) == (span(11, 25), span(111, 170))
    assert right.accepted == right.drafted == 45 and wrong.accepted == 0 and 3 < wrong.drafted < 15


@quick_on("h200")
def test_a_draft_model_that_gives_nan_only_wastes_time(plain, tiny, machine, tmp_path):
    def poison(tensors):
        tensors["model.embed_tokens.weight"][PROMPT[1]] = float("nan")

    with drafting(tiny(MODEL), edit_tensors(copy_with(tiny(MODEL), tmp_path / "draft"), poison), machine) as engine:
        reply = engine.generate(PROMPT, 6)
    assert reply == plain.generate(PROMPT, 6) and reply.acceptance is None


@quick_on("h200")
def test_a_nan_in_a_draft_or_in_an_earlier_request_fails_no_sound_one(counter, machine, tmp_path):
    def poison(tensors):
        tensors["model.embed_tokens.weight"][50] = float("nan")

    folder = edit_tensors(copy_with(counter, tmp_path / "model"), poison)
    draft = copy_with(counter, tmp_path / "draft")  # It will follow 10 with 50.
    edit_tensors(draft, lambda tensors: tensors.update({"lm_head.weight": tensors["lm_head.weight"].roll(39, 0)}))
    with drafting(folder, draft, machine, knobs={"attention_splits": 1}) as engine:  # So tokens share a run.
        before = engine._runner.memory.launches
        assert engine.generate([10], 4).token_ids == span(11, 14)
        assert engine._runner.memory.launches == before + 2
        with pytest.raises(kogen.DeviceError, match="not finite"):
            engine.generate([1, 2, 50, 7], 2)
        assert engine.generate([1, 2, 5], 2).token_ids == [6, 7]


@pytest.mark.full
def test_a_batch_shares_its_spare_rows_among_drafts(plain, tiny, machine):
    folder = tiny(MODEL)
    requests = [kogen.Request(random_ids(folder, 3 + 9 * n, n), 14 - 3 * n, **SAMPLINGS[n % 3]) for n in range(4)]
    with drafting(folder, folder, machine, batch=3) as engine:
        replies = engine.generate_batch(requests)
        assert replies == [plain.generate(**vars(request)) for request in requests]
        assert 0 < replies[0].accepted == replies[0].drafted
        assert_same_cache(engine, plain, requests[-1].prompt + replies[-1].token_ids[:-1])


@pytest.mark.full
def test_a_stream_with_drafts_resumes_after_another_request(rough, plain):
    stream = rough.stream(PROMPT, 20, **SAMPLINGS[1])
    pieces = [next(stream)]
    assert rough.generate([1, 2, 3], 4) == plain.generate([1, 2, 3], 4)
    assert kogen.Reply.of([*pieces, *stream]) == plain.generate(PROMPT, 20, **SAMPLINGS[1])


@quick_on("h200")
def test_a_fixed_length_is_kept_whatever_it_gains(counter, misleading, machine):
    with drafting(counter, misleading, machine, fixed_drafts=True) as engine:
        reply = engine.generate([*span(10, 22), *span(10, 17)], 5)  # Lookup would be right.
    assert (reply.token_ids, reply.accepted) == (span(18, 22), 0) and reply.drafted >= 3 + 2 + 1
    with pytest.raises(kogen.RequestError, match="nothing makes drafts"):
        kogen.load(counter, fixed_drafts=True, **machine)


def test_a_planted_fault_in_the_roll_back_shows(counter, machine, plant):
    plant(r"row.ahead > 0 && !accepted", "false", batch=True)
    with kogen.load(counter, speculate="lookup", context=256, **machine) as engine:
        assert engine.generate([10, 11, 50, 51, 52, 10, 11], 4).token_ids != span(12, 15)


@pytest.mark.full
@pytest.mark.parametrize("name", ["mistral-long-window", "qwen3-head-128", "qwen2-14-over-2", "llama-several-stages"])
def test_runs_across_spans_and_windows(tiny, machine, name):
    folder = tiny(name)
    prompt = random_ids(folder, 9 if "stages" in name else 247)
    with (
        drafting(folder, folder, machine, context=300, draft_tokens=6) as engine,
        kogen.load(folder, context=300, **machine) as plain,
    ):
        reply = engine.generate(prompt, 21)
        assert reply == plain.generate(prompt, 21)
        assert reply.drafted == reply.accepted == 17  # The step that ends the prompt has few rows to spare.
        assert_same_cache(engine, plain, prompt + reply.token_ids[:-1])


def test_a_draft_model_must_share_the_tokenizer_and_fit_the_context(tiny, tmp_path):
    model, draft = (copy_with(tiny("llama"), tmp_path / name) for name in ("model", "draft"))
    for folder in (model, draft):
        add_tokenizer(folder)
    tokenizer = json.loads((draft / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (draft / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(
        kogen.CheckpointError, match="draft cannot draft for model: their tokenizers give 'a' different"
    ):
        kogen.load(model, device="sim", draft=draft)

    sizes = {"n_embd": 32, "n_head": 2, "n_layer": 1, "vocab_size": 67, "model_type": "gpt2"}
    for name, positions in (("long.json", 64), ("short.json", 16)):
        (tmp_path / name).write_text(json.dumps({**sizes, "n_positions": positions}))
    with pytest.raises(kogen.RequestError, match="context is 32, but the draft model has learned 16 positions"):
        kogen.load(tmp_path / "long.json", None, "sim", 1, 32, arch=EXAMPLES / "gpt2.py", draft=tmp_path / "short.json")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch": 0}, "batch must be an integer from 1 to 16, not 0"),
        ({"batch": 17}, "from 1 to 16, not 17"),
        ({"batch": True}, "not True"),
        ({"speculate": "medusa"}, "speculate must be lookup"),
        ({"speculate": "mtp"}, "no MTP layer"),
        ({"speculate": "mtp", "draft": "qwen3-0.6b"}, "not both"),
        ({"speculate": "lookup", "draft_tokens": 16}, "from 1 to 15"),
        ({"draft_tokens": 2}, "nothing makes drafts"),
        ({"draft": "no-such-model"}, "not a file"),
    ],
    ids=str,
)
def test_bad_options_are_refused(options, message):
    for call in (kogen.load, kogen.build):
        with pytest.raises(kogen.KogenError, match=message):
            call("llama-3.2-1b", **options)
