"""The device memory that a loaded model takes, and the refusal of one that does not fit."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from kogen.errors import DeviceError
from kogen.ir.geometry import ALIGNMENT, PAGE_TOKENS, QUAD, ceil_div, round_up
from kogen.ir.schedule import Schedule
from kogen.ir.state import ORDER_BYTES
from kogen.render import abi
from kogen.render.mask_board import PAYLOAD_BITS
from kogen.runtime.device import Device
from kogen.runtime.pages import Kind
from kogen.runtime.pool_size import least_pages, page_sizes, pool_pages

# A kernel's control buffer has the alarm and the tickets on a line each, then the faults, then the exchanges.
TICKETS_AT, FAULTS_AT = ALIGNMENT, 2 * ALIGNMENT
_ENTRY_BYTES = 16  # Of a page table: where a full page and a window page lie.


def exchanges_at(schedule: Schedule) -> int:
    return round_up(FAULTS_AT + schedule.grid.blocks * abi.FAULT.size, ALIGNMENT)


def bytes_below_cache(schedule: Schedule) -> int:
    """A request's recurrent state, and the orders for its snapshots."""
    return schedule.recurrent_bytes and schedule.recurrent_bytes + ORDER_BYTES


def table_entries(context: int) -> int:
    """Of each kind in a page table, as in templates/core/history.j2. Kernels may look a page beyond the context."""
    return (context // (8 * PAGE_TOKENS) + 2) * 8


def slot_bytes(schedule: Schedule, context: int) -> int:
    """Of one batch slot's recurrent state, page table and scratch."""
    return bytes_below_cache(schedule) + table_entries(context) * (_ENTRY_BYTES + schedule.cache.scratch_bytes)


def garbage_bytes(schedule: Schedule) -> int:
    """Of the page to which a table leads where its request has none."""
    return max(schedule.cache.page_bytes, schedule.cache.window_page_bytes)


def rope_bytes(schedule: Schedule, context: int) -> int:
    return 4 * context * sum(table.head_dim for table in schedule.rope_tables)


def token_pitch(context: int) -> int:
    return round_up(context, QUAD)


def kernel_buffers(schedule: Schedule, context: int) -> dict[str, int]:
    """The sizes of those that each kernel has for itself."""
    request = abi.BATCH_REQUEST if schedule.batch else abi.REQUEST
    return {
        "logits": 4 * len(schedule.models) * schedule.grid.rows * schedule.logit_pitch,
        "raw_logits": 4 * schedule.grid.rows * schedule.own_logits,
        "logprob_orders": abi.LOGPROB_ORDER.size * schedule.slots,
        "listed_states": abi.TOKEN_STATE.size * schedule.slots * schedule.sampled_vocabulary,
        "token_states": abi.TOKEN_STATE.size * len(schedule.models) * schedule.slots * schedule.logit_pitch,
        "mask_copy": 0 if schedule.batch else 4 * (ceil_div(schedule.vocabulary, PAYLOAD_BITS) + schedule.grid.blocks),
        "control": exchanges_at(schedule) + schedule.exchange_bytes,
        "copies": schedule.copied_bytes + schedule.placement.page_bytes,
        "inbox": schedule.inbox_bytes,
        "request": schedule.slots * (request.size + 4 * (abi.MAX_END_TOKENS + token_pitch(context))),
    }


@dataclass(frozen=True)
class Footprint:
    """On each GPU. `other_bytes` are RoPE tables, token ids, logits, exchanges and a prefill's values.

    `filter_bytes` are the head filter's copy. They are not needed, since a kernel does without if they do not fit.
    `cache_bytes` are those of one request of the whole context. The KV cache grows on demand up to `most_cache_bytes`,
    which hold `cache_tokens` in `pages`.
    """

    context: int
    slots: int
    weight_bytes: int
    cache_bytes: int
    other_bytes: int
    filter_bytes: int
    most_cache_bytes: int
    cache_tokens: int
    pages: Mapping[Kind, int]

    def in_full(self) -> Footprint:
        """With the KV cache grown to its limit."""
        return replace(self, cache_bytes=self.most_cache_bytes)

    @property
    def needed_bytes(self) -> int:
        return self.weight_bytes + self.cache_bytes + self.other_bytes


def footprint(
    kernels: Sequence[Schedule], context: int, scratch_bytes: int = 0, cache_tokens: int | None = None
) -> Footprint:
    """`kernels` share the weights and caches of the last of them, which has the most.

    Without `cache_tokens`, the KV cache has only what one request needs.
    """
    largest, window = kernels[-1], kernels[-1].cache.window
    other = rope_bytes(largest, context) + sum(sum(kernel_buffers(kernel, context).values()) for kernel in kernels)
    least, page_bytes = least_pages(window, context), page_sizes(largest)
    most = pool_pages(window, largest.slots, cache_tokens) if cache_tokens else least
    fixed = largest.slots * slot_bytes(largest, context) + garbage_bytes(largest)
    cache, most_cache = (fixed + sum(page_bytes[kind] * n for kind, n in pages.items()) for pages in (least, most))
    heads = filter(None, (kernel.models[-1].head_filter for kernel in kernels))
    copies = sum({head.base: head.copy_bytes(largest.grid.lanes) for head in heads}.values())
    hosted = largest.ranks.hosted
    return Footprint(
        context=context,
        slots=largest.slots,
        weight_bytes=hosted * largest.weight_bytes,
        cache_bytes=hosted * cache,
        other_bytes=hosted * (other + scratch_bytes),
        filter_bytes=hosted * copies,
        most_cache_bytes=hosted * most_cache,
        cache_tokens=cache_tokens or context,
        pages=most,
    )


def require_room(device: Device, need: Footprint) -> None:
    if need.needed_bytes <= (free := device.free_bytes()):
        return
    whole = need.cache_bytes == need.most_cache_bytes and need.cache_tokens > need.context
    tokens, lower = (need.cache_tokens, "the cache's tokens") if whole else (need.context, "the context")
    raise DeviceError(
        f"the model needs {need.needed_bytes / 1e9:,.2f} GB ({need.weight_bytes / 1e9:,.2f} of weights and "
        f"{need.cache_bytes / 1e9:,.2f} of KV cache for {tokens:,} tokens), but the {device.name} has "
        f"{free / 1e9:,.2f} GB free; lower {'the batch or ' if need.slots > 1 else ''}{lower}, or free memory"
    )
