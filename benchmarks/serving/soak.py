"""Many mixed requests at once, each compared with the same request alone, while memory is watched."""

from __future__ import annotations

import http.client
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

from benchmarks.serving.cases import Case, features_of, make_cases
from benchmarks.serving.client import Client
from kogen.errors import KogenError
from kogen.serve.settings import ServerSettings

_KINDS = {"whole": 35, "streamed": 35, "cancelled stream": 10, "abandoned": 10, "bad": 10}
_ROUNDS = 5  # Memory is read after each. The first warms up.
_USES = 5  # Of each distinct request, on average.
_IDLE_S = 60.0


def _bad(body: dict[str, Any], vocabulary: int, draw: random.Random) -> tuple[dict[str, Any] | bytes, int]:
    """With the status that it must get."""
    plain = {"model": body["model"], "prompt": [1]}
    choices: list[tuple[dict[str, Any] | bytes, int]] = [
        (b'{"model": ', 400),
        (b"\xff\xfe", 400),
        (b"[" * 5000, 400),
        (b" " * (ServerSettings.max_request_bytes + 1), 413),
        ({**body, "model": "another"}, 404),
        ({**body, "n": 0}, 400),
        ({**body, "temperature": -1}, 400),
        ({**plain, "structured_outputs": {"regex": "("}}, 400),
        ({**plain, "prompt": []}, 400),
        ({**plain, "prompt": [vocabulary + 10**6], "stream": True}, 400),
        ({**plain, "prompt": [1] * 20000}, 400),
    ]
    return draw.choice(choices)


def _run_one(client: Client, kind: str, case: Case, vocabulary: int, draw: random.Random) -> str | None:
    """What was wrong, if anything."""
    alone = case.alone
    if kind == "abandoned":
        client.send({**case.body, "stream": draw.random() < 0.5})
        time.sleep(draw.random() * min(alone.total_s, 1.0))
        client.close()
        return None
    if kind == "bad":
        body, status = _bad(case.body, vocabulary, draw)
        got = client.ask(body)
        return None if got.status == status and got.error else f"expected an error {status}, got {got}"
    cut = draw.randint(1, 3) if kind == "cancelled stream" else None
    got = client.ask({**case.body, "stream": kind != "whole"}, cut)
    begins = got.token_ids == alone.token_ids[: len(got.token_ids)] and alone.text.startswith(got.text)
    if kind != "whole" and alone.finish_reason == "length":  # Only a stream shows the start of a call that is cut.
        got.calls = alone.calls if got.calls.startswith(alone.calls) else got.calls
    early = got.finish_reason in (None, alone.finish_reason) if alone.later_choices else not got.finish_reason
    right = got == alone or (got.events == cut and begins and early and not got.error)
    return None if right else f"{case.body} gave {got}, but alone {alone}"


def _idle_metrics(client: Client) -> dict[str, float]:
    deadline = time.monotonic() + _IDLE_S
    while (found := client.metrics())["kogen_requests_waiting"] + found["kogen_requests_running"]:
        if time.monotonic() > deadline:
            raise KogenError(f"the server still has requests {_IDLE_S:.0f} s after its clients left")
        time.sleep(0.05)
    return found


def soak(port: int, requests: int, clients: int, vocabulary: int, tokens: int, seed: int) -> dict[str, Any]:
    draw = random.Random(seed)
    with closing(Client(port)) as client:
        device, cases = client.card()["device"], make_cases(client, -(-requests // _USES), vocabulary, tokens, draw)
    kinds = draw.choices(list(_KINDS), list(_KINDS.values()), k=requests)
    plan = [(kind, draw.choice(cases), draw.getrandbits(32)) for kind in kinds]

    def work(share: list[tuple[str, Case, int]]) -> list[str]:
        faults = []
        with closing(Client(port)) as client:
            for kind, case, seed in share:
                try:
                    fault = _run_one(client, kind, case, vocabulary, random.Random(seed))
                except (OSError, http.client.HTTPException) as error:
                    fault = repr(error)
                    client.close()
                faults += [f"{kind}: {fault}"] if fault else []
        return faults

    wrong, samples, start = list[str](), [], time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        for part in (plan[n::_ROUNDS] for n in range(_ROUNDS)):
            wrong += (
                fault for faults in pool.map(work, (part[n::clients] for n in range(clients))) for fault in faults
            )
            with closing(Client(port)) as client:
                samples.append(_idle_metrics(client))
    host = [int(sample["process_resident_memory_bytes"]) for sample in samples]
    return {
        "device": device,
        "requests": dict(Counter(kinds)),
        "distinct": len(cases),
        "distinct_with": dict(Counter(feature for case in cases for feature in features_of(case))),
        "clients": clients,
        "seconds": time.perf_counter() - start,
        "wrong": len(wrong),
        "first_wrong": wrong[:5],
        "host_bytes_after_each_round": host,
        "host_growth_bytes": host[-1] - host[0],
        "gpu_growth_bytes": samples[0]["kogen_device_free_bytes"] - samples[-1]["kogen_device_free_bytes"],
        "open_files_after_each_round": [int(sample["process_open_fds"]) for sample in samples],
    }
