"""Who waits for whom: the queue's order, clients that stall, and shutdown."""

import signal
import socket
from contextlib import ExitStack, closing

import openai
import psutil
import pytest
from servers import speaking, until

from kogen.serve import completions

TEXT = "/v1/completions"


def test_requests_are_served_in_order_of_arrival(tiny, tmp_path):
    with speaking(tiny("llama"), tmp_path, slots=1) as site, ExitStack() as stack:
        site.kernel.say("x" * 4000, rate=50)
        connections = []
        for waiting, prompt in enumerate("abcd"):
            body = {"prompt": prompt, "max_tokens": 1 if waiting else 4000}
            connections.append(stack.enter_context(closing(site.send(TEXT, body))))
            until(lambda: site.load() == (1, len(connections) - 1))
        connections[0].close()
        until(lambda: site.load() == (0, 0))
        assert site.kernel.prompts == list("abcd")


def test_a_client_that_stops_reading_is_dropped(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(completions, "SEND_S", 0.5)
    with speaking(tiny("llama"), tmp_path) as site, socket.socket() as client:
        site.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
        site.kernel.say("x" * 4000, rate=100)
        body = b'{"model": "m", "prompt": "a", "max_tokens": 4000, "stream": true}'
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
        client.connect(("127.0.0.1", site.port))
        head = (
            f"POST {TEXT} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        )
        client.sendall(f"{head}\r\n\r\n".encode() + body)
        until(lambda: site.metric("requests_total", status="499") == 1)
        until(lambda: client.getsockname() not in [one.raddr for one in psutil.Process().net_connections("tcp")], 5)
        assert site.load() == (0, 0)


def test_a_signal_lets_replies_finish_and_a_second_ends_them(tiny, tmp_path):
    with speaking(tiny("llama"), tmp_path, grace_s=600) as site:
        site.kernel.say("x" * 4000, rate=100)
        short, long = (site.chat(max_tokens=count, stream=True) for count in (80, 4000))
        site.server.handle_exit(signal.SIGTERM, None)
        assert "".join(chunk.choices[0].delta.content for chunk in short) == "x" * 80
        site.server.handle_exit(signal.SIGTERM, None)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(long)
