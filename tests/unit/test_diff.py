"""`kogen diff`, on folders that no compiler has seen."""

import json
import shutil
import textwrap

import pytest
from builds import edit, git, invoke, save_build
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from kogen.compiler.folder import Contents, read_folder
from kogen.compiler.folder_writer import write_folder
from kogen.review.changes import Change
from kogen.review.comparison import compare
from kogen.review.source_changes import source_changes
from kogen.review.wording import as_markdown


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_build(tmp_path_factory.mktemp("base") / "a")


@pytest.fixture
def copy(base, tmp_path):
    return shutil.copytree(base, tmp_path / "b")


def diff(a, b):
    result = invoke("diff", a, b)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def kinds(a, b, area):
    changes = json.loads(invoke("diff", a, b, "--json").stdout)["changes"]
    return [(change["kind"], change["subject"]) for change in changes if change["area"] == area]


def with_layer(folder, body):
    """A build of a model whose layer is `body`, in which `p` projects."""
    arch = folder.parent / f"{folder.name}.py"
    arch.write_text(
        "import kogen.dsl as kg\n"
        "def forward(tokens, w, c):\n"
        "    def block(x, index):\n"
        "        p = lambda x, name: kg.linear(x, getattr(w.layers[index], name).weight, 64)\n"
        f"{textwrap.indent(body, ' ' * 8)}\n"
        "    return kg.linear(kg.layers(block, kg.embedding(tokens, w.embed.weight, 256, 64), 2), w.head.weight, 256)\n"
    )
    return save_build(folder, arch=arch)


def test_identical_builds_say_so_in_every_form(base, copy):
    for file in copy.iterdir():
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert diff(base, copy) == f"{base} and {copy} are identical\n"
    assert "are identical" in invoke("diff", base, copy, "--markdown").stdout
    report = json.loads(invoke("diff", base, copy, "--json").stdout)
    assert (report["identical"], report["changes"]) == (True, [])


@pytest.mark.parametrize(
    ("changes", "phrases"),
    [
        ({"target": "h100"}, ["target: h200 -> h100"]),
        ({"target": "mi300x"}, ["vendor: nvidia -> amd", "roles: added (xcds=", "HIP prelude: added", "of 65,536"]),
        ({"knobs": {"stream": "direct"}}, ["ring: strategy bulk -> direct", "fill_ring +"]),
        ({"knobs": {"blocks": 3}}, ["grid: blocks", "-> 3/132", "tiles_per_block"]),
        ({"knobs": {"ring_stages": 4}}, ["ring: stages", "-> 4", "of 232,448 bytes (", "kRingStages"]),
        ({"knobs": {"attention_splits": 2}}, ["attention splits", "-> 2", "exchange partials: words"]),
        ({"knobs": {"attention_splits": 1}}, ["exchange partials: removed", "merge partials (gone)"]),
        (
            {"knobs": {"rows": 2}},
            ["rows 1 -> 2", "exchanges residual, q, attended, o_proj: words 64 -> 128", "shape [1,64] -> [2,64]"],
        ),
        ({"num_hidden_layers": 3}, ["layers 0-1 -> 0-2", "bytes a token: ", "KV cache bytes a position: "]),
        ({"intermediate_size": 65536}, ["gate_up: blocks", "tiles 16 -> 8,192", "chunks 1 -> "]),
        ({"dtype": "float16"}, ["weights: bf16 -> fp16", "kWeightType"]),
        ({"hidden_act": "gelu"}, ["gate_up: formulas changed", "    - t0 = ", "    + t0 = ", "layer_gate_up +"]),
    ],
)
def test_a_change_is_told_in_the_terms_of_the_schedule(base, tmp_path, changes, phrases):
    text = diff(base, save_build(tmp_path / "b", **changes))
    assert [phrase for phrase in phrases if phrase not in text] == [], text


def test_moved_weights_take_one_line_and_do_not_count_as_changed_tasks(base, tmp_path):
    wider = save_build(tmp_path / "b", vocab_size=264)
    assert kinds(base, wider, "tasks") == [("changed", "epilogue / head")]
    text = diff(base, wider)
    assert "weight offsets: moved in 5 tasks" in text and "with nothing changed but an offset" in text
    assert "layer_q_k_v" not in text and "epilogue_head" in text


def test_a_new_projection_is_added_and_costs_an_exchange(tmp_path):
    a = with_layer(tmp_path / "a", "return x + p(kg.silu(p(x, 'up')), 'down')")
    b = with_layer(tmp_path / "b", "return x + p(kg.silu(p(kg.silu(p(x, 'up')), 'mid')), 'down')")
    assert kinds(a, b, "tasks") == [("added", "layer / mid"), ("changed", "layer / down")]
    assert ("removed", "layer / mid") in kinds(b, a, "tasks")
    text = diff(a, b)
    for phrase in ("exchanges a layer: 2 -> 3", "exchange mid: added", "waits for up -> mid", "new layer_mid +"):
        assert phrase in text


def test_tasks_that_come_to_share_their_input_are_fused(tmp_path):
    a = with_layer(tmp_path / "a", "return x + p(kg.silu(p(x, 'gate')) * p(kg.silu(x), 'up'), 'down')")
    b = with_layer(tmp_path / "b", "return x + p(kg.silu(p(x, 'gate')) * p(x, 'up'), 'down')")
    assert "layer / gate_up: fused from gate, up" in diff(a, b)
    assert ("split", "layer / gate, up") in kinds(b, a, "tasks")


def test_a_new_last_projection_is_not_taken_for_a_split(tmp_path):
    a = with_layer(tmp_path / "a", "return p(x, 'first')")
    b = with_layer(tmp_path / "b", "return p(kg.silu(p(x, 'first')), 'second')")
    assert kinds(a, b, "tasks") == [("changed", "layer / first"), ("added", "layer / second")]


def test_a_renamed_task_is_one_change(tmp_path):
    a, b = (with_layer(tmp_path / name, f"return x + p(x, '{name}')") for name in ("old", "fresh"))
    assert kinds(a, b, "tasks") == [("renamed", "layer / fresh")]


def test_a_map_that_moves_into_its_reader_is_fused(base, copy):
    mapping = "  task scale template=map await=o_proj publish=scaled\n    value scaled [1,64] f32\n  task gate_up"
    edit(copy / "schedule.txt", "await=o_proj", "await=scaled")
    edit(copy / "schedule.txt", "  task gate_up", mapping)
    assert "layer / gate_up: fused from scale, gate_up" in diff(copy, base)
    assert "exchanges a layer: 6 -> 5" in diff(copy, base)


def test_a_second_class_of_layer_is_added_beside_the_first(tmp_path):
    a = save_build(tmp_path / "a", model_type="qwen2")
    windows = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
    text = diff(a, save_build(tmp_path / "b", model_type="qwen2", **windows))
    assert "layers 0-1 -> 0" in text and text.count(": added, with 5 tasks") == 1 and "removed, with" not in text


@pytest.mark.parametrize(
    ("old", "new", "phrase"),
    [
        ("\nring ", "\nlanterns xcds=8 claim=ticket\nring ", "lanterns: added (xcds=8 claim=ticket)"),
        ("\nring ", "\nring colour=red ", "ring: colour red (new)"),
        ("\nring ", "\nring eager ", "ring: eager (new)"),
        ("\nring ", "\nring stages=1\nring ", "ring (2): added"),
        ("exchange q ", "exchange q home=iod ", "exchange q: home iod (new)"),
        ("    split ", "    split near=xcd ", "split near xcd (new)"),
        ("    split ", "    route experts=4\n      top k=2\n    split ", "+   top k=2"),
        ("\nloop ", "\nprelude\n  task warm template=map\nloop ", "prelude: added, with 1 task"),
        ("  task attention", "  barrier scope=rank\n  task attention", "+ barrier scope=rank"),
        ("\nring ", "\n\nring ", "the same facts, in another order or spacing"),
    ],
)
def test_lines_and_fields_of_a_later_scheduler_are_reported(base, copy, old, new, phrase):
    edit(copy / "schedule.txt", old, new)
    assert phrase in diff(base, copy)


def test_tasks_in_another_order_are_reported(base, copy):
    lines = (copy / "schedule.txt").read_text().split("\n  task ")
    lines[2], lines[3] = lines[3], lines[2]
    (copy / "schedule.txt").write_text("\n  task ".join(lines))
    assert "order q_k_v, attention, o_proj, gate_up, down_proj -> attention, q_k_v," in diff(base, copy)


@given(st.data())
def test_no_word_of_a_schedule_can_change_unseen(base, data):
    before = read_folder(base)
    lines = before.schedule.split("\n")
    row = data.draw(st.sampled_from([n for n, line in enumerate(lines) if n and line]))
    words = lines[row].split(" ")
    words[data.draw(st.sampled_from([n for n, word in enumerate(words) if word]))] += "zz"
    lines[row] = " ".join(words)
    after = Contents("b", before.source, "\n".join(lines), before.resources, {})
    assert "zz" in repr(compare(before, after)) and "zz" in repr(compare(after, before))


def test_a_folder_of_format_1_opens(base, tmp_path):
    """These bytes stay as they are when the format moves on."""
    report = '{"format": 1, "model": "old", "target": "h200", "vendor": "nvidia", "bytes_per_token": 1000}'
    (tmp_path / "resources.json").write_text(report)
    (tmp_path / "schedule.txt").write_text("schedule format 1\ntarget h200 sm_90a\ngrid blocks=7/132 rows=1\n")
    (tmp_path / "kernel.cu").write_text("// Generated by `kogen build old --target h200`. Do not edit.\n")
    text = diff(tmp_path, base)
    assert "model: old -> small.json" in text and "blocks 7/132 -> " in text and "bytes a token: 1,000 -> " in text


def test_figures_of_a_later_report_are_reported(base, copy):
    edit(copy / "resources.json", '"threads"', '"ranks": [1, 2], "threads"')
    assert "ranks: [1, 2] (new)" in diff(base, copy)


def test_source_changes_name_section_and_function_with_counts(base, copy):
    edit(copy / "kernel.cu", "return kFinishFailed;\n", "return kFinishFailed;\n  one();\n  two();\n")
    edit(copy / "kernel.cu", "// ---- Sampling ----\n", "// ---- Extra ----\nint x;\n\n// ---- Sampling ----\n")
    assert diff(base, copy).splitlines()[1:] == [
        "Source",
        "  Extra: added, 2 lines",
        "  The main loop: +2 -0 lines (conclude +2 -0)",
    ]


@pytest.mark.parametrize("target", ["h200", "mi300x"])
def test_every_definition_of_a_kernel_gets_its_own_name(tmp_path, target):
    source = read_folder(save_build(tmp_path / "a", target)).source
    names = {edit.name for change in source_changes(source, source.replace(";", " ;")) for edit in change.edits}
    assert {"Block", "generate", "kSegments", "operator+", "layer_q_k_v", "constants"} <= names
    assert not names & {"other lines", "alignas", "sizeof", "__attribute__", "if", "for", "static_assert"}


def test_registers_are_compared_only_when_both_sides_have_current_ones(base, tmp_path):
    contents = read_folder(base)
    a, b = tmp_path / "a", tmp_path / "b"
    for folder, registers in ((a, 64), (b, 72)):
        write_folder(folder, Contents(**{**vars(contents), "compiled": {"registers": registers}}), b"", "")
    assert "registers: 64 -> 72" in diff(a, b)
    assert "identical" in diff(base, b)
    edit(b / "kernel.cu", "You may edit", "A later checkout")
    assert kinds(a, b, "compiler") == []


MARKUP = [*"`*_[]()<>!#@&|~\\:/.;,-+ \n\x1ba1", "www.", "http://", "```", "->", "<b>", "[a](b)"]


@settings(max_examples=400)
@given(st.lists(st.sampled_from(MARKUP), min_size=1).map("".join))
def test_markdown_gives_no_effect_to_what_files_hold(text):
    change = Change("tasks", "changed", f"task {text}", f"now {text}", lines=(f"+ {text}",), build=text)
    tokens = MarkdownIt("commonmark").enable("strikethrough").parse(as_markdown(text, "b", [change]))
    blocks = [token.type for token in tokens if token.nesting >= 0 and token.type != "inline"]
    assert blocks == [*["heading_open"] * 3, "bullet_list_open", "list_item_open", "paragraph_open", "fence"]
    spans = [child for token in tokens for child in token.children or []]
    assert {span.type for span in spans} <= {"text", "code_inline", "strong_open", "strong_close"}
    assert not set("@#<[\x1b") & set("".join(span.content for span in spans if span.type == "text"))


def test_text_does_not_pass_on_control_characters(base, copy):
    edit(copy / "schedule.txt", "\nring ", "\nring \x1b[2J ")
    assert "\\x1b[2J" in diff(base, copy)


def test_either_side_can_be_in_git(base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("kept", "dropped"):
        shutil.copytree(base, f"generated/{name}")
    git("init")
    git("add", ".")
    git("commit", "-m", "Add builds")
    assert "identical" in diff("HEAD:generated/kept", "generated/kept")
    shutil.move("generated/dropped", "generated/fresh")
    edit(tmp_path / "generated/kept/schedule.txt", "rows=1", "rows=2")
    assert "rows 2 -> 1" in diff("generated/kept", "HEAD:generated/kept/")

    changes = json.loads(invoke("diff", "HEAD:generated", "generated", "--json").stdout)["changes"]
    assert [(c["build"], c["kind"]) for c in changes] == [
        ("dropped", "removed"),
        ("fresh", "added"),
        ("kept", "changed"),
    ]
    assert changes[2]["fields"] == [{"name": "rows", "before": 1, "after": 2}]

    monkeypatch.chdir("generated")
    assert "rows 1 -> 2" in diff("HEAD:./kept", "kept") and "rows 1 -> 2" in diff("HEAD:generated/kept", "kept")
    for side, message in [
        ("HEAD:absent", "nor one in git"),
        ("nowhere:generated", "nor one in git"),
        ("HEAD:generated/kept/schedule.txt", "nor one in git"),
        ("HEAD:generated", "name one, such as HEAD:generated/dropped"),
        ("--output=x:y", "write REV:path"),
    ]:
        result = invoke("diff", "--", side, "kept")
        assert result.exit_code == 1 and message in result.stderr


def test_damage_in_git_is_named_by_its_revision(copy, monkeypatch):
    monkeypatch.chdir(copy.parent)
    (copy / "resources.json").write_text("{\n,")
    git("init")
    git("add", ".")
    git("commit", "-m", "Add a build")
    assert "Error: HEAD:b/resources.json:2: not valid JSON" in invoke("diff", "HEAD:b", "b").stderr
    monkeypatch.setenv("PATH", "")
    assert "git cannot be run" in invoke("diff", "HEAD:b", "b").stderr


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("kernel.cu", None, "kernel.cu: cannot read it"),
        ("kernel.cu", b"", "kernel.cu: the file is empty"),
        ("kernel.cu", b"a\n\xff", "kernel.cu:2: not UTF-8"),
        ("kernel.cu", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("schedule.txt", None, "schedule.txt: cannot read it"),
        ("schedule.txt", b"Monday\n", "schedule.txt:1: expected `schedule format 1`"),
        ("schedule.txt", b"schedule format 2\n", "schedule.txt:1: version 2 needs a newer kogen"),
        ("schedule.txt", b"schedule format 1\n<<<<<<< HEAD\n", "schedule.txt:2: this is a merge conflict"),
        ("schedule.txt", b"schedule format 1\n" + b"".join(b" " * n + b"a\n" for n in range(2000)), "too deeply"),
        ("resources.json", None, "resources.json: cannot read it"),
        ("resources.json", b"[]", "expected a JSON object"),
        ("resources.json", b"{}", "format: expected the version"),
        ("resources.json", b'{\n"format": 2}', "resources.json:2: format: version 2 needs a newer kogen"),
        ("resources.json", b'{"format": 1, "model": "m", "target": "t", "vendor": []}', "vendor: input should be"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_damaged_folder_is_named(base, copy, name, content, message):
    (copy / name).unlink()
    if content is not None:
        (copy / name).write_bytes(content)
    for sides in ((base, copy), (copy, base)):
        result = invoke("diff", *sides)
        assert result.exit_code == 1 and message in result.stderr and not result.stdout


def test_what_is_no_build_is_refused(base, tmp_path):
    assert "holds no build" in invoke("diff", tmp_path, tmp_path).stderr
    assert "no such folder" in invoke("diff", base, tmp_path / ("x" * 300)).stderr
    assert "is a file" in invoke("diff", base, base / "kernel.cu").stderr
    assert invoke("diff", base, base, "--json", "--markdown").exit_code == 2


def test_the_route_and_the_encoding_are_named(tmp_path):
    experts = {"model_type": "mixtral", "num_local_experts": 8}
    a = save_build(tmp_path / "a", **experts)
    b = save_build(tmp_path / "b", **experts, num_experts_per_tok=3, quantization_config={"quant_method": "mxfp4"})
    text = diff(a, b)
    assert "layer / route: experts 2/8 -> 3/8" in text and "bytes an expert 32,768 -> 17,408" in text
    assert "weights bf16 -> mxfp4" in text and "Quantised weights: added" in text
