"""Two simulator replicas on a Ray cluster of the server's own."""

import importlib.util
import ipaddress
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import openai
import psutil
import pytest
from api_clients import APIS, anthropic_client
from checkpoints import copy_with
from servers import HELLO, Site, until
from tokenizer_files import BOS, add_tokenizer

import kogen
from benchmarks.serving.client import started

pytestmark = [pytest.mark.full, pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray extra")]
LONG = {"messages": HELLO, "max_tokens": 2000, "ignore_eos": True}


def alive(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found += [process] if process.status() != psutil.STATUS_ZOMBIE else []
    return found


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    return add_tokenizer(copy_with(tiny("llama"), tmp_path_factory.mktemp("replicated") / "m", eos_token_id=BOS))


@pytest.fixture(scope="module")
def site(folder):
    options = ("--device=sim", "--port=0", "--name=m", "--replicas=2", "--batch=2", "--queue=2")
    with started("kogen", "serve", str(folder), *options) as (server, port):
        site = Site(port)
        site.processes = lambda: alive(psutil.Process(server.pid).children(recursive=True))
        yield site
        processes = site.processes()
    assert server.returncode == 0
    until(lambda: not alive(processes))


def test_the_cluster_keeps_to_loopback_and_has_no_dashboard(site):
    sockets = [one for process in site.processes() for one in process.net_connections("tcp")]
    addresses = {
        ipaddress.ip_address(end.ip.removeprefix("::ffff:")) for one in sockets for end in (one.laddr, one.raddr) if end
    }
    assert addresses and all(address.is_loopback for address in addresses)
    assert not any("dashboard.py" in " ".join(process.cmdline()) for process in site.processes())


def test_turns_find_their_prefix(site):
    for opening in "abcdef":
        messages = [{"role": "user", "content": opening}]
        first = site.chat(messages, max_tokens=2)
        second = site.chat([*messages, {"role": "assistant", "content": "x"}, *HELLO], max_tokens=1)
        assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens


def test_the_other_apis_choices_and_grammars_reach_the_replicas(site):
    for api in APIS.values():
        assert api(site, stream=True).ask(HELLO, guided_choice=["yes", "no"]).text in ("yes", "no")
    count = anthropic_client(site).messages.count_tokens(model="m", messages=HELLO).input_tokens
    assert count == site.chat(max_tokens=1).usage.prompt_tokens
    reply = site.complete(["a", "b", "c"], n=2, echo=True, max_tokens=1, logprobs=1)
    assert [(one.text[0], len(one.logprobs.tokens)) for one in reply.choices] == [(one, 3) for one in "aabbcc"]
    with pytest.raises(openai.BadRequestError, match="guided_regex: "):
        site.chat(extra_body={"guided_regex": "("})


def test_limits_and_cancels_are_those_of_one_engine(site):
    with pytest.raises(openai.BadRequestError, match="prompt is too long"):
        site.chat([{"role": "user", "content": "a" * 3000}], stream=True)
    for _ in range(2):  # The second round has batch slots only if the replicas gave up the first.
        with ExitStack() as stack:
            for number in range(6):
                stack.enter_context(closing(site.send("/v1/chat/completions", {**LONG, "stream": number % 2 == 0})))
            until(lambda: site.load() == (4, 2))
            with pytest.raises(openai.RateLimitError):
                site.chat()
        until(lambda: site.load() == (0, 0))


def test_a_replica_is_killed_under_load(site, folder):
    asks = [
        {"messages": [{"role": "user", "content": str(seed)}], "seed": seed, "stream": seed % 2 == 0}
        for seed in range(16)
    ]
    with kogen.load(folder, device="sim") as engine:
        expected = [engine.generate(ask["messages"], 60, 1.0, seed=ask["seed"]).token_ids for ask in asks]

    def is_right(ask, tokens):
        got = []
        try:
            reply = site.chat(**ask, max_tokens=60, extra_body={"return_token_ids": True})
            for chunk in reply if ask["stream"] else [reply]:
                got += chunk.choices[0].token_ids
        except openai.APIError as error:
            assert error.code == "replica_lost" and got == tokens[: len(got)]
            return False
        assert got == tokens
        return True

    def replicas():
        return [process for process in site.processes() if "ServeReplica" in " ".join(process.cmdline())]

    victim, survivor = replicas()
    with ThreadPoolExecutor(6) as pool:
        outcomes = pool.map(is_right, asks, expected, timeout=180)
        until(lambda: site.load() == (4, 2))
        victim.kill()
        until(lambda: site.fetch("/health")[1]["status"] == "degraded", 60)
        assert 1 <= list(outcomes).count(False) <= 2  # Only those that were on it.
        until(lambda: site.fetch("/health")[1]["status"] == "ok", 120)
        assert all(pool.map(is_right, asks[:6], expected, timeout=180))
    assert len(replicas()) == 2 and survivor in replicas() and victim not in replicas()


def test_with_every_replica_gone_a_request_does_not_hang(site):
    for process in site.processes():
        if "ServeReplica" in " ".join(process.cmdline()):
            process.kill()
    with pytest.raises(openai.InternalServerError, match=r"no replica is ready|was lost"):
        site.chat(max_tokens=1)
    until(lambda: site.fetch("/health")[1]["status"] != "ok", 60)
    until(lambda: site.fetch("/health")[1]["status"] == "ok", 120)
    assert site.chat(max_tokens=1).usage.completion_tokens == 1


def test_a_model_that_cannot_load_gives_its_own_error(tmp_path):
    command = [sys.executable, "-m", "kogen", "serve", str(tmp_path), "--device=sim", "--port=0", "--replicas=1"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "a replica could not start" in done.stderr and "config.json" in done.stderr
