"""Joins a Ray cluster, or starts one that keeps to this machine, and keeps each replica to its own GPUs."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from kogen.errors import DeviceError, KogenError
from kogen.runtime.cards import VISIBLE_VARIABLES, cards_from, choose_card, device_of, find_card
from kogen.target.card import Card
from kogen.target.schema import Target

_OBJECT_STORE_BYTES = 256 << 20  # Only prompts and replies pass through it.


@contextmanager
def ray_cluster(address: str | None, device: str, target: Target | None) -> Iterator[str]:
    """Gives the device for the replicas. On this machine, it is the one that was found.

    Ray reads its variables as it is imported, so nothing may import it before this.
    """
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    gpus = 0
    if address is None:
        card = choose_card(device, target.vendor if target else None)
        device, gpus = (device_of(card), _show_to_ray(card)) if card else ("sim", 0)
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On Linux too, this keeps Ray on loopback.
    import ray

    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    try:
        if address is None:
            with _without_dashboard():
                sizes = {"num_cpus": 1, "num_gpus": gpus, "object_store_memory": _OBJECT_STORE_BYTES}
                ray.init("local", include_dashboard=False, **sizes, **quiet)
        else:
            try:
                ray.init(address, **quiet)
            except (ConnectionError, ValueError) as cause:
                raise KogenError(f"cannot join Ray at {address!r}: {cause}; check --ray-address") from None
        yield device
    finally:
        ray.shutdown()


def _show_to_ray(first: Card) -> int:
    """Counts the GPUs, since Ray counts AMD's only with a library that not every ROCm has.

    Ray may also take them for the other vendor's, so both vendors' variables get the same list.
    """
    count = len(cards_from(first))
    # HIP reads CUDA's variable if its own is not set.
    listed = _listed(VISIBLE_VARIABLES[first.vendor]) or _listed(VISIBLE_VARIABLES["nvidia"]) or range(count)
    for variable in VISIBLE_VARIABLES.values():
        os.environ[variable] = ",".join(map(str, listed[:count]))
    return count


def keep_replica_to(gpus: Sequence[int | str], device: str) -> None:
    """For a replica's constructor, before any driver starts. `gpus` are from `ray.get_gpu_ids()`.

    Ray sets the variable of the vendor that it recognised, and takes AMD's GPUs for NVIDIA's if it cannot count them.
    """
    if not gpus and device != "sim" and (card := find_card()):
        raise DeviceError(
            f"Ray counts no GPU, so all replicas on a node would share its first {card.name}; "
            "start each node with `ray start --num-gpus=N`, or use --device sim"
        )
    for variable in VISIBLE_VARIABLES.values():
        listed = _listed(variable)
        if gpus and len(listed) != len(gpus):
            # A string is a name from the list that Ray read, and a number is a place among the node's GPUs.
            own = (listed[gpu] if isinstance(gpu, int) and gpu < len(listed) else str(gpu) for gpu in gpus)
            os.environ[variable] = ",".join(own)


def _listed(variable: str) -> list[str]:
    return [name.strip() for name in os.environ.get(variable, "").split(",") if name.strip()]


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
