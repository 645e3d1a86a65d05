"""Prompts, templates and replies past their limits are refused quickly, and those within take linear time."""

import resource
import threading
import time
from contextlib import contextmanager, suppress

import psutil
import pytest
from tokenizer_kinds import byte_level, normalising, save_tokenizer, sentence_piece, word_piece

import kogen
from kogen.text.chats import Conversation
from kogen.text.limits import PromptTooLong
from kogen.text.streaming import Detokenizer
from kogen.text.tokenizer import Tokenizer

MIB = 1 << 20
RUNAWAY = "{% for _ in range(99999) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}"


def asking(content):
    return Conversation([{"role": "user", "content": content}])


class Watched:
    """A tokenizer with one worker, which has encoded a chat."""

    def __init__(self, folder):
        before = set(psutil.Process().children(recursive=True))
        self.tokenizer = Tokenizer(folder)
        self.tokenizer.encode_chat(asking("hi"))
        started = [child for child in psutil.Process().children(recursive=True) if child not in before]
        self.worker = next(child for child in started if child.parent() in started and not child.children())

    def cpu_s(self):
        return time.thread_time() + sum(self.worker.cpu_times()[:2])

    @contextmanager
    def within(self, seconds, memory_bytes):
        """The CPU time is that of this thread and the worker. The memory is what the worker may add."""
        cap = self.worker.memory_info().vms + memory_bytes
        self.worker.rlimit(resource.RLIMIT_AS, (cap, resource.RLIM_INFINITY))
        start = self.cpu_s()
        yield
        assert self.cpu_s() - start < seconds


@pytest.mark.parametrize("kind", [byte_level, sentence_piece, word_piece])
def test_a_prompt_of_8_mib_is_refused_within_a_second(tmp_path, kind):
    watched = Watched(save_tokenizer(tmp_path, kind, lstrip=True))
    for unit in ("the end ", "<|im_end|>", "東", "<"):
        text = unit * (8 * MIB // len(unit.encode()))
        with watched.within(1, 200 * MIB), pytest.raises(PromptTooLong, match="more than 2,048 tokens"):
            watched.tokenizer.encode(text, context=2048)
        with watched.within(1, 200 * MIB), pytest.raises(PromptTooLong, match="more than 2,048 tokens"):
            watched.tokenizer.encode_chat(asking(text), 2048)


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        (normalising, "the" + "\u200b" * 200_000),
        (byte_level, "the" + " " * 100_000 + "<|im_end|>" + "\n" * 100_000),
        (word_piece, "a" * 200_000),
        (byte_level, " assistant" * 20_000),
    ],
    ids=["removed", "stripped", "unknown", "long tokens"],
)
def test_a_long_text_that_just_fits_is_not_refused(tmp_path, kind, text):
    tokenizer = Tokenizer(save_tokenizer(tmp_path, kind, lstrip=True, rstrip=True))
    ids = tokenizer.encode(text)
    assert len(ids) * 9 < len(text) and tokenizer.encode(text, context=len(ids) + 1) == ids


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ messages[0].content * 200000000 }}", "512 MiB"),
        ("{{ messages[0].content * 3000000 }}", "8,388,608 characters"),
        (RUNAWAY, "limit of 0.7 s"),
    ],
)
def test_a_template_is_stopped_within_a_second_and_runs_again(tmp_path, body, message):
    watched = Watched(
        save_tokenizer(tmp_path, template="{% if messages[0].content == 'bad' %}" + body + "{% endif %}a")
    )
    with watched.within(1, 1024 * MIB), pytest.raises(kogen.RequestError, match=message):
        watched.tokenizer.encode_chat(asking("bad"))
    assert watched.tokenizer.encode_chat(asking("good")).text == "a"


def test_a_template_that_cannot_be_interrupted_is_killed(tmp_path):
    template = "{{ ('a' * 99999).strip('b' * 9999999 * messages[0].content | int + 'a') }}"
    tokenizer = Tokenizer(save_tokenizer(tmp_path, template=template))
    with pytest.raises(kogen.RequestError, match=r"limit of 0\.7 s"):
        tokenizer.encode_chat(asking("1"))
    assert tokenizer.encode_chat(asking("0")).text == ""


def test_a_slow_template_holds_up_no_other_thread(tmp_path):
    template = "{% if messages[0].content == 'slow' %}" + RUNAWAY + "{% endif %}a"
    watched = Watched(save_tokenizer(tmp_path, template=template))

    def slow():
        with suppress(kogen.RequestError):
            watched.tokenizer.encode_chat(asking("slow"))

    start, thread = sum(watched.worker.cpu_times()[:2]), threading.Thread(target=slow)
    thread.start()
    while sum(watched.worker.cpu_times()[:2]) < start + 0.02:
        time.sleep(0.005)
    assert watched.tokenizer.encode_chat(asking("quick")).text == "a" and thread.is_alive()
    thread.join()


@pytest.mark.parametrize("shape", ["marks", "messages"])
def test_a_chat_of_ten_times_the_size_takes_linear_time_and_memory(tmp_path, shape):
    watched, taken = Watched(save_tokenizer(tmp_path)), []
    for size in (400, 4000):
        one = asking("a < b <|im_end|> " * (size if shape == "marks" else 1)).messages
        start = watched.cpu_s()
        with watched.within(5, size * 40_000):
            watched.tokenizer.encode_chat(Conversation(one * (size if shape == "messages" else 1)), MIB)
        taken.append(watched.cpu_s() - start)
    assert taken[1] < 25 * max(taken[0], 0.02)  # The worker's clock ticks every 0.01 s.


@pytest.fixture(scope="module", params=[byte_level, sentence_piece])
def bytewise(request, tmp_path_factory):
    return Tokenizer(save_tokenizer(tmp_path_factory.mktemp("bytewise"), request.param))


@pytest.mark.parametrize("run", ["special", "replacement", "invalid", "spaces"])
def test_a_long_run_of_tokens_is_decoded_whole_in_linear_time(bytewise, run):
    def plain(text):
        return bytewise.encode(text, add_special_tokens=False)

    unit = {"special": plain("<|im_end|>"), "replacement": plain("\ufffd")[-3:], "invalid": plain("東")[-1:]}
    ids = plain("the") + unit.get(run, plain("a ")[-1:]) * 8000 + plain(" the 東")
    decoded, decode = [], bytewise.decoder_showing(())
    decoder = Detokenizer(lambda window: decoded.append(len(window)) or decode(window))
    assert "".join([*map(decoder.push, ids), decoder.rest()]) == decode(ids)
    assert sum(decoded) < 40 * len(ids)
