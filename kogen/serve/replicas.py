"""The backend whose engines are replicas of a Ray Serve deployment."""

from __future__ import annotations

import asyncio
import hashlib
import logging
import re
import secrets
import threading
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from itertools import takewhile
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.config import RequestRouterConfig
from ray.serve.exceptions import RayServeException

from kogen.compiler.spec import BuildSpec
from kogen.engine.load_options import LoadOptions
from kogen.errors import DeviceError, KogenError
from kogen.serve.backend import About, Ask, Health, Update
from kogen.serve.cluster import bind_replica_to_node, keep_replica_to
from kogen.serve.local import LocalBackend
from kogen.serve.refusals import ApiError, refusal_for
from kogen.text.chats import Conversation

_GATHER_S = 0.02  # An update costs more through Ray.
_WATCH_S, _SILENCE_S = 0.5, 30.0
_TRIES = 3
_OPENING = 64  # The tokens by which a plain prompt is routed; of text, four characters for each.
_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
_log = logging.getLogger("kogen")


class Replica:
    """It lives in a process of Ray's, which sees only its own GPUs."""

    def __init__(self, spec: BuildSpec, options: LoadOptions) -> None:
        bind_replica_to_node()
        keep_replica_to(ray.get_gpu_ids(), options.device)
        self._backend = LocalBackend.load(spec, options, _GATHER_S)

    async def about(self) -> About:
        return self._backend.about

    async def reply(self, ask: Ask) -> AsyncGenerator[Update | ApiError, None]:
        try:
            async with aclosing(self._backend.reply(ask)) as updates:
                async for update in updates:
                    yield update
        except Exception as cause:  # Raised, it would be taken for the loss of the replica.
            yield refusal_for(cause)

    async def count(self, asks: Sequence[Ask]) -> AsyncGenerator[list[int] | ApiError, None]:
        try:
            yield await self._backend.count(asks)
        except Exception as cause:
            yield refusal_for(cause)

    async def check_health(self) -> None:
        """Serve replaces a replica that fails this three times in a row."""
        if error := (await self._backend.health()).error:
            raise DeviceError(error)


class ReplicaBackend:
    """The turns of a conversation go to one replica, which has their prefix, unless its batch slots are all taken.

    A request that loses its replica before its first token goes to another. After that it gets an error.
    """

    def __init__(self, spec: BuildSpec, options: LoadOptions, replicas: int) -> None:
        self._name = f"kogen-{secrets.token_hex(4)}"
        deployment = serve.deployment(
            Replica,
            num_replicas=replicas,
            ray_actor_options={"num_cpus": 0, "num_gpus": _gpus_each(spec, options.device, replicas)},
            max_ongoing_requests=spec.batching.batch,
            max_constructor_retry_count=2,
            health_check_period_s=2,
            graceful_shutdown_wait_loop_s=0.1,
            graceful_shutdown_timeout_s=5,
            logging_config={"enable_access_log": False},
            request_router_config=RequestRouterConfig(
                request_router_class=_ROUTER,
                request_router_kwargs={"num_fallback_replicas": replicas - 1},
                initial_backoff_s=0.005,
                max_backoff_s=0.05,
            ),
        )
        logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)
        serve.start(proxy_location="Disabled")
        try:
            bound = deployment.bind(spec, replace(options, progress=False))
            self._handle = serve.run(bound, name=self._name, route_prefix=None)
            self.about: About = replace(self._handle.about.remote().result(), replicas=replicas)
        except BaseException as cause:
            reason = self._reason(cause) if isinstance(cause, RuntimeError) else None
            self._delete()
            if reason is None:
                raise
            raise KogenError(f"a replica could not start: {reason}") from None
        self._slots = asyncio.Semaphore(replicas * spec.batching.batch)  # Serve's own queue does not keep the order.
        self._ready, self._heard_at, self._closing = replicas, time.monotonic(), threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="kogen-replicas", daemon=True)
        self._watcher.start()

    def reply(self, ask: Ask) -> AsyncGenerator[Update, None]:
        return self._call("reply", ask, _session(ask), lambda update: update.finish_reason is not None)

    async def count(self, asks: Sequence[Ask]) -> list[int]:
        async with aclosing(self._call("count", asks, _session(asks[0]), lambda counts: True)) as results:
            return list(await anext(results))

    async def health(self) -> Health:
        if time.monotonic() - self._heard_at > _SILENCE_S:
            return Health(0, f"Ray has not answered for over {_SILENCE_S:.0f} s")
        down = self.about.replicas - self._ready
        return Health(self._ready, f"{down} of {self.about.replicas} replicas are being replaced" if down > 0 else None)

    def close(self) -> None:
        self._closing.set()
        self._watcher.join(_SILENCE_S)
        self._delete()

    async def _call(
        self, method: str, argument: Any, session: str, is_last: Callable[[Any], bool]
    ) -> AsyncGenerator[Any, None]:
        handle, begun = self._handle.options(method_name=method, stream=True, session_id=session), False
        async with self._slots:
            for _ in range(_TRIES):
                results = handle.remote(argument)
                try:
                    while True:
                        result = await self._next(results)
                        begun = True
                        yield result
                        if is_last(result):
                            return
                except (RayError, RayServeException) as error:
                    _log.warning("a request lost its replica: %s", type(error).__name__)
                    if begun:
                        break
                finally:
                    results.cancel()
        raise ApiError("the replica that had this request was lost; send it again", code="replica_lost", status=503)

    async def _next(self, results: Any) -> Any:
        """Serve would wait without end for a replica to appear."""
        coming = asyncio.ensure_future(anext(results))
        coming.add_done_callback(lambda done: done.cancelled() or done.exception())  # Serve makes a cancel an error.
        try:
            while not (await asyncio.wait([coming], timeout=_WATCH_S))[0]:
                if not (health := await self.health()).ready:
                    raise ApiError(f"no replica is ready: {health.error}", code="no_replica", status=503)
        finally:
            coming.cancel()
        if isinstance(result := coming.result(), ApiError):
            raise result
        return result

    def _watch(self) -> None:
        while not self._closing.wait(_WATCH_S):
            with suppress(RayError, RayServeException, KeyError):
                self._ready, self._heard_at = self._status().replica_states.get("RUNNING", 0), time.monotonic()

    def _status(self) -> Any:
        return serve.status().applications[self._name].deployments[Replica.__name__]

    def _reason(self, failure: RuntimeError) -> str:
        """The replica's own error is only in the traceback that Serve keeps."""
        told = str(failure)
        with suppress(RayError, RayServeException, KeyError):
            told = self._status().message or told
        own: list[str] = re.findall(r"kogen\.errors\.\w+: (.*)", told)
        return own[-1] if own else told

    def _delete(self) -> None:
        """A cluster that was joined outlives the server."""
        with suppress(RayError, RayServeException, TimeoutError):
            serve.delete(self._name)


def _gpus_each(spec: BuildSpec, device: str, replicas: int) -> int:
    present = int(ray.cluster_resources().get("GPU", 0))
    if device == "sim":
        return 0
    if device == "auto" and not present:
        _log.warning("Ray has no GPU, so the replicas run in the simulator, thousands of times slower")
        return 0
    each = spec.parallel.gpus
    if each * replicas > present:
        raise DeviceError(
            f"{replicas} replicas need {each * replicas} GPUs, but Ray has {present}; lower --replicas, or start the "
            "nodes of a cluster that miscounts them with `ray start --num-gpus=N`"
        )
    return each


def _session(ask: Ask) -> str:
    """The same for all turns of a conversation. It depends on this request alone, so it tells nothing of others."""
    prompt = ask.prompt
    opening: object
    if isinstance(prompt, Conversation):
        opening = list(takewhile(lambda message: message["role"] != "assistant", prompt.messages))
    else:
        opening = prompt[: _OPENING * (4 if isinstance(prompt, str) else 1)]
    return hashlib.sha256(ascii((ask.cache_scope, opening)).encode()).hexdigest()
