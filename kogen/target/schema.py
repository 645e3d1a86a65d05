"""What a descriptor says about a GPU. Units are in the key names."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    ValidationInfo,
    field_validator,
    model_validator,
)

from kogen.io.documents import Inconsistent
from kogen.target.isa import ISAS, Isa, Strategy, Vendor, isa_of, required_architecture

FORMAT = 1


def _listed(value: Any) -> Any:
    if not isinstance(value, list | tuple):
        raise ValueError(f"expected a list in brackets, not {value!r:.60}")
    return value


def _word(value: Any) -> Any:
    """A choice among words or numbers may be in any case, or in quotes."""
    if not isinstance(value, str):
        return value
    return int(value) if re.fullmatch(r"[0-9]{1,9}", value) else value.lower()


_LIST, _CHOICE = BeforeValidator(_listed), BeforeValidator(_word)


def _not_boolean(value: object) -> object:
    """pydantic would take true for 1."""
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {value}")
    return value


Count = Annotated[int, BeforeValidator(_not_boolean), Field(gt=0)]
Amount = Annotated[float, BeforeValidator(_not_boolean), Field(gt=0)]
_Bits = Annotated[tuple[Annotated[Count, Field(lt=64)], ...], Field(min_length=1), _LIST]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Compute(Section):
    sms: Annotated[Count, Field(le=1024)]
    gpcs: Count | None = None
    lanes: Annotated[Literal[32, 64], _CHOICE]
    clock_mhz: Annotated[Amount, Field(ge=10, le=10_000)]
    timer_mhz: Annotated[Count, Field(ge=2, le=10_000)]
    registers_per_sm: Count
    max_registers_per_thread: Count
    register_banks: Count
    shared_bytes_per_block: Count
    max_threads_per_block: Count

    @field_validator("gpcs")
    @classmethod
    def _every_gpc_has_an_sm(cls, gpcs: int | None, info: ValidationInfo) -> int | None:
        if gpcs and gpcs > info.data.get("sms", gpcs):
            raise ValueError(f"{gpcs} gpcs cannot share {info.data['sms']} sms")
        return gpcs


class Chiplets(Section):
    """Compute dies (XCDs) on memory dies (IODs). Bit n of an address's IOD is the XOR of the nth list of its bits."""

    xcds: Annotated[Count, Field(le=16)]
    iods: Count
    iod_cache_bytes: Count
    page_bytes: Annotated[Count, Field(le=1 << 26)]
    iod_address_bits: Annotated[tuple[_Bits, ...], _LIST]

    @field_validator("iods", "page_bytes")
    @classmethod
    def _power_of_two(cls, number: int) -> int:
        if number & (number - 1):
            raise ValueError(f"it must be a power of two, not {number}")
        return number

    @model_validator(mode="after")
    def _addresses_name_every_iod(self) -> Self:
        needed = self.iods.bit_length() - 1
        if len(self.iod_address_bits) < needed:
            raise Inconsistent(("iods",), f"{self.iods} iods need {needed} lists in iod_address_bits")
        if any(len(set(bits)) < len(bits) for bits in self.iod_address_bits):
            raise Inconsistent(("iod_address_bits",), "a list repeats a bit")
        lowest = [min(bits) for bits in self.address_bits]
        others = [bit for bits in self.address_bits for bit in sorted(bits)[1:]]
        if lowest and (lowest != list(range(lowest[0], lowest[0] + needed)) or min([*others, 64]) <= lowest[-1]):
            raise Inconsistent(
                ("iod_address_bits",), "the lists' lowest bits must be consecutive, and below all others"
            )
        if lowest and not 128 <= 1 << lowest[0] <= self.page_bytes // self.iods:
            raise Inconsistent(
                ("iod_address_bits",), "each IOD needs a piece of 128 bytes or more within every page of page_bytes"
            )
        return self

    @property
    def address_bits(self) -> tuple[tuple[int, ...], ...]:
        """The lists that this many IODs use."""
        return self.iod_address_bits[: self.iods.bit_length() - 1]


class L1(Section):
    bytes: Count
    holds_shared_memory: StrictBool


class L2(Section):
    """One coherent cache. A card has one for each `shared_by`, and those are not coherent with each other."""

    bytes: Count
    partitions: Count = 1
    shared_by: Annotated[Literal["device", "iod", "xcd"], _CHOICE] = "device"


class Memory(Section):
    bytes: Count
    peak_bytes_per_s: Amount
    read_bytes_per_s: Annotated[Amount, Field(ge=1e9)]
    bytes_in_flight_beside_prefetch: Count | None = None
    bytes_in_flight_per_sm: Count

    @model_validator(mode="after")
    def _read_rate_is_possible(self) -> Self:
        if self.read_bytes_per_s > self.peak_bytes_per_s:
            raise Inconsistent(("read_bytes_per_s",), "it is above peak_bytes_per_s")
        return self


class Interconnect(Section):
    kind: Annotated[Literal["nvlink", "xgmi", "pcie"], _CHOICE]
    topology: Annotated[Literal["switch", "mesh"], _CHOICE]
    peers: Count | None = None
    bytes_per_s: Amount
    latency_ns: Annotated[Amount, Field(le=1_000_000)] | None = None


class Latency(Section):
    store_to_load_ns: Annotated[Amount, Field(le=20_000)]
    exchange_ns: Amount
    counter_barrier_ns: Amount
    crowded_exchange_ns: Amount | None = None
    relaunch_ns: Amount | None = None


class Costs(Section):
    """What the kernel's own steps take. Predictions use them, and so do some choices of a schedule."""

    loaded_read_ns: Amount
    exchange_cycles: Amount
    poll_cycles: Amount
    task_cycles: Amount
    stage_cycles: Amount
    hold_cycles: Amount
    product_cycles: Amount
    fp8_cycles: Amount
    mxfp4_cycles: Amount
    choice_cycles: Amount
    feeder_cycles: Amount
    attention_cycles: Amount
    fragment_cycles: Amount
    sampling_cycles: Amount
    cached_tasks: Amount | None = None  # The most tasks of all layers that the instruction cache holds.
    fetch_cycles: Amount | None = None  # What each takes longer if there are more.
    loaded_fetch_cycles: Amount | None = None  # The same while memory is fully busy.


class DerivedCosts(Section):
    """Those of `Costs` that the machine code of the inner loops gives. The others are then the default target's."""

    stage_cycles: Amount
    hold_cycles: Amount
    product_cycles: Amount
    fp8_cycles: Amount
    mxfp4_cycles: Amount


class Target(Section):
    format: Annotated[Literal[1], _CHOICE]
    name: str
    vendor: Annotated[Vendor, _CHOICE]
    card_names: Annotated[tuple[str, ...], _LIST]
    architecture: Annotated[str, _CHOICE]
    streams: Annotated[tuple[Annotated[Strategy, _CHOICE], ...], Field(min_length=1), _LIST]
    compute: Compute
    chiplets: Chiplets | None = None
    l1: L1
    l2: L2
    memory: Memory
    link: Interconnect
    latency: Latency
    costs: Costs | None = None
    derived_costs: DerivedCosts | None = None  # They count only where there are no `costs`.

    @field_validator("name")
    @classmethod
    def _can_name_a_folder(cls, name: str) -> str:
        if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", name):
            raise ValueError(f"it names folders, so it is one word that starts with a-z or 0-9, not {name!r:.60}")
        return name

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if described := required_architecture(self.vendor, self.architecture):
            raise Inconsistent(("architecture",), f"for {self.vendor} it is {described}, not {self.architecture!r}")
        if self.compute.lanes != (lanes := self.isa.lanes):
            raise Inconsistent(("compute", "lanes"), f"{self.architecture} has {lanes} lanes, not {self.compute.lanes}")
        for stream in self.streams:
            if stream not in self.isa.streams:
                needed = next(isa.described for isa in ISAS if stream in isa.streams)
                own = ", ".join(self.isa.streams)
                raise Inconsistent(("streams",), f"{stream} needs {needed}; for {self.architecture}, write [{own}]")
        if self.chiplets and not self.isa.tells_die:
            raise Inconsistent(("chiplets",), "only AMD cards tell a block which die it is on; remove this section")
        if self.xcds > self.compute.sms:
            raise Inconsistent(("chiplets", "xcds"), f"{self.xcds} xcds cannot share {self.compute.sms} sms")
        if self.l1.holds_shared_memory and self.l1.bytes < (shared := self.compute.shared_bytes_per_block):
            raise Inconsistent(("l1", "bytes"), f"{self.l1.bytes} bytes cannot hold shared memory of {shared}")
        if self.l2.shared_by != "device" and not self.chiplets:
            raise Inconsistent(("l2", "shared_by"), f"{self.l2.shared_by} needs a chiplets section")
        return self

    @property
    def isa(self) -> Isa:
        return isa_of(self.architecture)

    @property
    def xcds(self) -> int:
        return self.chiplets.xcds if self.chiplets else 1

    @property
    def iods(self) -> int:
        return self.chiplets.iods if self.chiplets else 1

    @property
    def l2_count(self) -> int:
        """The caches that are not coherent with each other."""
        return {"device": 1, "iod": min(self.iods, self.xcds), "xcd": self.xcds}[self.l2.shared_by]

    def with_memory(self, size: int) -> Target:
        """A copy with `size` bytes of device memory. That decides what fits, and changes no schedule."""
        return self.model_copy(update={"memory": self.memory.model_copy(update={"bytes": size})})

    def with_sms(self, sms: int, xcds: int | None = None) -> Target:
        """A copy with fewer SMs. Each keeps its share of the L2 and of the read rate, so plans stay alike.

        Unless `xcds` is given, each XCD keeps two SMs, so that attention can still be split within one.
        """
        share = sms / self.compute.sms
        gpcs = self.compute.gpcs and min(sms, self.compute.gpcs)
        smaller = self.model_copy(
            update={
                "compute": self.compute.model_copy(update={"sms": sms, "gpcs": gpcs}),
                "chiplets": self.chiplets
                and self.chiplets.model_copy(update={"xcds": xcds or min(max(1, sms // 2), self.xcds)}),
                "memory": self.memory.model_copy(update={"read_bytes_per_s": self.memory.read_bytes_per_s * share}),
            }
        )
        l2_bytes = int(self.l2.bytes * self.l2_count * share / smaller.l2_count)
        return smaller.model_copy(update={"l2": self.l2.model_copy(update={"bytes": l2_bytes})})
