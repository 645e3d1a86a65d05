"""What /metrics reports."""

from __future__ import annotations

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from kogen.serve.backend import Health

CONTENT_TYPE = prometheus_client.CONTENT_TYPE_LATEST
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, "kogen", registry=registry)

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(name, meaning, (), "kogen", registry=registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(name, meaning, (), "kogen", registry=registry, buckets=_SECONDS)

        self.requests = counter("requests", "Requests that ended; 499 is a disconnect.", "endpoint", "status")
        self.prompt_tokens = counter("prompt_tokens", "Tokens of prompts, the cached ones included.")
        self.cached_tokens = counter("cached_tokens", "Tokens of prompts that were in a KV cache already.")
        self.completion_tokens = counter("completion_tokens", "Tokens of replies.")
        self.waiting = gauge("requests_waiting", "Requests that have no token yet.")
        self.running = gauge("requests_running", "Requests that have had their first token.")
        self.first_token = seconds("first_token_seconds", "From a request's arrival to its first token.")
        self.duration = seconds("request_seconds", "From a request's arrival to its last token.")
        self._ready = gauge("replicas_ready", "Engines that can serve.")
        self._free = gauge("device_free_bytes", "Free GPU memory; NaN in the simulator and with replicas.")

    def report(self, health: Health) -> bytes:
        self._ready.set(health.ready)
        self._free.set(float("nan") if health.free_bytes is None else health.free_bytes)
        return prometheus_client.generate_latest(self._registry)
