"""What `run` and `chat` make of a file or a pipe."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from builds import invoke

from kogen.cli import generate

TEXT = "Café 😀\n  second line \n"


@pytest.fixture
def asked(monkeypatch, tmp_path):
    """Runs a command. It gives the prompts that reach the engine, and the error."""
    prompts = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        generate, "open_engine", lambda *given, **options: nullcontext(SimpleNamespace(sampling_defaults={}))
    )
    reply = SimpleNamespace(text="", message={"role": "assistant", "content": ""})
    monkeypatch.setattr(generate, "_answer", lambda engine, prompt, *rest: (prompts.append(prompt) or reply, {}))

    def run(line, data):
        prompts.clear()
        (tmp_path / "prompt.txt").write_bytes(data)
        result = invoke(*line.split(), input=data)
        return prompts, result.stderr

    return run


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"], ids=repr)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "marked utf-16-be"])
def test_text_is_the_same_however_it_was_saved(asked, encoding, ending):
    data = ("\ufeff" * encoding.startswith("marked") + TEXT).replace("\n", ending).encode(encoding.split()[-1])
    for source in ("-", "-f -", "--prompt-file prompt.txt"):
        assert asked(f"run model {source}", data) == ([TEXT[:-1]], "")
    assert [turn[-1]["content"] for turn in asked("chat model", data)[0]] == ["Café 😀", "second line"]


def test_a_file_serves_for_chat_and_for_ids(asked):
    assert asked("run model -f prompt.txt --chat", b"hi\n\n")[0] == [[{"role": "user", "content": "hi\n"}]]
    assert asked("run model - --ids", b"\xef\xbb\xbf1, 15\r\n7\r\n")[0] == [[1, 15, 7]]


@pytest.mark.parametrize(
    ("line", "data", "message"),
    [
        ("run model", b"", "give either PROMPT or --prompt-file"),
        ("run model hi -f prompt.txt", b"hi", "give either PROMPT or --prompt-file"),
        ("run model -f absent.txt", b"", "absent.txt: cannot read it"),
        ("run model -f .", b"", "cannot read it"),
        ("run model -f prompt.txt", b"\r\n", "prompt.txt: the prompt is empty"),
        ("run model -f prompt.txt", "a\r\ncafé".encode("cp1252"), "prompt.txt:2: not UTF-8"),
        ("run model -", "hi".encode("utf-16-le"), "standard input:1: not UTF-8"),
        ("run model -", "a\nhi".encode("utf-16")[:-1], "standard input:2: not UTF-8"),
        ("run model -", b"a" * ((8 << 20) + 1), "limit of 8 MiB"),
        ("chat model", "café\n".encode("cp1252"), "standard input: not UTF-8"),
        ("chat model", "hi\n".encode("utf-32"), "standard input: not UTF-8"),
        ("chat model", b"a" * ((8 << 20) + 1), "limit of 8 MiB"),
    ],
    ids=range(12),
)
def test_what_is_no_prompt_is_refused(asked, line, data, message):
    prompts, error = asked(line, data)
    assert not prompts and message in error
