"""Idle, stalled and malformed connections hold up nobody."""

import json
import logging
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress

import pytest
from servers import Site, speaking, until

from kogen.serve import bodies, connections

TEXT, MAX_BYTES = "/v1/completions", 100_000
HEAD = f"POST {TEXT} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n".encode()
CHUNKED = HEAD + b"Transfer-Encoding: chunked\r\n\r\n"
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


def post(body, length=None):
    return HEAD + b"Content-Length: %d\r\n\r\n" % (length or len(body)) + body


def connect(stack, site, data=b""):
    client = stack.enter_context(socket.create_connection(("127.0.0.1", site.port), timeout=20))
    client.sendall(data)
    return client


def until_closed(client):
    data = b""
    with suppress(ConnectionError):
        while chunk := client.recv(1 << 16):
            data += chunk
    return data


def serves(site):
    return site.fetch("/health")[1]["status"] == "ok" and site.fetch(TEXT, {"prompt": [1], "max_tokens": 2})[0] == 200


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("connections")
    with speaking(tiny("llama"), folder, slots=1, queue=0, max_request_bytes=MAX_BYTES) as site:
        site.bodies = site.server._completions.bodies
        yield site


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def site(server, stack, monkeypatch, caplog):
    errors = []
    monkeypatch.setattr(logging.getLogger("uvicorn.error"), "error", lambda *given, **more: errors.append(given))
    server.kernel.say("Hello")
    yield server
    stack.close()
    until(lambda: not server.bodies.held_bytes and not server.server._connections.open)
    assert not errors and not caplog.get_records("call")


FEW_FILES = """
import asyncio, resource
from types import SimpleNamespace
from kogen.serve.backend import About, Health, Update
from kogen.serve.server import Server, listen
from kogen.serve.settings import ServerSettings
from kogen.text.deltas import Text

async def health():
    return Health(1)

async def reply(ask):
    yield Update([Text("a")], [1], 1, 0, None)
    if ask.max_tokens > 2:
        await asyncio.Event().wait()
    yield Update([Text("b")], [2], 1, 0, "length")

resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
with listen("127.0.0.1", 0) as listener:
    backend = SimpleNamespace(about=About("m", "", 9, 1, True), health=health, reply=reply)
    server = Server(backend, ServerSettings(queue=64, grace_s=0))
    print(listener.getsockname()[1], flush=True)
    server.run([listener])
"""


def test_more_idle_and_stalled_sockets_than_files_displace_only_each_other(stack, tmp_path):
    log = stack.enter_context((tmp_path / "log").open("w"))
    with subprocess.Popen([sys.executable, "-c", FEW_FILES], stdout=subprocess.PIPE, stderr=log) as process:
        try:
            site = Site(int(process.stdout.readline()))
            stream = stack.enter_context(closing(site.send(TEXT, {"prompt": "a", "stream": True}))).getresponse()
            for data in (b"", HEAD, post(b"{", 9)):
                for _ in range(260):
                    connect(stack, site, data)
                start = time.monotonic()
                assert serves(site) and time.monotonic() - start < connections.HEADERS_S / 2
            assert site.load() == (1, 0)
        finally:
            process.terminate()
        assert b"shutting down" in stream.read() and process.wait(20) == 0
    assert (tmp_path / "log").read_text() == ""


@pytest.mark.parametrize("before", [b"", HEALTH, post(b"", MAX_BYTES + 1)], ids=["new", "kept alive", "refused"])
def test_slow_headers_are_dropped_however_they_trickle(site, stack, monkeypatch, before):
    monkeypatch.setattr(connections, "HEADERS_S", 0.3)
    client = connect(stack, site, before)
    assert not before or client.recv(9) == b"HTTP/1.1 "
    with pytest.raises(ConnectionError):
        for byte in HEAD + b"X: " + b"x" * 400:
            client.sendall(bytes([byte]))
            time.sleep(0.02)


def test_a_silent_connection_is_dropped_but_not_one_that_is_kept_alive_or_served(site, stack, monkeypatch):
    monkeypatch.setattr(connections, "HEADERS_S", 0.5)
    site.kernel.say("x" * 8, rate=10)
    kept = stack.enter_context(closing(site.send("/health")))
    kept.getresponse().read()
    silent = connect(stack, site)
    assert site.fetch(TEXT, {"prompt": "a"})[0] == 200 and until_closed(silent) == b""
    kept.request("GET", "/health")
    assert kept.getresponse().status == 200


def test_stalled_bodies_hold_no_place_and_are_dropped(site, stack, monkeypatch):
    for _ in range(65):
        connect(stack, site, post(b"{", 9))
    until(lambda: site.bodies.held_bytes == 65)
    assert serves(site)
    monkeypatch.setattr(bodies, "_ARRIVAL_S", 0.05)
    assert until_closed(connect(stack, site, post(b"{", 9))).startswith(b"HTTP/1.1 408")


def test_bodies_in_flight_have_a_budget_and_the_oldest_gives_way(site, stack):
    clients = []
    for count in range(1, 9):
        clients.append(connect(stack, site, post(b" " * (MAX_BYTES - 1), MAX_BYTES)))
        until(lambda count=count: site.bodies.held_bytes == count * (MAX_BYTES - 1))
    assert site.fetch(TEXT, b'{"model": "m", "prompt": "a"}'.ljust(MAX_BYTES))[0] == 200
    assert b"limit of 800,000 bytes" in until_closed(clients[0])
    assert site.bodies.held_bytes == 7 * (MAX_BYTES - 1)


def test_a_client_that_does_not_read_leaves_the_queue_and_can_still_have_its_reply(tiny, tmp_path):
    with speaking(tiny("llama"), tmp_path, slots=1, queue=0) as site, socket.socket() as client:
        site.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
        client.connect(("127.0.0.1", site.port))
        (connection,) = until(lambda: list(site.server._connections.droppable))
        connection._transport.set_write_buffer_limits(1)
        site.kernel.say("X" * 300, rate=200)
        body = json.dumps({"model": "m", "prompt": "a", "max_tokens": 400, "stream": True}).encode()
        client.sendall(post(body).replace(b"Host:", b"Connection: close\r\nHost:"))
        until(lambda: connection.blocked_at)
        until(lambda: site.load() == (0, 0))
        assert serves(site) and connection.blocked_at
        reply = until_closed(client).partition(b"\r\n\r\n")[2]
        assert reply.count(b"X") == 300 and b"[DONE]" in reply


def test_health_says_when_requests_are_refused(site):
    site.kernel.say("x" * 4000, rate=50)
    with closing(site.send(TEXT, {"prompt": "a", "max_tokens": 4000})):
        until(lambda: site.load() == (1, 0))
        status, health = site.fetch("/health")
        assert (status, health["status"], site.fetch(TEXT, {"prompt": "a"})[0]) == (200, "busy", 429)
    until(lambda: site.fetch("/health")[1]["status"] == "ok")


@pytest.mark.parametrize(
    "parts",
    [
        [b"\x16\x03\x01 no HTTP\r\n\r\n"],
        [HEAD + b"X: " + b"x" * 100_000],
        [CHUNKED + b"no size\r\n"],
        [CHUNKED.replace(b"json", b"xml") + b"no size\r\n"],
        [CHUNKED.replace(b"json", b"xml"), b"no size\r\n"],
        [CHUNKED.replace(b"POST /v1/completions", b"GET /health") + b"no size\r\n"],
    ],
    ids=["not HTTP", "endless header", "bad chunk", "bad chunk and type", "bad chunk after a refusal", "on /health"],
)
def test_bad_http_closes_the_connection_and_logs_nothing(site, stack, parts):
    client, answer = connect(stack, site), b""
    with suppress(ConnectionError):
        for part in parts:
            client.sendall(part)
            answer += client.recv(1 << 16)
    assert (answer + until_closed(client))[:10] in (b"HTTP/1.1 4", b"") and serves(site)


def test_a_body_in_tiny_chunks_has_a_limit_on_cpu_time(site, stack, monkeypatch):
    monkeypatch.setattr(site.server._connections, "decode_s", 0.02)
    client = connect(stack, site, CHUNKED)
    with suppress(ConnectionError):
        client.sendall(b"1\r\n \r\n" * (MAX_BYTES - 1) + b"0\r\n\r\n")
    assert until_closed(client) == b"" and serves(site)
