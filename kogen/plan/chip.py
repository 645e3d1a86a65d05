"""Lays a schedule's blocks on the chip, by the rules that the kernel follows."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from kogen.schedule.geometry import LATENT_SPAN, ceil_div
from kogen.schedule.program import Schedule
from kogen.schedule.tasks import Attention, LatentAttention, Projection


@dataclass(frozen=True)
class Block:
    """`weight_bytes` are streamed for each token. It `attends` if it has a part of what its heads see.

    Blocks and KV heads are numbered through all ranks of the GPU.
    """

    index: int
    rank: int
    weight_bytes: int
    kv_heads: tuple[int, ...]
    attends: bool


@dataclass(frozen=True)
class Cluster:
    """An XCD or a GPC."""

    name: str
    cache: str
    blocks: tuple[Block, ...]
    idle_sms: int


@dataclass(frozen=True)
class Side:
    """An IOD or a partition of the L2, and the clusters that are nearest to it."""

    name: str
    holds: str
    clusters: tuple[Cluster, ...]


@dataclass(frozen=True)
class Chip:
    sides: tuple[Side, ...]
    notes: tuple[str, ...]

    @property
    def blocks(self) -> list[Block]:
        return [block for side in self.sides for cluster in side.clusters for block in cluster.blocks]


def _share(count: int, part: int, parts: int) -> range:
    """How tiles are dealt to blocks, and blocks to dies."""
    return range(ceil_div(part * count, parts), ceil_div((part + 1) * count, parts))


def _mib(size: float) -> str:
    return f"{size / (1 << 20):.4g} MiB"


def _weight_bytes(schedule: Schedule, block: int) -> int:
    grid = schedule.grid
    return sum(
        len(routine.regions)
        * len(_share(task.streamed_tiles()[0], block, grid.blocks))
        * task.streamed_tiles()[1]
        * task.tile_bytes(grid.lanes)
        for routine, task in schedule.tasks()
        if isinstance(task, Projection) and task.matrices
    )


def _busy_splits(task: Attention, position: int, span: int) -> set[int]:
    """While spans are few, the splits are cut into one group for each slice, and every group attends to all spans."""
    spans = range((position + 1 - task.seen(position, 0)) // span, position // span + 1)
    group = task.splits // task.slices
    if task.slices > 1 and len(spans) <= group:
        return {part * group + number for part in range(task.slices) for number in spans}
    return {number % task.splits for number in spans[: task.splits]}


def _blocks(schedule: Schedule, task: Attention | LatentAttention | None, position: int) -> list[Block]:
    grid, l2s = schedule.grid, schedule.placement.l2s
    heads: dict[int, set[int]] = defaultdict(set)
    attending = set()
    if isinstance(task, LatentAttention):
        heads.update((block, {0}) for block in range(min(grid.blocks, task.units * task.splits)))
        attending = set(range(task.units * min(task.splits, ceil_div(task.seen(position), LATENT_SPAN))))
    elif task:
        busy = _busy_splits(task, position, grid.consumers)
        for unit in range(task.units):
            l2, place = divmod(unit, task.units_per_l2)
            peers = _share(grid.blocks, l2, l2s)
            for split in range(task.splits):
                block = peers[(split * task.units_per_l2 + place) % len(peers)]
                heads[block].add(unit // (task.units // task.kv_heads))
                if split in busy:
                    attending.add(block)
    loads, kv_heads = [_weight_bytes(schedule, n) for n in range(grid.blocks)], task.kv_heads if task else 0
    return [
        Block(rank * grid.blocks + n, rank, load, tuple(rank * kv_heads + k for k in sorted(heads[n])), n in attending)
        for rank in range(schedule.ranks.hosted)
        for n, load in enumerate(loads)
    ]


def _clusters(schedule: Schedule, blocks: list[Block]) -> list[Cluster]:
    target = schedule.target
    count = target.xcds if target.chiplets else target.compute.gpcs or 1
    kind = "XCD" if target.chiplets else "GPC" if target.compute.gpcs else ""
    cache = f"L2 {_mib(target.l2.bytes)}" if target.l2.shared_by == "xcd" else ""
    clusters = []
    for n in range(count):
        sms = _share(target.compute.sms, n, count)
        roles = _share(len(blocks), n, count) if target.chiplets else sms
        own = tuple(blocks[roles.start : roles.stop])
        clusters.append(Cluster(f"{kind} {n}" if kind else "SMs", cache, own, max(0, len(sms) - len(own))))
    return clusters


def _sides(schedule: Schedule, clusters: list[Cluster]) -> tuple[Side, ...]:
    target, copies = schedule.target, schedule.placement.copies
    count = target.iods if target.chiplets else min(target.l2.partitions, len(clusters))
    sides = []
    for n in range(count):
        if target.chiplets:
            name, holds = f"IOD {n}", [f"cache {_mib(target.chiplets.iod_cache_bytes)}"]
            holds += [f"L2 {_mib(target.l2.bytes)}"] * (target.l2.shared_by == "iod")
            holds += [f"exchange copy {n}"] * (copies > 1)
        else:
            name, holds = f"L2 partition {n}" if count > 1 else "L2", [_mib(target.l2.bytes / count)]
        sides.append(Side(name, ", ".join(holds), tuple(clusters[k] for k in _share(len(clusters), n, count))))
    return tuple(sides)


def lay_out(schedule: Schedule, position: int) -> Chip:
    target, copies = schedule.target, schedule.placement.copies
    attentions = [
        (routine, task) for routine, task in schedule.tasks() if isinstance(task, Attention | LatentAttention)
    ]
    blocks = _blocks(schedule, attentions[0][1] if attentions else None, position)
    if copies > 1:
        copied = sum(exchange.copies > 1 for exchange in schedule.exchanges)
        notes = [
            f"{copied} of the {len(schedule.exchanges)} exchanges have a copy in each IOD, of "
            f"{schedule.copied_bytes // copies:,} bytes in all; a block polls the nearest."
        ]
    else:
        notes = [f"The {len(schedule.exchanges)} exchanges have one copy, of {schedule.exchange_bytes:,} bytes in all."]
    if schedule.links:
        notes.append(
            f"Each rank has those, and an inbox of {schedule.inbox_bytes:,} bytes for the {len(schedule.links)} "
            "exchanges between ranks."
        )
    if attentions and schedule.ranks.count > 1:
        notes.append(f"KV heads are numbered within this GPU; a rank has {attentions[0][1].kv_heads}.")
    if not target.chiplets:
        notes.append("A block's SM is the hardware's choice, and GPCs may differ in size: this is one possible layout.")
    elif target.l2.shared_by == "device":
        notes.append(f"All XCDs share an L2 of {_mib(target.l2.bytes)}.")
    if len(attentions) > 1:
        notes.append(f"KV heads are shown for {attentions[0][1].name} in {attentions[0][0].name}.")
    return Chip(_sides(schedule, _clusters(schedule, blocks)), tuple(notes))
