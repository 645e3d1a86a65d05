"""`kogen plan` with several ranks."""

import json
from xml.etree import ElementTree

import pytest
import yaml
from builds import invoke

from kogen.compiler.parallelism import Parallelism
from kogen.compiler.spec import BuildSpec
from kogen.models.shapes import SHAPES
from kogen.plan.chip import lay_out
from kogen.plan.forecast import forecast
from kogen.resources import TARGETS
from kogen.target.loading import load_target

PLAIN = {**SHAPES["llama-3.2-1b"], "num_hidden_layers": 2, "vocab_size": 4096}
LANES = {**SHAPES["laneformer-2b"], "num_hidden_layers": 4, "vocab_size": 4096, "swa_layers": [0]}
FIXED_CONTEXT = "--context", 8192  # The default one is cut to what fits.
SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture
def config(tmp_path):
    def write(shape=PLAIN, **changes):
        (tmp_path / "config.json").write_text(json.dumps({**shape, **changes}))
        return tmp_path / "config.json"

    return write


@pytest.fixture
def card(tmp_path):
    def write(**sections):
        descriptor = yaml.safe_load((TARGETS / "h200.yaml").read_text())
        changed = {name: {**descriptor[name], **changes} for name, changes in sections.items()}
        (tmp_path / "card.yaml").write_text(yaml.safe_dump({**descriptor, **changed}))
        return "--target", tmp_path / "card.yaml"

    return write


def plan(*words):
    return invoke("plan", "--target", "h200", "--tokens", 1, *words)


def figures(*words):
    return json.loads(plan(*words, "--json").stdout)


def test_sizes_are_per_gpu_and_the_link_is_named(config):
    one, four, shared = (figures(config(), *words) for words in ([], ["--tp", 4], ["--tp", 4, "--shared-gpu"]))
    counts = [(found["gpus"], found["ranks"], found["ranks_per_gpu"]) for found in (one, four, shared)]
    assert counts == [(1, 1, 1), (4, 4, 1), (1, 4, 4)]
    assert 4 * four["bytes_per_token"] == shared["bytes_per_token"] == pytest.approx(one["bytes_per_token"], rel=0.01)
    assert (one["link"], four["link"]["kind"], shared["link"]["kind"]) == (None, "nvlink", "memory")
    assert four["link"]["latency_us"] == load_target("h200").link.latency_ns / 1e3
    text = plan(config(), "--tp", 4).stdout
    assert "on 4 x h200" in text and "MB per GPU" in text and "GB per GPU (weights" in text
    assert "assumed latency" in text and "fitted to an emulated link" in text
    assert f"{four['predicted']['link_exposed_us']:,.1f} us a token exposed" in text
    assert not any(words in plan(config()).stdout for words in ("per GPU", "link", "ranks"))


def test_a_slow_link_is_exposed_at_every_sum_unless_they_are_delayed(config):
    instant, slow = (figures(config(), "--tp", 8, "--emulate-link", us) for us in (0, 100))
    assert slow["link"] == {"kind": "emulated", "latency_us": 100, "latency_assumed": False}
    instant, slow = instant["predicted"], slow["predicted"]
    longer = slow["link_exposed_us"] - instant["link_exposed_us"]  # Bytes take time even without latency.
    assert longer == pytest.approx(slow["us_per_token"] - instant["us_per_token"])
    assert slow["link_exposed_us"] == pytest.approx((2 * 2 + 1) * 100, rel=0.03)  # Two sums a layer, and the vote.
    assert slow["bottleneck"] == "link" != instant["bottleneck"]
    assert figures(config(LANES), "--tp", 8, "--emulate-link", 5)["predicted"]["link_exposed_us"] == pytest.approx(5)


def test_the_advice_names_the_fewest_gpus_that_fit(config, card):
    needed = figures(config(), *FIXED_CONTEXT, "--tp", 4)["fit"]["needed_bytes"]
    words = config(), *FIXED_CONTEXT, *card(memory={"bytes": needed})
    assert [figures(*words, "--tp", tp)["fit"]["fewest_gpus"] for tp in (1, 2, 4)] == [4, 4, None]
    assert "4 GPUs; give --tp 4, without --shared-gpu" in plan(*words, "--tp", 8, "--shared-gpu").stdout
    assert figures(config(), *FIXED_CONTEXT, *card(memory={"bytes": needed - 1}))["fit"]["fewest_gpus"] == 8
    few_links = card(memory={"bytes": needed}, link={"topology": "mesh", "peers": 1})
    assert "no --tp makes it fit" in plan(config(), *FIXED_CONTEXT, *few_links).stdout


def test_the_chip_has_the_blocks_of_every_hosted_rank(config, tmp_path):
    schedule = forecast(BuildSpec(config(LANES), load_target("mi300x"), parallel=Parallelism(2)), 0, 1).schedule
    chip = lay_out(schedule, 0)
    assert sum(block.weight_bytes for block in chip.blocks) == pytest.approx(schedule.bytes_per_token(0), rel=0.002)
    for number, xcd in enumerate(cluster for side in chip.sides for cluster in side.clusters):
        assert {(block.rank, block.kv_heads) for block in xcd.blocks} == {(number // 2, (number,))}
    words = config(LANES), "--target", "mi300x", "--tp", 2
    assert "rank 3" in plan(*words, "-o", tmp_path / "plan.svg").stdout
    labels = [text.text for text in ElementTree.parse(tmp_path / "plan.svg").iter(f"{SVG}text")]
    assert [labels.count(f"r{rank}") for rank in range(5)] == [schedule.grid.blocks] * 4 + [0]
    assert figures(*words)["blocks"] == 4 * schedule.grid.blocks


@pytest.mark.parametrize(
    ("shape", "written", "changed"),
    [
        (PLAIN, "TP", "DTP"),
        ({**LANES, "use_early_comm": True}, "DTP", "TP"),
        ({**LANES, "broadcast_delay": 0}, "TP", "DTP"),
    ],
    ids=["plain", "delayed", "undelayed lanes"],
)
def test_the_column_as_written_is_the_plan_for_that_count(config, shape, written, changed):
    found, text = figures(config(shape), "--scaling"), plan(config(shape), "--scaling").stdout
    assert found["as_written"] == written.lower() and [point["gpus"] for point in found["scaling"]] == [1, 2, 4, 8]
    speeds = {scheme: one["tokens_per_s"] for scheme, one in found["scaling"][-1]["predicted"].items()}
    assert speeds[written.lower()] == figures(config(shape), "--tp", 8)["predicted"]["tokens_per_s"]
    assert speeds["dtp"] > 1.05 * speeds["tp"]
    assert f"\n{written} is the model as written" in text and f"\n{changed} changes the function" in text
    assert ["8", f"{speeds['tp']:,.0f}", f"{speeds['dtp']:,.0f}"] in [line.split()[:3] for line in text.splitlines()]


def test_counts_that_cannot_run_say_why_and_are_not_plotted(config, card, tmp_path):
    needed = figures(config(), *FIXED_CONTEXT, "--tp", 2)["fit"]["needed_bytes"]
    small = card(memory={"bytes": needed}, link={"topology": "mesh", "peers": 3})
    words = config(), *FIXED_CONTEXT, "--scaling", *small
    one, two, four, eight = figures(*words, "-o", tmp_path / "plot.svg")["scaling"]
    assert one["predicted"] is eight["predicted"] is two["why_not"] is None
    root = ElementTree.parse(tmp_path / "plot.svg").getroot()
    for text in (plan(*words).stdout, "\n".join(root.itertext())):
        assert "1 GPU: does not fit, by" in text and "links to 3 peers" in text and "Predicted tokens/s" in text
    ticks = {text.text: float(text.get("y")) for text in root.iter(f"{SVG}text") if text.get("text-anchor") == "end"}
    top, zero = min(ticks, key=ticks.get), next(float(r.get("y")) for r in root if r.get("class") == "axis")
    per_pixel = int(top.replace(",", "")) / (ticks["0"] - ticks[top])
    plotted = [(zero - float(dot.get("cy"))) * per_pixel for dot in root.iter(f"{SVG}circle")]
    speeds = [point["predicted"][scheme]["tokens_per_s"] for scheme in ("tp", "dtp") for point in (two, four)]
    assert plotted == pytest.approx(speeds, abs=per_pixel)


def test_scaling_survives_too_few_lanes_and_a_card_that_nothing_fits(config, card, tmp_path):
    words = config(LANES, num_lanes=4), "--scaling", *card(memory={"bytes": 10**8})
    text = plan(*words, "-o", tmp_path / "plot.svg").stdout
    assert "4 GPUs: does not fit" in text and "8 GPUs: the model's 4 lanes cannot be sharded" in text
    assert "circle" not in (tmp_path / "plot.svg").read_text()
