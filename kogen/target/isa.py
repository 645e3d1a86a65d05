"""Instruction sets: what kogen needs to know of an architecture, as opposed to one card's figures in a descriptor.

Nothing else in the compiler asks which vendor it is building for. A new architecture that needs other instructions
is one more `Isa` in `ISAS`, with the templates that it names.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Literal

from kogen.errors import TargetError

Vendor = Literal["nvidia", "amd"]
Language = Literal["cuda", "hip"]
Strategy = Literal["bulk", "direct"]

# The shared templates are written for these, so every instruction set's own templates must provide them.
WIDEST_LOAD_BYTES = 16  # Of one lane.
REGISTER_BYTES = 4
CACHE_LINE_BYTES = 128
FRAGMENT_ROWS = 8  # `inner_product` multiplies this many rows of weights with as many tokens.
MMA_ROWS, MMA_COLUMNS = 16, 32  # Prefill's product takes this much of the tokens, and of the weights.
BARRIER_BYTES = 8  # The shared memory of a full or an empty barrier: an mbarrier, or a counter.
_IN_ORDER = tuple(range(8))  # The nibbles of a word, as checkpoints fill them.

SM_NAMES: dict[Vendor, str] = {"nvidia": "SMs", "amd": "CUs"}
SHARED_MEMORY_NAMES: dict[Vendor, str] = {"nvidia": "shared memory", "amd": "LDS"}


@dataclass(frozen=True)
class FragmentLayout:
    """Where the matrix instruction wants a fragment. Weights and the KV cache are packed to match.

    Some bits of a lane's number give its row, and the others say which eight columns of that row it holds. Both are
    listed from the lowest.
    """

    row_bits: tuple[int, ...]
    part_bits: tuple[int, ...]
    e2m1_nibbles: tuple[int, ...] = ()  # Where a word has each column's 4-bit float, if `conversions` read them.

    @property
    def lanes(self) -> int:
        return 1 << (len(self.row_bits) + len(self.part_bits))

    def places(self) -> list[tuple[int, int]]:
        """For each lane, its row of a fragment and its part of that row."""

        def gather(lane: int, bits: tuple[int, ...]) -> int:
            return sum((lane >> bit & 1) << number for number, bit in enumerate(bits))

        return [(gather(lane, self.row_bits), gather(lane, self.part_bits)) for lane in range(self.lanes)]


@dataclass(frozen=True)
class Templates:
    """The files of `templates/isa/` that one compiler gets, and what the shared templates must allow for with it."""

    prelude: str
    instructions: tuple[str, ...]  # The prelude ends with these.
    prefill: tuple[str, ...]  # Asynchronous copies, and the product of MMA tiles.
    experts: str
    quantised: str
    dot4: str  # The product of signed bytes, for the head filter.
    weight_product: tuple[str, ...]  # The product that has the weights as its first operand.
    set_product: str  # The same for a set of 8 tokens. It follows `weight_product`.
    warpgroups: str | None = None  # wgmma, with the barriers and TMA copies that prefill needs around it.
    early_launch: str | None = None  # How a phase of prefill that may have started early waits for those before it.
    conversions: tuple[str, ...] = ()  # They follow `quantised`, and declare what encodings/e2m1.j2 lists.
    converts_e4m3: bool = False  # Whether either declares `kConvertsE4m3` and `convert_e4m3`.
    converts_e4m3_to_bf16: bool = False  # The same for `e4m3_as_bf16`.
    rounding: str = "type16.j2"  # From fp32 to 16 bits, for a prelude that has no way of its own.
    header: str | None = None  # Stands in for the vendor's header, where a compiler comes without it.
    copy_space: str = "shared::cluster"  # Where a TMA copy says that it writes.
    shared_origin: int | None = None  # The address of dynamic shared memory in a kernel that has no other.
    wide_mfma: bool = False  # One MFMA takes all 8 columns of a lane.
    outlined: str | None = None  # Declares a function that is really called, if that needs no stack.
    sees_through_opaque: bool = False  # The assembler undoes `opaque`, so only a shuffle hides a thread's number.
    indexes_argument: bool = False  # An array in the kernel's argument takes any index, with no copy on the stack.
    hoists_fault_records: bool = False  # Unless it is stopped, each wait's record keeps registers for a whole launch.
    pins_sums: bool = False  # The compiler needs to be told when to add up the groups of scaled weights.
    few_scalar_registers: bool = False  # Tasks then share few values, and read the argument through `WithArgument`.


@dataclass(frozen=True)
class BinaryRules:
    """The opcodes that the binary check looks for, as the disassembler spells their beginnings."""

    matrix_opcode: str
    warpgroup_opcode: str | None = None  # What a phase of prefill may multiply with instead.
    early_launch_opcode: str | None = None  # The wait of a kernel that may start early.
    weight_load_opcode: str | None = None  # If weight loads must be told from polls by their opcode and cache bits.
    copy_waits: tuple[tuple[str, str], ...] = ()  # Each asynchronous copy, and a pattern for what waits for it.


@dataclass(frozen=True)
class Isa:
    architectures: str  # A pattern.
    described: str  # The same in words, for errors.
    vendor: Vendor
    language: Language  # It chooses the compiler and the disassembler.
    fragment: FragmentLayout
    streams: tuple[Strategy, ...]  # The ways in which its copy instructions can stream weights.
    prefill_stages: tuple[int, ...]  # The depths of pipeline that its asynchronous copies allow.
    register_step: int  # A thread is given registers in multiples of this.
    timer_step_us: int  # The longest that the timer may stand still.
    tells_die: bool  # Whether a block can read which die it is on.
    on_card: Templates
    simulated: Templates
    binary: BinaryRules

    @property
    def lanes(self) -> int:
        return self.fragment.lanes

    @property
    def has_warpgroups(self) -> bool:
        return self.on_card.warpgroups is not None

    @property
    def launches_early(self) -> bool:
        return self.on_card.early_launch is not None


# From NVIDIA's PTX ISA: the fragments of mma.m16n8k16, cp.async, cp.async.bulk and setmaxnreg.
SM80 = Isa(
    architectures=r"sm_([89]\d|\d{3})[af]?",
    described="sm_80 or later",
    vendor="nvidia",
    language="cuda",
    fragment=FragmentLayout(row_bits=(2, 3, 4), part_bits=(0, 1)),
    streams=("direct",),
    prefill_stages=(3, 2),
    register_step=8,
    timer_step_us=2,
    tells_die=False,
    on_card=Templates(
        prelude="ptx/prelude.j2",
        instructions=("ptx/inner_product.j2",),
        prefill=("ptx/copies.j2", "ptx/mma.j2"),
        experts="ptx/experts.j2",
        quantised="ptx/codes.j2",
        dot4="ptx/dot4.j2",
        weight_product=("ptx/weight_product.j2",),
        set_product="ptx/set_product.j2",
        converts_e4m3=True,
        outlined="__device__ __noinline__",
        sees_through_opaque=True,
        indexes_argument=True,
    ),
    simulated=Templates(
        prelude="sim/prelude.j2",
        instructions=("sim/ptx.j2",),
        prefill=("sim/ptx_prefill.j2", "ptx/mma.j2"),
        experts="sim/ptx_experts.j2",
        quantised="codes.j2",
        dot4="sim/dot4.j2",
        weight_product=("sim/ptx_mma.j2", "ptx/weight_product.j2"),
        set_product="ptx/set_product.j2",
        indexes_argument=True,
        outlined="DEVICE",
    ),
    binary=BinaryRules(
        matrix_opcode="HMMA",
        copy_waits=(("UBLKCP", r"SYNCS\.PHASECHK"), ("LDGSTS", r"DEPBAR|ARRIVES\.LDGSTSBAR")),
    ),
)
# The suffix opens an architecture's own instructions, among them the setmaxnreg that the TMA stream uses.
SM90A = replace(SM80, architectures=r"sm_(9\d|\d{3})[af]", described="sm_90a", streams=("bulk", "direct"))
# Later architectures have no wgmma.
HOPPER = replace(
    SM90A,
    architectures="sm_90a",
    described="sm_90a with wgmma",
    on_card=replace(
        SM90A.on_card, warpgroups="ptx/warpgroups.j2", early_launch="ptx/early_launch.j2", shared_origin=1024
    ),
    simulated=replace(SM90A.simulated, warpgroups="sim/ptx_warpgroups.j2", early_launch="sim/early_launch.j2"),
    binary=replace(
        SM90A.binary,
        warpgroup_opcode="HGMMA",
        early_launch_opcode="ACQBULK",
        copy_waits=(*SM90A.binary.copy_waits, ("HGMMA", r"WARPGROUP\.DEPBAR")),
    ),
)
# Its own conversion of 4-bit floats. On sm_120, a copy to a cluster's shared memory would be a call.
BLACKWELL = replace(
    SM90A,
    architectures=r"sm_1[0-2]\d[af]",
    described="sm_100a to sm_121a",
    fragment=replace(SM90A.fragment, e2m1_nibbles=_IN_ORDER),
    on_card=replace(
        SM90A.on_card,
        early_launch=HOPPER.on_card.early_launch,
        conversions=("ptx/convert_e2m1.j2", "ptx/e2m1.j2"),
        copy_space="shared::cta",
    ),
    simulated=replace(
        SM90A.simulated, early_launch=HOPPER.simulated.early_launch, conversions=("sim/ptx_e2m1.j2", "ptx/e2m1.j2")
    ),
    binary=replace(SM90A.binary, early_launch_opcode=HOPPER.binary.early_launch_opcode),
)

# From AMD's CDNA 3 ISA: the operands of v_mfma_f32_16x16x16, v_perm_b32, and the buffer instructions.
GFX942 = Isa(
    architectures=r"gfx9(4[2-9a-f]|[5-9][0-9a-f])",
    described="gfx942 or a later gfx9",
    vendor="amd",
    language="hip",
    fragment=FragmentLayout(row_bits=(0, 2, 3), part_bits=(1, 4, 5), e2m1_nibbles=(0, 2, 4, 6, 1, 3, 5, 7)),
    streams=("direct",),
    prefill_stages=(2,),  # Copies rest in registers, so they can be only one step ahead.
    register_step=8,
    timer_step_us=2,
    tells_die=True,
    on_card=Templates(
        prelude="gcn/prelude.j2",
        instructions=("gcn/instructions.j2", "gcn/sequences.j2"),
        prefill=("gcn/copies.j2", "gcn/mma.j2"),
        experts="gcn/experts.j2",
        quantised="gcn/codes.j2",
        dot4="gcn/dot4.j2",
        weight_product=("gcn/weight_product.j2",),
        set_product="gcn/set_product.j2",
        conversions=("gcn/e2m1.j2",),
        pins_sums=True,
        hoists_fault_records=True,
        few_scalar_registers=True,
    ),
    simulated=Templates(
        prelude="sim/prelude.j2",
        instructions=("sim/gcn.j2", "gcn/sequences.j2"),
        prefill=("gcn/copies.j2", "gcn/mma.j2"),
        experts="gcn/experts.j2",
        quantised="gcn/bytes.j2",
        dot4="sim/dot4.j2",
        weight_product=("gcn/weight_product.j2",),
        set_product="gcn/set_product.j2",
        conversions=("gcn/e2m1.j2",),
        pins_sums=True,
    ),
    binary=BinaryRules(matrix_opcode="v_mfma", weight_load_opcode="buffer_load_dwordx4"),
)


def _with_cdna4(templates: Templates, instructions: str) -> Templates:
    older, sequences = templates.instructions
    return replace(
        templates,
        instructions=(older, instructions, sequences),
        conversions=("gcn/conversions.j2",),
        converts_e4m3=True,
        converts_e4m3_to_bf16=True,
        wide_mfma=True,
    )


# From AMD's CDNA 4 ISA: v_mfma_f32_16x16x32, and the conversions. Its FP8 is OCP's, as in checkpoints; gfx942's is not.
GFX950 = replace(
    GFX942,
    architectures="gfx950",
    described="gfx950",
    fragment=replace(GFX942.fragment, e2m1_nibbles=_IN_ORDER),
    on_card=replace(
        _with_cdna4(GFX942.on_card, "gcn/cdna4.j2"), rounding="gcn/rounding.j2", header="gcn/bare_clang.j2"
    ),
    simulated=_with_cdna4(GFX942.simulated, "sim/cdna4.j2"),
    binary=replace(GFX942.binary, matrix_opcode="v_mfma_f32_16x16x32"),
)

# Oldest first. An architecture gets the last one that matches it.
ISAS = [SM80, SM90A, HOPPER, BLACKWELL, GFX942, GFX950]


def isa_of(architecture: str) -> Isa:
    for isa in reversed(ISAS):
        if re.fullmatch(isa.architectures, architecture):
            return isa
    known = "; ".join(isa.described for isa in ISAS)
    raise TargetError(f"kogen has no instruction set for {architecture!r}; it has these: {known}")


def fastest_architecture(reported: str) -> str:
    """NVIDIA's driver leaves out the `a` that opens an architecture's own instructions, and so the TMA stream."""
    own = f"{reported}a"
    return own if any(re.fullmatch(isa.architectures, own) and "bulk" in isa.streams for isa in ISAS) else reported


def required_architecture(vendor: Vendor, architecture: str) -> str | None:
    """What kogen needs of this vendor, in words, if `architecture` is not that."""
    own = [isa for isa in ISAS if isa.vendor == vendor]
    return None if any(re.fullmatch(isa.architectures, architecture) for isa in own) else own[0].described
