"""The winner's file, and how builds and loads pick it up."""

import json
from pathlib import Path

import pytest
from builds import edit, instant_compiler, invoke, save_config

import kogen
from kogen import resources
from kogen.compiler import pipeline
from kogen.compiler.spec import BuildSpec
from kogen.compiler.tuned_file import Measured, TunedFor, Winner, read_winner, shapes_of, write_winner
from kogen.compiler.tuned_lookup import Kernel
from kogen.models.shapes import SHAPES
from kogen.models.source import open_model
from kogen.target.loading import load_target

FILE = Path("tuned/small-h200.yaml")
KNOBS = {"copies_in_flight": 5, "poll_delay_cycles": 77}
SHIPPED = sorted(resources.TUNED.glob("*.yaml"))


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(pipeline, "compile_kernel", instant_compiler)
    monkeypatch.setattr(resources, "TUNED", tmp_path / "shipped")
    save_config(Path("small.json"))


def save_winner(path=FILE, knobs=KNOBS, model="small.json", sms=132, **kernel):
    subject = TunedFor(
        shapes=shapes_of(open_model(model, None, False).graph), weight_type="bf16", sms=sms, position=128, **kernel
    )
    measured = Measured(
        card="a card", command="kogen tune", us_per_token=9, default_us_per_token=10, candidates_timed=3
    )
    winner = Winner(format=1, model=model, target="h200", tuned_for=subject, knobs=knobs, measured=measured)
    write_winner(Path(path), winner)
    return winner


def delay(model="small.json", target="h200", **options):
    return kogen.build(model, target, **options).schedule.stream.poll_delay_cycles


def test_a_build_uses_the_file_and_says_so():
    assert save_winner() == read_winner(FILE)
    assert list(FILE.parent.iterdir()) == [FILE]
    result = invoke("build", "small.json", "--target", "h200", "--set", "copies_in_flight=2", "-o", "out")
    assert result.stderr == f"note: using {FILE}: poll_delay_cycles=77\n"
    assert "copies_in_flight=2" in result.stdout and "delay_cycles=77" in result.stdout
    assert "--set copies_in_flight=2  # tuned: poll_delay_cycles=77`" in Path("out/kernel.cu").read_text()
    assert delay(tuned=False) != 77


def test_the_project_comes_before_the_shipped_files(caplog):
    save_winner("shipped/any.yaml", {"poll_delay_cycles": 55})
    assert delay() == 55 and "using the shipped any.yaml" in caplog.text
    save_winner(sms=100)
    assert delay() == 55
    save_winner()
    assert delay() == 77
    save_winner(knobs={})
    assert delay() == delay(tuned=False)


def test_each_kernel_takes_only_its_own_file(caplog):
    kernels = {1: {}, 2: {"tp": 2}, 3: {"rows": 4}, 4: {"tp": 2, "rows": 4}}
    for cycles, kernel in kernels.items():
        save_winner(f"tuned/{cycles}.yaml", {"poll_delay_cycles": cycles}, **kernel)
    assert [delay(), delay(tp=2), delay(batch=4), delay(tp=2, speculate="lookup", draft_tokens=3)] == [*kernels]
    assert not {delay(tp=4), delay(batch=2), delay(tp=2, shared_gpu=True), delay(batch=4, tuned=False)} & {*kernels}
    save_winner("tuned/0.yaml", {"poll_delay_cycles": 5, "warps": 4}, rows=2)
    assert delay(batch=2) != 5 and "warps must be as in the kernel for one request" in caplog.text


def test_shapes_decide_and_names_do_not():
    save_winner("tuned/llama-3.2-1b-h200.yaml", model="llama-3.2-1b")
    assert read_winner(Path("tuned/llama-3.2-1b-h200.yaml")).tuned_for.shapes == (
        "16 layers, 32/8 heads of 64, 32 of 512x2048, 32 of 2048x2048, 16 of 2048x8192, 32 of 8192x2048, "
        "1 of 128256x2048"
    )

    def checkpoint(**changes):
        return save_config(Path("Mine/config.json"), **{**SHAPES["llama-3.2-1b"], **changes}).parent

    assert delay(checkpoint(rms_norm_eps=1e-6, max_position_embeddings=4096, torch_dtype="bfloat16")) == 77
    assert delay(checkpoint(), "h100") != 77
    for change in ({"dtype": "float16"}, {"num_hidden_layers": 15}, {"intermediate_size": 4096}):
        assert delay(checkpoint(**change)) != 77


@pytest.mark.parametrize(
    ("saved", "explicit", "note"),
    [
        ({"sms": 144}, {}, "tuned for 144 SMs, not 132"),
        ({}, {"rows": 4}, "tuned for rows=1, not 4"),
        ({}, {"stream": "direct"}, "tuned for stream=bulk, not direct"),
        ({}, {"ring_stages": 2}, "do not fit: copies_in_flight is 5"),
        ({"knobs": {"ring_stages": 64}}, {}, "do not fit: a block needs"),
    ],
)
def test_a_file_that_does_not_fit_is_left_out(caplog, saved, explicit, note):
    without = kogen.build("small.json", "h200", knobs=explicit)
    save_winner(**saved)
    assert kogen.build("small.json", "h200", knobs=explicit) == without
    assert note in caplog.text


def test_a_fault_in_explicit_knobs_is_not_blamed_on_the_file(caplog):
    save_winner()
    with pytest.raises(kogen.ScheduleError, match="blocks is 133"):
        delay(knobs={"blocks": 133})
    assert not caplog.text


def test_it_shows_in_generated_in_the_check_and_in_a_diff():
    Path("kogen.yaml").write_text("format: 1\nbuilds:\n  - {model: small.json, target: h200}\n")
    invoke("build")
    save_winner()
    check = invoke("build", "--check")
    assert check.exit_code == 1 and "tuned knobs: copies_in_flight=5 poll_delay_cycles=77 (new)" in check.stdout
    invoke("build")
    assert invoke("build", "--no-tuned").exit_code == invoke("build", "--check").exit_code == 0
    assert "-> 77" in invoke("diff", "build", "generated").stdout
    refused = invoke("build", "--no-tuned", "-o", "generated/small-h200")
    assert refused.exit_code == 1 and "whose settings differ" in refused.stderr


def test_a_diff_gives_the_predicted_time():
    for folder, blocks in (("a", 128), ("b", 64)):
        invoke(
            "build",
            "llama-3.2-1b",
            "--target",
            "h200",
            "--set",
            f"blocks={blocks}",
            "--set",
            "copies_in_flight=1",
            "-o",
            folder,
        )
    a, b = (json.loads(Path(folder, "resources.json").read_text())["predicted_us_per_token"] for folder in "ab")
    assert b > a == round(a, 1)
    assert f"predicted us a token: {a} -> {b} ({b / a - 1:+.1%})" in invoke("diff", "a", "b").stdout


def test_tuned_knobs_that_spill_are_dropped_by_the_build_and_by_the_check(monkeypatch):
    def spilling(source, schedule):
        if schedule.stream.poll_delay_cycles == 77:
            raise kogen.ToolchainError("it spills")
        return instant_compiler(source, schedule)

    save_winner()
    words = ("build", "small.json", "--target", "h200", "-o", "out")
    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "compile_kernel", spilling)
        result = invoke(*words, "--json")
        assert f"going on without {FILE}, whose knobs do not fit: it spills" in result.stderr
        assert "tuned" not in json.loads(result.stdout)
        assert invoke(*words, "--check").exit_code == 0
    assert invoke(*words, "--check").exit_code == 1


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("copies_in_flight", "copies_in_fligt", r":11: knobs.copies_in_fligt: .*did you mean copies_in_flight"),
        ("flight: 5", "flight: 0", r":11: knobs.copies_in_flight: .*from 1 to 64"),
        ("copies_in_flight", "rows", r":11: knobs.rows: rows is not tuned"),
        ("copies_in_flight", "poll_delay_cycles", r":12: poll_delay_cycles: repeats the key on line 11"),
        ("format: 1", "format: 2", r":2: format: version 2 needs a newer kogen"),
        ("sms: 132", "sms: many", r":8: tuned_for.sms: .*integer"),
        ("target:", "targit:", r":4: targit: .*did you mean target"),
    ],
)
def test_a_bad_file_is_named_with_its_line_and_key(caplog, old, new, message):
    save_winner()
    edit(FILE, old, new)
    with pytest.raises(kogen.KogenError, match=f"{FILE}{message}.*--no-tuned"):
        delay()
    untuned = delay(tuned=False)
    FILE.rename("tuned/another-h200.yaml")
    assert delay() == untuned and "passed over" in caplog.text


def test_a_file_as_windows_and_people_write_it():
    winner = save_winner(knobs={**KNOBS, "stream": "bulk"})
    text = FILE.read_text().replace("copies_in_flight: 5", "copies-in-flight: '5'").replace("bulk", "Bulk")
    FILE.write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    assert read_winner(FILE) == winner


def test_the_shipped_files_are_for_bundled_shapes_and_fit(monkeypatch, caplog):
    save_winner("shipped/llama-3.2-1b-h200.yaml", model="llama-3.2-1b")
    for path in (Path("shipped/llama-3.2-1b-h200.yaml"), *SHIPPED):
        monkeypatch.setattr(resources, "TUNED", path.parent)
        winner, target = read_winner(path), load_target(read_winner(path).target)
        kernel = Kernel(winner.tuned_for.tp, winner.tuned_for.rows)
        spec = BuildSpec.of(winner.model, target=target, tp=kernel.tp, batch=kernel.rows)
        tuning = pipeline.render(spec).planned.tuning
        assert path.stem == kernel.file_name(spec.name) and winner.measured
        assert (tuning.knobs if tuning else {}) == winner.knobs
    assert "not using" not in caplog.text
