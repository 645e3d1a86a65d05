"""Joins a Ray cluster, or starts one that keeps to this machine."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

from kogen.errors import KogenError

_OBJECT_STORE_BYTES = 256 << 20  # Only prompts and replies pass through it.


@contextmanager
def ray_cluster(address: str | None) -> Iterator[None]:
    """Ray reads its variables as it is imported, so nothing may import it before this."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address is None:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On Linux too, this keeps Ray on loopback.
    import ray

    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    try:
        if address is None:
            with _without_dashboard():
                ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=_OBJECT_STORE_BYTES, **quiet)
        else:
            try:
                ray.init(address, **quiet)
            except (ConnectionError, ValueError) as cause:
                raise KogenError(f"cannot join Ray at {address!r}: {cause}; check --ray-address") from None
        yield
    finally:
        ray.shutdown()


def bind_replica_to_node() -> None:
    """For a replica's constructor. Serve then opens a port on every interface, whatever the node's address is."""
    import ray
    from ray._common.network_utils import build_address
    from ray.serve._private import replica

    add_port, own = replica.add_port_to_grpc_server, build_address(ray.util.get_node_ip_address(), 0)
    replica.add_port_to_grpc_server = lambda server, address: add_port(server, own)


@contextmanager
def _without_dashboard() -> Iterator[None]:
    """With the dashboard and statistics off, Ray still starts their process, which queries clouds' metadata services.

    No setting prevents that, and Serve has no need of the process.
    """
    from ray._private.node import Node

    start, Node.start_api_server = Node.start_api_server, lambda *given, **named: None
    try:
        yield
    finally:
        Node.start_api_server = start
