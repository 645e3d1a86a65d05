"""`python -m benchmarks.figures`, with a script in place of the commands that need a GPU."""

import json
import sys
import threading
from contextlib import closing
from importlib import import_module
from types import SimpleNamespace

import click
import pytest
from click.testing import CliRunner

import kogen.cli
from benchmarks import turns
from benchmarks.figures import __main__ as command
from benchmarks.figures import row, running
from benchmarks.figures.columns import COLUMNS
from benchmarks.figures.tables import rewrite, rows_of

COMMANDS = """
import json, os, pathlib, sys, time
words, ready = sys.argv[1:], pathlib.Path(os.environ["KOGEN_TURN"])
with open(LOG, "a") as log:
    log.write(" ".join(words) + "\\n")
if "unknown" in words:
    sys.exit("Error: no such model")
if "plan" not in words:
    ready.touch()
    input()
    time.sleep(60 * ("hangs" in words))
    card = ready.with_name("card")
    card.mkdir()  # Fails if another is being timed.
    time.sleep(0.1)
    card.rmdir()
parts = {"all": {"first": {"ratio": 1.5}, "second": {}}}
print(json.dumps({"us_per_token": 1250.0, "predicted": {"us_per_token": 1200.0}, **parts}, indent=2))
"""
PAGE = """Some words.

| `kogen bench ... --repeats 3` | Weights | us a token | Plan's error |
| --- | --- | --- | --- |
| `shape --weights fp8`, as loaded | FP8 | 1 | |
| `unknown` | bf16 | 2 | +1.0% |
| `hangs` | bf16 | 3 | |

| `python -m benchmarks.real MODEL` | Ratio |
| --- | --- |
| `first` | |
| `second` | 4 |

| Shape | us a token |
| --- | --- |
| `shape` | 5 |
"""
ONE_ROW = PAGE.replace("| FP8 | 1 | |", "| FP8 | 1,250 | -4.0% |")
FIGURES, README = ([one for _, one in rows_of(page.read_text())] for page in command.PAGES)


def cells(rows):
    return {
        (one.command, heading): cell
        for one in rows
        for heading, cell in zip(one.headings[1:], one.cells[1:], strict=True)
    }


@pytest.fixture
def figures(monkeypatch, tmp_path):
    (tmp_path / "page.md").write_text(PAGE)
    monkeypatch.setattr(command, "find_card", lambda: "a card")
    monkeypatch.setattr(running, "ROW", (sys.executable, "-Sc", COMMANDS.replace("LOG", repr(f"{tmp_path}/log"))))
    files = ["--page", tmp_path / "page.md", "--results", tmp_path / "results.json"]
    return lambda *words: CliRunner().invoke(command.main, [*map(str, files), *words], catch_exceptions=False)


def test_rows_take_turns_and_a_failure_costs_only_its_own(figures, tmp_path):
    result = figures("--timeout=2", "--model=a folder")
    assert (tmp_path / "page.md").read_text() == ONE_ROW.replace("| `first` | |", "| `first` | 1.50 |")
    unfilled = result.stderr.partition("as they were")[2]
    assert result.exit_code == 1 and "no such model" in unfilled and "the row `second`" in unfilled
    assert "hangs --repeats 3: not done in time; raise --timeout" in unfilled
    ran = (tmp_path / "log").read_text().splitlines()
    assert ran.count("benchmarks.real a folder") == ran.count("kogen plan shape --weights fp8 --json") == 1


def test_kept_results_are_not_measured_again_and_need_no_gpu(figures, tmp_path, monkeypatch):
    assert figures("fp8").exit_code == 0
    (tmp_path / "page.md").write_text(PAGE)
    (tmp_path / "log").unlink()
    monkeypatch.setattr(command, "find_card", lambda: None)
    assert figures("fp8").exit_code == 0 and (tmp_path / "page.md").read_text() == ONE_ROW
    assert "benchmarks.real MODEL: not run" in figures("--skip=kogen").stderr
    assert not (tmp_path / "log").exists()


def test_compiling_gives_no_turn_and_no_figures(figures, tmp_path):
    assert figures("hangs", "--compile-for=h200").exit_code == 0
    assert (tmp_path / "page.md").read_text() == PAGE and json.loads((tmp_path / "results.json").read_text()) == {}


def test_bad_input(figures, tmp_path):
    assert "no row has 'absent'" in figures("absent").stderr
    (tmp_path / "results.json").write_text("my notes")
    assert "does not hold this command's results" in figures().stderr
    assert (tmp_path / "results.json").read_text() == "my notes"


def test_shares_are_of_the_highest_read_rate():
    page = "| `kogen bench ...` | Share | Read rate, GB/s |\n| --- | --- | --- |\n| `a` | | |\n"
    results = {"kogen bench a": {"share": 1.0, "read_gb_s": 4000}, "kogen bench b": {"read_gb_s": 5000}}
    assert rewrite(page, results) == (page.replace("| | |", "| 80.0% | 5,000 |"), [])


class Asked(Exception):
    pass


def test_a_load_compiles_before_it_asks_for_the_card(monkeypatch):
    events = []

    def ask():
        events.append("turn")
        raise Asked

    monkeypatch.setattr(row, "compile_kernel", lambda *given: events.append("kernel") or SimpleNamespace(code=b""))
    monkeypatch.setattr(row, "compile_source", lambda *given: None)
    monkeypatch.setattr(row, "await_turn", ask)
    with row.taking_turns("h200"), pytest.raises(Asked):
        kogen.load("llama-3.2-1b", prefill=False)
    assert events == ["kernel", "turn"]


@pytest.mark.parametrize("fails", [False, True])
def test_loads_ask_together_and_all_are_closed(fails):
    events, first_waits = [], threading.Event()

    def quick():
        first_waits.set()
        turns.await_turn()
        events.append("loaded")
        return SimpleNamespace(close=lambda: events.append("closed"))

    def slow():
        first_waits.wait()
        events.append("compiled")
        if fails:
            raise Asked
        return quick()

    with pytest.raises(Asked), turns.loaded_together(quick, slow):
        raise Asked
    assert events == (["compiled", "loaded", "closed"] if fails else ["compiled", *["loaded"] * 2, *["closed"] * 2])


def test_every_number_in_the_pages_own_tables_would_be_replaced():
    kept = {heading for (_, heading), cell in cells(FIGURES).items() if cell.lstrip("+-")[:1].isdigit() or not cell}
    assert kept and kept <= COLUMNS.keys()


def test_the_readme_has_the_pages_figures():
    page = cells(FIGURES)
    assert README and cells(README).items() <= page.items()
    ours, theirs = (page[f"{run} llama-3.2-1b", "tokens/s"] for run in ("kogen bench", "python -m benchmarks.baseline"))
    assert "about twice as fast" in command.PAGES[1].read_text()
    assert 1.7 < int(ours.replace(",", "")) / int(theirs.replace(",", "")) < 2.4


@pytest.mark.full
def test_each_command_takes_its_arguments():
    for written in {written for one in FIGURES for written in one.commands}:
        module, *words = command.words_of(written, {})
        if module == "kogen":
            _, main, words = kogen.cli.main.resolve_command(click.Context(kogen.cli.main), words)
        else:
            main = import_module(module + ".__main__" * module.endswith("serving")).main
        with closing(main.make_context(written, words)) as context:
            model = context.params.get("model", "")
            assert not model.endswith(".json") or (command.ROOT / model).exists()
