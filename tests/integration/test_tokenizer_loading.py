"""Tokenizer files as people save them, and the processes that read them."""

import fnmatch
import json
import subprocess
import sys

import psutil
import pytest
import transformers
from distributions import ROOT
from tokenizer_kinds import KINDS, save_tokenizer, sentence_piece, vocab_and_merges

import kogen
from kogen.checkpoint import hub
from kogen.text.chats import Conversation
from kogen.text.files import read_tokenizer_files
from kogen.text.tokenizer import NoTokenizer, Tokenizer

CHAT = Conversation([{"role": "user", "content": "the café"}], [{"type": "function", "function": {"name": "f"}}])


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


@pytest.mark.parametrize("kind", KINDS)
def test_what_transformers_saves_is_fetched_and_read(tmp_path, kind):
    (first := tmp_path / "first").mkdir()
    theirs = transformers.AutoTokenizer.from_pretrained(save_tokenizer(first, kind, form="list"))
    theirs.save_pretrained(saved := tmp_path / "saved")
    for folder in (first, saved):
        for path in files_in(folder):
            assert any(fnmatch.fnmatch(str(path.relative_to(folder)), pattern) for pattern in hub.TEXT_FILES), path
    expected = theirs.apply_chat_template(CHAT.messages, CHAT.tools, add_generation_prompt=True, return_dict=False)
    assert Tokenizer(saved).encode_chat(CHAT).token_ids == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("kind", [KINDS[0], vocab_and_merges])
def test_files_that_an_editor_saved_give_the_same_ids(tmp_path, kind, encoding):
    (save_tokenizer(tmp_path, kind, form="folder") / "config.json").write_text('{"model_type": "qwen2"}')
    clean = Tokenizer(tmp_path).encode_chat(CHAT)
    for path in files_in(tmp_path):
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert Tokenizer(tmp_path).encode_chat(CHAT) == clean


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("tokenizer.model", b"version https://git-lfs", "Git LFS pointer"),
        ("tokenizer.model", b"\1\2", "not a valid tokenizer"),
        ("tokenizer.model", 64 << 20, "limit of 64 MiB"),
        ("tokenizer.json", 64 << 20, "limit of 64 MiB"),
        ("chat_template.jinja", 8 << 20, "limit of 8 MiB"),
        ("chat_template.jinja", "é".encode("cp1252"), "not UTF-8"),
        ("tokenizer_config.json", b'{\n"a": 1,}', "2: not valid JSON"),
    ],
)
def test_a_faulty_file_is_named(tmp_path, name, data, message):
    with (save_tokenizer(tmp_path, sentence_piece) / name).open("wb") as file:
        file.write(data) if isinstance(data, bytes) else file.truncate(data + 1)
    with pytest.raises(kogen.CheckpointError, match=f"{name}.*{message}"):
        Tokenizer(tmp_path)


def test_settings_without_a_vocabulary_are_no_tokenizer(tmp_path):
    assert read_tokenizer_files(tmp_path) is None
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    with pytest.raises(NoTokenizer):
        Tokenizer(tmp_path)


def test_a_checkpoints_own_code_never_runs(tmp_path):
    plain = Tokenizer(save_tokenizer(tmp_path)).encode("the end")
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    settings = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert Tokenizer(tmp_path).encode("the end") == plain
    (tmp_path / "tokenizer.json").rename(tmp_path / "vocab.json")
    with pytest.raises(kogen.CheckpointError, match="needs code from the checkpoint"):
        Tokenizer(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_processes_that_die_are_replaced_and_closing_ends_them(tmp_path):
    Tokenizer(save_tokenizer(tmp_path))  # The fork server is running from here on.
    before = set(psutil.Process().children(recursive=True))

    def started():
        return [child for child in psutil.Process().children(recursive=True) if child not in before]

    tokenizer = Tokenizer(tmp_path)
    ids, first = tokenizer.encode("the"), started()
    for process in first:
        process.kill()
    psutil.wait_procs(first, timeout=0.3)
    assert len(first) == 2 and tokenizer.encode("the") == ids
    second = started()
    tokenizer.close()
    alive = psutil.wait_procs(second, timeout=5)[1]
    assert len(second) == 2 and all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


def test_it_is_silent_and_nothing_imports_pytorch(tmp_path):
    script = """if True:
        import sys, pathlib, psutil, kogen.cli, kogen.engine.loading
        from kogen.text.tokenizer import Conversation, Tokenizer
        tokenizer = Tokenizer(pathlib.Path(sys.argv[1]))
        tokenizer.encode('the end ' * 9)
        try:
            tokenizer.encode_chat(Conversation([{'role': 'user', 'content': 'hi'}]))
        except kogen.RequestError:
            maps = [one.path for child in psutil.Process().children(True) for one in child.memory_maps()]
        loaded = [any(name in path for path in maps) for name in ('/tokenizers/', '/torch/')]
        print({'torch', 'transformers'} & set(sys.modules), loaded)
    """
    folder = save_tokenizer(tmp_path, template="{{ raise_exception('no') }}", settings={"model_max_length": 2})
    done = subprocess.run([sys.executable, "-c", script, folder], capture_output=True, text=True, cwd=ROOT)
    assert (done.stdout, done.stderr) == ("set() [True, False]\n", "")
