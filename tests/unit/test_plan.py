"""`kogen plan`: its figures, its drawing and its picture."""

import json
import statistics
from xml.etree import ElementTree

import pytest
from builds import invoke

from kogen.compiler import tuned_lookup
from kogen.compiler.spec import BuildSpec
from kogen.models.shapes import SHAPES
from kogen.plan.chip import lay_out
from kogen.plan.forecast import forecast
from kogen.schedule.cost import predict
from kogen.target.loading import bundled_targets, load_target

SMALL = {**SHAPES["llama-3.2-1b"], "num_hidden_layers": 2, "vocab_size": 4096}
SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture
def config(tmp_path):
    def write(name="config.json", **changes):
        (tmp_path / name).write_text(json.dumps({**SMALL, **changes}))
        return tmp_path / name

    return write


def plan(*words):
    return invoke("plan", "--target", "h200", *words)


def figures(*words):
    return json.loads(plan(*words, "--json").stdout)


def test_the_default_is_the_mean_over_the_positions_of_bench(config):
    found, schedule = figures(config()), forecast(BuildSpec(config(), load_target("h200")), 0, 1).schedule
    predicted, positions = found["predicted"], range(128, 256)
    assert (found["position"], found["tokens"]) == (128, 128)
    assert found["bytes_per_token"] == statistics.mean(map(schedule.bytes_per_token, positions))
    us = statistics.mean(predict(schedule, position).us_per_token for position in positions)
    assert predicted["us_per_token"] == pytest.approx(us, rel=0.005)
    assert sum(task["us"] for task in predicted["tasks"]) == pytest.approx(predicted["us_per_token"])
    assert predicted["share"] == pytest.approx(found["bytes_per_token"] / us / predicted["read_gb_s"] / 1e3, rel=0.005)
    assert figures(config(), "--position", 20_000)["predicted"]["us_per_token"] > us


@pytest.mark.parametrize("target", bundled_targets(), ids=lambda target: target.name)
def test_predictions_are_labelled_and_the_picture_has_every_sm(config, tmp_path, target):
    picture = tmp_path / "new" / "plan.svg"
    text = plan(config("<a&b>.json"), "--target", target.name, "-o", picture).stdout
    found = figures(config(), "--target", target.name)
    root = ElementTree.parse(picture).getroot()
    assumed = target.name not in ("h100", "h200")
    for words in (text, "\n".join(root.itertext())):
        assert f"predicted: {found['predicted']['us_per_token']:,.1f} us a token" in words and "<a&b>.json" in words
        assert ("calibrated on another card" in words) == assumed == found["predicted"]["costs_assumed"]
        assert ("hardware's choice" in words) == (target.vendor == "nvidia")
        assert ("exchange copy 3" in words) == (target.name == "mi300x")
    styles = [box.get("class") for box in root.iter(f"{SVG}rect") if box.find(f"{SVG}title") is not None]
    assert (styles.count("block"), styles.count("idle")) == (found["blocks"], target.compute.sms - found["blocks"])
    bar = [float(box.get("width")) for box in root.iter(f"{SVG}rect") if box.get("class") == "task"]
    layer = [task["us"] for task in found["predicted"]["tasks"] if task["routine"] == "layer"]
    assert [width / sum(bar) for width in bar] == pytest.approx([us / sum(layer) for us in layer], abs=1e-3)


def test_the_longest_context_fits_and_one_token_more_does_not(config):
    model = config(num_hidden_layers=16)
    longest = figures(model)["fit"]["longest_context"]
    assert figures(model, "--context", longest)["fit"]["fits"]
    over = figures(model, "--context", longest + 1)
    assert not over["fit"]["fits"] and over["fit"]["longest_context"] == longest and over["predicted"]


def test_weights_that_do_not_fit_are_counted(config, tmp_path):
    words = config(num_hidden_layers=26, intermediate_size=81920), "--target", "rtx4090"
    found, result = figures(*words), plan(*words, "-o", tmp_path / "plan.svg")
    assert found["fit"]["weight_bytes"] > found["fit"]["memory_bytes"] == load_target("rtx4090").memory.bytes
    assert found["predicted"] is None and found["fit"]["longest_context"] == 0
    assert result.exit_code == 0 and "does not fit, by" in result.stdout and "us a token" not in result.stdout
    assert "does not fit, by" in (tmp_path / "plan.svg").read_text()


def test_tuned_knobs_apply_as_in_a_build(config, monkeypatch):
    monkeypatch.setattr(
        "kogen.compiler.scheduling.find_tuning", lambda *_: tuned_lookup.Tuning("a file", {"blocks": 96})
    )
    assert (figures(config())["blocks"], figures(config())["tuned"]) == (96, {"blocks": 96})
    assert figures(config(), "--no-tuned")["blocks"] != 96


def test_blocks_share_all_matrices_and_a_kv_head_stays_on_one_xcd(config):
    knobs = {"attention_slices": 1, "head_filter": "int8"}
    schedule = forecast(BuildSpec(config(), load_target("mi300x"), knobs=knobs), 0, 1).schedule
    chip = lay_out(schedule, 600)
    layer = 2048 * (2 * 2048 + 2 * 512 + 3 * 8192)
    assert sum(block.weight_bytes for block in chip.blocks) == 2 * 2 * layer + 4096 * (2048 + 8)  # An int8 head.
    for head, xcd in enumerate(cluster for side in chip.sides for cluster in side.clusters):
        assert {block.kv_heads for block in xcd.blocks} <= {(head,), ()}
        assert [n for n, block in enumerate(xcd.blocks) if block.attends] == list(range(5))


@pytest.mark.parametrize(("position", "blocks"), [(0, 2), (255, 2), (256, 3), (895, 7), (896, 4), (9000, 7)])
def test_a_context_goes_to_slices_then_to_a_few_blocks_and_then_to_all(config, position, blocks):
    knobs = {"attention_splits": 7, "attention_slices": 2}
    schedule = forecast(BuildSpec(config(), load_target("mi300x"), knobs=knobs), 0, 1).schedule
    xcd = lay_out(schedule, position).sides[0].clusters[0]
    assert [block.index for block in xcd.blocks if block.attends] == list(range(blocks))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--context", 100], "position 128 is beyond a context of 100"),
        (["--context", 0], "context must be an integer from 1"),
        (["--position", 10**12], "lower --position"),
        (["--set", "blocks=999"], "132 SMs"),
        (["--tp", 3], "must be 1, 2, 4 or 8"),
        (["--emulate-link", 3], "give --tp above 1"),
        (["--tp", 2, "--emulate-link", "nan"], "takes from 0 to"),
        (["--scaling", "--tp", 1], "leave out --tp"),
        (["--scaling", "--shared-gpu"], "leave out --tp"),
        (["--scaling", "--emulate-link", 0], "leave out --tp"),
        (["--scaling", "--set", "blocks=999", "-o", "plan.svg"], "132 SMs"),
        (["-o", "plan.png"], "ends in .svg"),
        (["-o", "config.json/plan.svg"], "is not a folder that you can write in"),
        (["-o", "x" * 300 + ".svg"], "File name too long"),
    ],
)
def test_bad_input(config, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    result = plan(config(), *words)
    assert result.exit_code == 1 and message in result.stderr and not result.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["config.json"]


def test_all_experts_must_fit_and_a_token_reads_the_chosen(config):
    def experts(count, chosen, *words):
        sizes = {"model_type": "mixtral", "num_local_experts": count, "num_experts_per_tok": chosen}
        return figures(config(**sizes), *words)

    few, more, busier, in_fp8 = experts(8, 2), experts(16, 2), experts(8, 3), experts(8, 2, "--weights", "fp8")
    expert, router_row, attention = (2 * size * 2048 for size in (3 * 8192, 1, 2 * 2048 + 2 * 512))  # In both layers.
    assert more["fit"]["weight_bytes"] - few["fit"]["weight_bytes"] == 2 * 8 * (expert + router_row)
    assert more["bytes_per_token"] - few["bytes_per_token"] == 2 * 8 * router_row
    assert busier["bytes_per_token"] - few["bytes_per_token"] == 2 * expert
    assert few["bytes_per_token"] - in_fp8["bytes_per_token"] == 2 * expert + attention
