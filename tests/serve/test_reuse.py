"""Clients learn nothing of each other's text from the prefix cache, and conversations still reuse their turns."""

import openai
import pytest
from checkpoints import copy_with
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from paged_machine import PagedMachine
from runners import split_options
from servers import serving, speaking, until
from tokenizer_files import BOS, add_tokenizer

from benchmarks.serving import agents
from kogen.bench.together import run_together
from kogen.cli import main
from kogen.cli import serving as command
from kogen.engine import prefills, prefix_cache
from kogen.engine.jobs import Job
from kogen.engine.reuse import CacheScope, ChatTurn, PlainTurn, TurnReply, reusable
from kogen.runtime.launcher import Sampling
from kogen.serve.local import LocalBackend

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # What the client says of /v1/completions.
# As Qwen3's does, it drops earlier thoughts, and its generation prompt is not how a finished turn begins.
TEMPLATE = (
    "{{ tools | tojson if tools }}{{ documents or '' }}{% for m in messages %}"
    "{{ m.role }}:{{ m.content.split('</think>')[-1] }};{% endfor %}assistant:{{ '<think>' if think }}{# <tool_call> #}"
)
SECRET = "pin=4711"
GUESSES = ["pin=", "pin=4", "pin=47", "pin=471", "pin=4712", "pin=5", "pin=4711 "]
FIELDS = ["cache_salt", "prompt_cache_key", "user", "safety_identifier"]


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    with speaking(tiny("llama"), tmp_path_factory.mktemp("reuse"), TEMPLATE, api_keys=("one", "two")) as site:
        yield site


@pytest.fixture
def site(server):
    server.kernel.say("Hello")
    server.forget()
    return server


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def cached(site, prompt, key="one", **fields):
    """What the reply says was reused, which must be what the kernel did not read."""
    chat = isinstance(prompt[0], dict)
    path, body = ("/v1/chat/completions", {"messages": prompt}) if chat else ("/v1/completions", {"prompt": prompt})
    status, reply = site.fetch(path, body | fields, {"Authorization": f"Bearer {key}"})
    assert status == 200, reply
    count = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert [order.position for order, _ in site.kernel._orders.values()] == [count]
    return count


def with_tool(text):
    tools = [{"type": "function", "function": {"name": "f", "description": text}}]
    return {"prompt": [user("Hi")], "tools": tools}


FORMS = {
    "text": lambda text: {"prompt": text},
    "ids": lambda text: {"prompt": list(text.encode())},
    "chat": lambda text: {"prompt": [user(text)]},
    "system": lambda text: {"prompt": [{"role": "system", "content": text}, user("Hi")]},
    "tool": with_tool,
    "documents": lambda text: {"prompt": [user("Hi")], "chat_template_kwargs": {"documents": [{"text": text}]}},
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_no_guess_reuses_a_secret_and_no_secret_reuses_a_planted_guess(site, form):
    for guess in GUESSES:
        for first, second in [(SECRET, guess), (guess, SECRET)]:
            assert (cached(site, **form(first)), cached(site, **form(second))) == (0, 0)
            site.forget()


def test_a_planted_guess_is_evicted_whether_it_is_right_or_wrong(site, monkeypatch):
    monkeypatch.setattr(prefix_cache, "MOST_PREFIXES", 2)
    for older, newer in [("pin=4", "pin=5"), ("pin=5", "pin=4")]:
        for prompt in ("x", "y", older, newer, SECRET):
            cached(site, prompt)
        assert (cached(site, newer), cached(site, older)) == (5, 0)


@pytest.mark.parametrize(
    ("reply", "fields"),
    [
        ("7", {"temperature": 0}),
        ("711 and", {}),
        ("711 and", {"temperature": 0, "frequency_penalty": -2}),
        ("711 and so on", {"temperature": 0, "logit_bias": {"7": 100}}),
        ("711 and so on", {"suppress_tokens": [7]}),
        ("711 and so on", {"temperature": 0, "guided_regex": "711 and so on"}),
        ("7xxxxxxxxxx", {"stop": "x" * 10}),
        ("7" + " " * 10, {}),
    ],
)
def test_a_reply_that_its_client_could_choose_is_no_guess_at_what_follows(site, reply, fields):
    site.kernel.say(reply)
    for prompt in ("pin=5", "pin=4"):
        cached(site, prompt, **fields)
    assert cached(site, f"{SECRET} and so on") == 0
    assert cached(site, "pin=4", **fields) == len("pin=4")  # It was not taken over, though it was right.


def test_a_reply_that_is_cut_short_is_no_guess_at_a_later_chats_messages(site):
    site.kernel.say(SECRET)
    cached(site, [user("Hi")], max_tokens=len("pin=47"))
    assert cached(site, [user("Hi"), assistant(SECRET), user("?")]) == len("user:Hi;assistant:")


def test_a_plain_prompt_is_no_way_into_a_chat(site):
    site.kernel.say("n=4711")
    cached(site, site.kernel._tokenizer.encode("user:pi", add_special_tokens=False), temperature=0)
    assert cached(site, [user(SECRET)]) == 0
    assert cached(site, site.kernel._tokenizer.encode("user:pin=47", add_special_tokens=False)) == 0


def test_a_known_prompt_does_not_give_away_its_reply_or_later_turns(site):
    site.kernel.say(SECRET)
    first = len("user:Hi;assistant:")
    for guess in GUESSES[:-1]:
        site.forget()
        cached(site, [user("Hi")])
        assert cached(site, [user("Hi"), assistant(guess), user("?")]) == first
        cached(site, [user("Hi")])
        cached(site, [user("Hi"), assistant("a"), user(SECRET)])
        assert cached(site, [user("Hi"), assistant("a"), user(guess)]) == first


def test_a_cancelled_request_tells_no_more(site):
    site.kernel.say("x" * 4000, rate=100)
    site.complete(SECRET, max_tokens=4000, stream=True).close()
    until(lambda: site.kernel._end < float("inf"))
    site.kernel.say("Hello")
    assert (cached(site, "pin=47"), cached(site, SECRET)) == (0, len(SECRET))


@pytest.mark.parametrize("field", FIELDS)
def test_a_named_scope_shares_any_prefix_and_only_within_itself(site, field):
    other = FIELDS[FIELDS.index(field) - 1]
    for outsider in [{}, {field: "b"}, {other: "a"}, {field: "a", other: "a"}, {field: "a", "key": "two"}]:
        site.forget()
        cached(site, SECRET, **{field: "a"})
        assert cached(site, SECRET, **outsider) == 0
        assert cached(site, "pin=48", **{field: "a"}) == len("pin=4") + 1
    cached(site, "other=1", **{field: ""})
    assert cached(site, "other=2", **{field: ""}) == 0


SYSTEM = {"role": "system", "content": "Be brief"}


def test_chats_share_a_system_prompt_that_they_repeat_whole_and_none_of_their_messages(site):
    assert cached(site, [SYSTEM, user(SECRET)]) == 0
    assert {cached(site, [SYSTEM, user(guess)]) for guess in GUESSES} == {len("system:Be brief;user:") - 2}
    assert cached(site, [SYSTEM, user("pin")], key="two") == cached(site, [SYSTEM, user("pin")], user="a") == 0
    assert cached(site, [SYSTEM, user("pin=4")], tools=with_tool("f")["tools"]) == 0


@pytest.mark.parametrize("scale", [10, pytest.param(1, marks=pytest.mark.full)])
def test_four_agents_with_one_system_prompt_read_at_most_82000_tokens(tiny, tmp_path, scale):
    with speaking(tiny("llama"), tmp_path, TEMPLATE, slots=1, context=32_768 // scale) as site:
        figures = agents.take_turns(site.port, agents.SYSTEM_TOKENS // scale, agents.TURN_TOKENS // scale)
    assert figures["prompt_tokens"] * scale > 600_000 and 74_000 < figures["read_tokens"] * scale <= 82_000


def test_keys_share_nothing(site):
    assert [cached(site, SECRET, key) for key in ("one", "two", "one", "two")] == [0, 0, 8, 8]
    with pytest.raises(openai.AuthenticationError):
        site.client.with_options(api_key="one,two").models.list()


def test_interleaved_chats_reuse_their_turns_and_regenerate(site):
    chats = [[user("a")], [user("b")]]
    for turn in range(3):
        for chat in chats:
            before = sum(len(f"{message['role']}:{message['content']};") for message in chat[:-1])
            assert cached(site, chat) == (before - 1 if turn else 0)
            assert cached(site, chat) == before + len(f"user:{chat[-1]['content']};assistant:") - 1
            chat += [assistant("Hello"), user("more")]


def test_a_chat_reuses_its_turns_when_the_template_rewrites_them(site):
    reply = "hm " * 50 + "</think>Hello"
    site.kernel.say(reply, rate=20_000)
    assert cached(site, [user("Hi")], chat_template_kwargs={"think": True}) == 0
    chat = [user("Hi"), assistant(reply), user("more")]
    assert cached(site, chat, chat_template_kwargs={"think": False}) == len("user:Hi;assistant:")
    assert cached(site, [*chat, user("no answer?")]) == len("user:Hi;assistant:Hello;user:more;")


def test_a_plain_conversation_reuses_its_turns(site):
    cached(site, "Q:", temperature=0)
    assert cached(site, "Q:Hello Q:") == len("Q:Hello") + 1
    site.kernel.say(" Hello there\n")
    cached(site, "R:")
    assert cached(site, "R:Hello there R:") == len("R:") + 1
    cached(site, [1, 2], max_tokens=4, temperature=0)
    assert cached(site, [1, 2, *site.kernel.reply[:4], 3]) == 5


def test_any_reply_counts_together_with_its_end_token(site):
    site.kernel.say("7")
    cached(site, [1, 2], logit_bias={"7": 100})
    assert cached(site, [1, 2, site.kernel.reply[0], BOS, 3]) == 3


def test_a_reply_that_is_tokenised_anew_keeps_what_still_agrees():
    scope, messages = CacheScope(), [user("a"), assistant("bcde"), user("f")]
    pairs = [
        (PlainTurn(scope, [1, 2], "a"), PlainTurn(scope, [1, 2, 3, 9, 7], "abcdef")),
        (ChatTurn(scope, [1, 2], messages[:1], None), ChatTurn(scope, [1, 2, 3, 9, 7], messages, None)),
    ]
    for last, turn in pairs:
        last.reply = TurnReply(tokens=[3, 4, 5, 6], text="bcde", text_tokens=4, shortest=4)
        assert reusable(turn, last) == 6


def test_a_later_turn_that_a_template_moves_forward_is_not_exposed():
    scope, first = CacheScope(), [user("a")]
    second = ChatTurn(scope, [1, 7, 7, 7, 7], [*first, assistant(SECRET)], None)
    second.follow(ChatTurn(scope, [1, 2, 3, 4], first, None))
    assert reusable(ChatTurn(scope, [1, 7, 7, 8], [*first, assistant("pin=48")], None), second) == 1


_ids = st.lists(st.integers(0, 1), min_size=1, max_size=6)


@given(st.lists(_ids, min_size=2, max_size=2), _ids)
def test_the_work_and_the_order_of_eviction_do_not_depend_on_other_prompts(secrets, guess):
    runner, jobs = PagedMachine().runner, []
    for ids in [[*secrets[0], 2], [*secrets[1], 3], guess]:
        jobs.append(Job(list(ids), len(ids) + 1, Sampling(), (), turn=PlainTurn(CacheScope(), ids, None)))
        run_together(runner, jobs[-1:])
    assert jobs[-1].reused == 0 and [x.turn for x in runner.launches.cache.prefixes] == [job.turn for job in jobs]


@pytest.mark.parametrize(
    ("options", "environment", "keys"),
    [
        (["--api-key=a,b", "--api-key=c"], {"KOGEN_API_KEY": "d", "KOGEN_API_KEYS": "e"}, ("a,b", "c")),
        ([], {"KOGEN_API_KEY": "a,b\n"}, ("a,b",)),
        ([], {"KOGEN_API_KEY": "a", "KOGEN_API_KEYS": "b, c\r\nd,"}, ("a", "b", "c", "d")),
        ([], {"KOGEN_API_KEYS": " ,"}, None),
        ([], {"KOGEN_API_KEY": "open sesame"}, None),
        (["--api-key=a", "--api-key="], {}, None),
    ],
)
def test_keys_come_from_options_or_the_environment(monkeypatch, options, environment, keys):
    found = []
    monkeypatch.setattr(command, "ServerSettings", lambda **given: found.append(given["api_keys"]) or 1 / 0)
    result = CliRunner().invoke(main, ["serve", "m", *options], env=environment)
    assert found == [keys] if keys else "not empty" in result.stderr


def test_with_prefill_a_chat_goes_on_from_its_last_prompt_and_a_guess_is_read_whole(
    tiny, tmp_path, device, monkeypatch
):
    monkeypatch.setattr(prefills, "DEFAULT_CHUNK", 32)
    folder = add_tokenizer(copy_with(tiny("llama"), tmp_path / "m"))
    backend = LocalBackend.load(*split_options(str(folder), device=device, prefill=True))
    prompts, starts = backend._driver._runner.launches.prompts, []
    read_chunk = prompts.read_chunk
    monkeypatch.setattr(prompts, "read_chunk", lambda *given: starts.append(given[3]) or read_chunk(*given))

    def ask(messages, **fields):
        starts.clear()
        reply = site.chat(messages, max_tokens=2, temperature=0, extra_body={"return_token_ids": True}, **fields)
        assert starts[0] == reply.usage.prompt_tokens_details.cached_tokens
        return starts[0], reply.usage.prompt_tokens, reply.choices[0]

    with serving(backend) as site:
        opening = [user(f"Remember that my {SECRET}")]
        _, length, first = ask(opening)
        chat = [*opening, assistant(first.message.content), user("Thanks")]
        reused, _, second = ask(chat)
        assert reused == length - 1
        assert ask([user("Remember that my pin=47")])[0] == 0
        reused, _, alone = ask(chat, user="alone")
        assert (reused, alone.token_ids) == (0, second.token_ids)
