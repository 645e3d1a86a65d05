"""Steps of up to 16 rows, and operands that come through a relay. Neither may change a bit."""

import numpy as np
import pytest
from caches import assert_same_cache
from checkpoints import random_ids
from combinations import on_machines, quick_on
from engines import SAMPLINGS, sharded, tireless
from int4_checkpoints import save_int4

import kogen
from kogen import Request

pytestmark = pytest.mark.usefixtures("few_blocks")
MODEL, CONTEXT = "qwen2-two-classes", 96
FULL, RELAYED = {"rows": 16}, {"rows": 5, "operand": "relayed"}
LEAST_BLOCKS = {"llama-several-stages": 8, "v4-fp8-fp4": 6}


def with_room(machine, case, knobs):
    """The fewer the blocks, the more of each row one keeps, and the MI300X's LDS is small."""
    crowded = machine.get("target") == "mi300x" and knobs == FULL and case in LEAST_BLOCKS
    return machine | {"knobs": {"blocks": LEAST_BLOCKS[case]}} if crowded else machine


def assert_same_logits(folder, machine, knobs, tokens=21, **options):
    """The tokens fill one step, and leave rows idle in another."""
    ids, found = random_ids(folder, tokens), []
    machine = {"knobs": {}} | machine
    for own in ({"rows": 1}, knobs):
        with kogen.load(folder, **machine | {"knobs": machine["knobs"] | own}, **options) as engine:
            found.append(engine.logits(ids))
    assert np.isfinite(found[0]).all() and found[0].std() > 0.1
    np.testing.assert_array_equal(*found)


@on_machines(
    ["case", "knobs"],
    [
        ("llama-several-stages", FULL),
        ("llama-several-stages", RELAYED),
        ("llama-tied-fp16", {"rows": 11}),  # Its norms are sweeps of their own.
        ("qwen3-two-classes", FULL | {"exchange": "counter", "stream": "direct"}),
        ("qwen3-moe", FULL),
        ("mixtral-several-stages", {"rows": 13}),
        ("deepseek-v3", FULL),
        ("deepseek-v4", FULL),
    ],
    quick=[("mi300x", "mixtral-several-stages", {"rows": 13})],
)
def test_logits_do_not_depend_on_the_rows(tiny, machine, case, knobs):
    assert_same_logits(tiny(case), with_room(machine, case, knobs), knobs)


@on_machines(
    ["case", "knobs"],
    [
        ("fbgemm-several-stages", FULL),
        ("fp8-blocks", RELAYED),
        ("mxfp4-several-stages", {"rows": 10}),
        ("nvfp4-modelopt", FULL),
        ("v4-fp8-fp4", FULL),
    ],
)
def test_nor_do_those_of_quantised_weights(tiny_quantised, machine, case, knobs):
    assert_same_logits(tiny_quantised(case)[0], with_room(machine, case, knobs), knobs)


@on_machines(["case", "knobs"], [("w4a16-zero-points-32", FULL), ("several-chunks", RELAYED), ("gptq-act-order", FULL)])
def test_nor_do_those_of_int4(tmp_path, machine, case, knobs):
    assert_same_logits(save_int4(tmp_path, case)[0], machine, knobs)


@on_machines(["knobs"], [(FULL,), (RELAYED,)])
def test_nor_do_those_of_lossless_weights(tiny, machine, knobs):
    case = "llama-several-stages"
    assert_same_logits(tiny(case), with_room(machine, case, knobs), knobs, weights="lossless")


@pytest.mark.full
def test_nor_do_those_of_several_ranks(tiny, machine):
    assert_same_logits(tiny("gpt-oss"), sharded(machine, 2), FULL)


@pytest.mark.full
def test_a_relay_outlasts_its_tags(tiny, machine):
    """A packet's words have three bits of the tag, which come round after 16 uses."""
    assert_same_logits(tiny("llama"), machine, {"rows": 2, "operand": "relayed"}, tokens=41)


@pytest.fixture(scope="module")
def alone(tiny, machine):
    with kogen.load(tiny(MODEL), context=CONTEXT, **machine) as engine:
        yield engine


@pytest.fixture(scope="module")
def engine(tiny, machine):
    with kogen.load(tiny(MODEL), context=CONTEXT, batch=16, draft=tiny(MODEL), draft_tokens=15, **machine) as engine:
        yield tireless(engine)


@quick_on("h200")
def test_sixteen_requests_each_get_what_they_would_alone(engine, alone, tiny):
    requests = [Request(random_ids(tiny(MODEL), 1 + n % 2, n), 2 + n % 2, **SAMPLINGS[n % 3]) for n in range(16)]
    assert engine.generate_batch(requests) == [alone.generate(**vars(request)) for request in requests]


@quick_on("h200")
def test_a_step_accepts_fifteen_drafts(engine, alone, tiny):
    prompt = random_ids(tiny(MODEL), 21)  # The step's rows then lie in two pages.
    reply = engine.generate(prompt, max_tokens=17)
    assert reply.token_ids == alone.generate(prompt, max_tokens=17).token_ids
    assert reply.accepted == reply.drafted == 15
    assert_same_cache(engine, alone, prompt + reply.token_ids[:-1])


@pytest.mark.full
@pytest.mark.parametrize(
    ("shape", "target", "weights"),
    [("llama-3.1-8b", "h200", "int4"), ("gpt-oss-20b", "h200", None), ("llama-3.2-1b", "mi300x", "fp8")],
)
def test_sixteen_rows_compile_with_the_default_knobs(shape, target, weights, caplog):
    assert kogen.build(shape, target, batch=16, weights=weights).resources.spill_bytes == 0
    assert "the default knobs spill" not in caplog.text
