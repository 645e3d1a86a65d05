"""Trained drafters against their makers' classes, round by round. That is why published acceptance carries over."""

import functools
import json

import pytest
from checkpoints import EXAMPLES, copy_with, save_checkpoint
from combinations import on_devices, on_machines, with_ranks
from drafters import DRAFTERS, HOT, INPUTS, OUTPUTS, TARGET, record_rounds, round_accuracies
from engines import sharded, tireless
from mtp_layers import MTP_CASES, mtp_logits, save_with_mtp

import kogen

pytestmark = pytest.mark.usefixtures("few_blocks")
KINDS = ("eagle3-normed", "dflash-zlab", "dflash-zlab-16", "dflash-zlab-window", "dspark")  # The others vary these.


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("target"), **TARGET)


@pytest.fixture(scope="module")
def made(target, tmp_path_factory):
    return functools.cache(lambda name: DRAFTERS[name](tmp_path_factory.mktemp(name), target))


def accuracies(drafter, folder=None, length=9, **options):
    options["draft_tokens"] = None if hasattr(drafter.module, "block_size") else 4
    with kogen.load(drafter.target, draft=folder or drafter.folder, **options) as engine:
        return round_accuracies(record_rounds(tireless(engine), drafter.target, length), drafter.logits)


@on_devices(
    ["name"],
    [(name,) for name in KINDS],
    by_turns=[(name,) for name in DRAFTERS if name not in KINDS],
    quick=[("h200", "dflash-zlab"), ("gpu", "dflash-zlab")],
)
def test_each_round_has_the_makers_logits(made, name, device):
    results = accuracies(made(name), device=device, prefill=False)
    assert all(result.passed for result in results), results


@on_machines(["name", "tp"], by_turns=with_ranks(["eagle3-normed", "dflash-zlab", "dspark"]))
def test_so_it_has_after_prefill_and_on_ranks(made, name, tp, machine):
    results = accuracies(made(name), length=40, prefill=True, **(sharded(machine, tp) if tp > 1 else machine))
    assert all(result.passed for result in results), results


@on_devices(
    ["name", "section", "key", "ids"],
    by_turns=[
        ("eagle3", None, "eagle_aux_hidden_state_layer_ids", INPUTS),
        ("eagle3-specforge", "eagle_config", "eagle_aux_hidden_state_layer_ids", OUTPUTS),
        ("dflash-zlab", "dflash_config", "target_layer_ids", OUTPUTS),
        ("dspark", None, "aux_hidden_state_layer_ids", INPUTS),
    ],
)
def test_one_layer_id_that_is_off_by_one_fails(made, name, section, key, ids, device, tmp_path):
    drafter, wrong = made(name), {key: [ids[0], ids[1] + 1, ids[2]]}
    if section:
        wrong = {section: json.loads((drafter.folder / "config.json").read_text())[section] | wrong}
    results = accuracies(drafter, copy_with(drafter.folder, tmp_path / name, **wrong), device=device, prefill=False)
    assert not any(result.passed for result in results), results


@pytest.mark.full
@pytest.mark.parametrize("name", MTP_CASES)
def test_an_mtp_layer_that_drafts_again_and_again_has_the_makers_logits(name, device, tmp_path):
    folder = save_with_mtp(tmp_path, name)
    with kogen.load(folder, device=device, speculate="mtp", draft_tokens=4, prefill=False) as engine:
        rounds = record_rounds(tireless(engine), folder, tokens=20, margin=5)
    results = round_accuracies(rounds, functools.partial(mtp_logits, folder))
    assert {len(one.drafts) for one in rounds} == {4} and all(result.passed for result in results), results


@pytest.mark.full
def test_a_kind_from_a_file_drafts_and_changes_no_reply(target, device, tmp_path):
    (settings := tmp_path / "config.json").write_text('{"layers": [1, 4], "intermediate_size": 40}')
    own = {"draft": settings, "arch": EXAMPLES / "mlp_drafter.py"}
    with kogen.load(target, device=device) as plain, kogen.load(target, device=device, **own) as engine:
        reply = tireless(engine).generate([5, 9, 100], 20, **HOT)
        assert reply == plain.generate([5, 9, 100], 20, **HOT) and 0 < reply.accepted < reply.drafted
