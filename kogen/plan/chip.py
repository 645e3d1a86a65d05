"""Lays a schedule's blocks on the chip, by the rules that the kernel follows."""

from __future__ import annotations

from dataclasses import dataclass

from kogen.ir.geometry import TILE_ROWS, share_of
from kogen.ir.schedule import Schedule
from kogen.ir.task import HeadLayout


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


def _mib(size: float) -> str:
    return f"{size / (1 << 20):.4g} MiB"


def _weight_bytes(schedule: Schedule, block: int) -> int:
    total, grid = 0, schedule.grid
    for routine, task in schedule.tasks():
        if (stream := task.stream) and block in (blocks := stream.blocks or range(grid.blocks)):
            tiles = len(share_of(stream.shared_tiles(), block - blocks.start, len(blocks)))
            size = tiles * stream.tile_matrices() * stream.tile_bytes(grid.lanes)
            total += len(routine.regions) * (stream.filter.bytes_read(tiles * TILE_ROWS) if stream.filter else size)
    return total


def _blocks(schedule: Schedule, layout: HeadLayout) -> list[Block]:
    blocks, loads = [], [_weight_bytes(schedule, n) for n in range(schedule.grid.blocks)]
    for rank in range(schedule.ranks.hosted):
        for n, load in enumerate(loads):
            heads = tuple(rank * layout.kv_heads + head for head in sorted(layout.heads_of_blocks.get(n, ())))
            blocks.append(Block(rank * len(loads) + n, rank, load, heads, n in layout.attending))
    return blocks


def _clusters(schedule: Schedule, blocks: list[Block]) -> list[Cluster]:
    target = schedule.target
    count = target.xcds if target.chiplets else target.compute.gpcs or 1
    kind = "XCD" if target.chiplets else "GPC" if target.compute.gpcs else ""
    cache = f"L2 {_mib(target.l2.bytes)}" if target.l2.shared_by == "xcd" else ""
    clusters = []
    for n in range(count):
        sms = share_of(target.compute.sms, n, count)
        roles = share_of(len(blocks), n, count) if target.chiplets else sms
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
            if target.l2.shared_by == "iod":
                holds.append(f"L2 {_mib(target.l2.bytes)}")
            if copies > 1:
                holds.append(f"exchange copy {n}")
        else:
            name, holds = f"L2 partition {n}" if count > 1 else "L2", [_mib(target.l2.bytes / count)]
        sides.append(Side(name, ", ".join(holds), tuple(clusters[k] for k in share_of(len(clusters), n, count))))
    return tuple(sides)


def lay_out(schedule: Schedule, position: int) -> Chip:
    target, copies = schedule.target, schedule.placement.copies
    attentions = {
        f"{task.name} in {routine.name}": layout
        for routine, task in schedule.tasks()
        if (layout := task.head_layout(schedule, position))
    }
    shown, first = next(iter(attentions.items()), ("", HeadLayout(0, {}, ())))
    blocks = _blocks(schedule, first)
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
        notes.append(f"KV heads are numbered within this GPU; a rank has {first.kv_heads}.")
    if not target.chiplets:
        notes.append("A block's SM is the hardware's choice, and GPCs may differ in size: this is one possible layout.")
    elif target.l2.shared_by == "device":
        notes.append(f"All XCDs share an L2 of {_mib(target.l2.bytes)}.")
    if len(attentions) > 1:
        notes.append(f"KV heads are shown for {shown}.")
    return Chip(_sides(schedule, _clusters(schedule, blocks)), tuple(notes))
