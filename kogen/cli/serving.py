"""`kogen serve`."""

from __future__ import annotations

import ipaddress
import logging
import math
import os
import re
import signal
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

import click

from kogen.cli import options
from kogen.cli.chat_template import chat_template
from kogen.cli.sampling import generation_config
from kogen.compiler.spec import BuildSpec
from kogen.engine.load_options import LoadOptions
from kogen.extras import require_extra
from kogen.serve.backend import Backend
from kogen.serve.settings import KEY_VARIABLE, KEYS_VARIABLE, ServerSettings

_log = logging.getLogger("kogen")


def _keys(context: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> tuple[str, ...]:
    """An empty variable is more likely a slip than a wish for no key. A single key may contain commas."""
    keys = list(given)
    if not given and KEY_VARIABLE in os.environ:
        keys.append(os.environ[KEY_VARIABLE])
    if not given and KEYS_VARIABLE in os.environ:
        keys += os.environ[KEYS_VARIABLE].replace(",", " ").split() or [""]
    if not all(re.fullmatch(r"[!-~]+", key.strip()) for key in keys):
        raise click.BadParameter(
            f"each key, from here, ${KEY_VARIABLE} or ${KEYS_VARIABLE}, must be ASCII with no spaces, and not empty; "
            f"for several, repeat --api-key or list them in ${KEYS_VARIABLE}"
        )
    return tuple(key.strip() for key in keys)


@contextmanager
def _backend(spec: BuildSpec, load: LoadOptions, replicas: int | None, ray_address: str | None) -> Iterator[Backend]:
    from kogen.serve.cluster import ray_cluster
    from kogen.serve.local import LocalBackend

    if not replicas:
        with closing(LocalBackend.load(spec, load)) as local:
            yield local
        return
    with ray_cluster(ray_address, load.device, spec.target) as device:
        from kogen.serve.replicas import ReplicaBackend

        with closing(ReplicaBackend(spec, replace(load, device=device), replicas)) as backend:
            yield backend


@click.command()
@click.argument("model")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes a free one.")
@click.option("--name", help="The model's name in the API. [its hub id, or its folder's name]")
@click.option(
    "--api-key",
    "api_keys",
    multiple=True,
    metavar="KEY",
    callback=_keys,
    help=f"Require this key; repeat it for several. [${KEY_VARIABLE}, ${KEYS_VARIABLE}]",
)
@click.option(
    "--allow-host", "allowed_hosts", multiple=True, metavar="NAME", help="With no API key, also accept this host name."
)
@click.option(
    "--queue",
    type=click.IntRange(min=0),
    default=ServerSettings.queue,
    show_default=True,
    help="Requests that may wait.",
)
@click.option(
    "--max-request-bytes",
    type=click.IntRange(min=1),
    default=ServerSettings.max_request_bytes,
    show_default=True,
    help="The size of the largest request body.",
)
@click.option(
    "--grace",
    "grace_s",
    type=click.FloatRange(0, 3600),
    default=ServerSettings.grace_s,
    show_default=True,
    metavar="SECONDS",
    help="The time that requests have to finish at shutdown.",
)
@click.option("--replicas", type=click.IntRange(1, 1024), metavar="N", help="Run this many engines on Ray Serve.")
@click.option("--ray-address", metavar="HOST:PORT", help="The Ray cluster of the replicas. [a new one, on loopback]")
@options.batching
@options.loading
@chat_template
@generation_config
def serve(
    spec: BuildSpec,
    host: str,
    port: int,
    allowed_hosts: tuple[str, ...],
    replicas: int | None,
    ray_address: str | None,
    load: LoadOptions,
    **given: Any,
) -> None:
    """Serve OpenAI's and Anthropic's APIs, and a chat page. Up to --batch requests run together."""
    if math.isnan(given["grace_s"]):
        raise click.BadParameter("expected a number of seconds, not nan", param_hint="--grace")
    if ray_address is not None and not replicas:
        raise click.UsageError("--ray-address needs --replicas")
    require_extra(*(("ray", "--replicas") if replicas else ("serve", "serving")))
    from kogen.serve.server import Server, listen, url_of

    settings = ServerSettings(allowed_hosts=(host, *allowed_hosts), **given)
    with listen(host, port) as listener:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # While the model loads.
        if not (settings.api_keys or ipaddress.ip_address(listener.getsockname()[0]).is_loopback):
            _log.warning("anyone who can reach %s can use the model; set $%s to prevent it", host, KEY_VARIABLE)
        with _backend(spec, load, replicas, ray_address) as backend:
            server = Server(backend, settings)
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, server.handle_exit)
            click.echo(f"Serving {settings.name or backend.about.name} on {backend.about.device} at {url_of(listener)}")
            server.run([listener])
