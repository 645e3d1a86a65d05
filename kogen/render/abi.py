"""The structs that the host and the kernels share, declared once for both."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from typing import Any

from kogen.ir.geometry import MAX_BATCH_VOCABULARY, MAX_ROWS

_SCALARS: dict[str, Any] = {
    "int": ctypes.c_int32,
    "u32": ctypes.c_uint32,
    "u64": ctypes.c_uint64,
    "float": ctypes.c_float,
}


class Finish(IntEnum):
    """Why a launch ended."""

    NONE = 0
    END_TOKEN = 1
    LENGTH = 2
    LEFT = 3
    NOT_FINITE = 4
    FAILED = 5
    BACKED_OFF = 6  # Drafts kept failing.


MAX_END_TOKENS = 256
FIRST_PAGES = 8  # With more, the arguments of eight ranks would not fit in one launch.
MAX_TOP_LOGPROBS = 20  # As in OpenAI's API.
LOGPROB_RECORDS = 4096  # The most that one launch writes for one request.
IN_PROMPT = 1 << 30  # In the `uses` of a TokenState.
GUESSED_BIT = (MAX_BATCH_VOCABULARY - 1).bit_length()  # Of a token for the host. Above it is a count of drafts.
PHASE_MARK, TIMER_MARK = 1 << 30, 1 << 31  # In a mark's label. Below the second are the timer's low bits.


class Phase(IntEnum):
    """What a block did up to a mark."""

    WAIT = 0  # Polled an exchange.
    PREPARE = 1  # Made an operand or a head.
    MULTIPLY = 2
    STREAM = 3  # Waited for weights.
    BARRIER = 4  # Waited for the block's other warps.
    FINISH = 5  # Finished and published outputs.
    ATTEND = 6
    MERGE = 7  # Waited for, and joined, the parts of a split attention.
    SAMPLE = 8


@dataclass(frozen=True)
class Field:
    declaration: str
    comment: str = ""


class Struct:
    """`native` is the ctypes form; the other attributes are for the templates."""

    def __init__(self, name: str, comment: str, *fields: Field, alignment: int | None = None) -> None:
        self.name, self.comment, self.fields, self.alignment = name, comment, fields, alignment
        typed = (field.declaration.rsplit(" ", 1) for field in fields)
        members = [_member(kind, member) for kind, member in typed]
        self.native: type[ctypes.Structure] = type(name, (ctypes.Structure,), {"_fields_": members})
        self.size = ctypes.sizeof(self.native)

    def extended(self, *fields: Field) -> Struct:
        return Struct(self.name, self.comment, *self.fields, *fields)


def _member(kind: str, declarator: str) -> tuple[str, Any]:
    name, _, count = declarator.rstrip("]").partition("[")
    native = ctypes.c_uint64 if kind.endswith("*") else _SCALARS[kind]
    return name, native * int(count) if count else native


REQUEST = Struct(
    "Request",
    "A request's state. The kernel reads it when it starts and writes it when it leaves.",
    Field("int position", "The next token to be read."),
    Field("int length", "The tokens that are known."),
    Field("int limit", "The length at which to stop."),
    Field("int finish"),
)
FAULT = Struct(
    "Fault",
    "The first wait that a block gave up.",
    Field("int raised"),
    Field("int position"),
    Field("int region"),
    Field("int awaited", "An exchange's id, kRingWait, or beyond that a link's id."),
    Field("u32 missing", "For a link, a bit for some of the ranks whose words had not come."),
)
MARK = Struct("Mark", "A moment in a profile.", Field("u32 cycles"), Field("u32 label"))
TOKEN_STATE = Struct(
    "TokenState",
    "What the logits processor knows of one token of the vocabulary, for one request.",
    Field("int id"),
    Field("float bias"),
    Field("int suppressed_below", "The first position at which it may be sampled."),
    Field("u32 uses", "Its count in the reply, plus kInPrompt if the prompt has it."),
    alignment=16,
)
LOGPROB_ORDER = Struct(
    "LogprobOrder",
    "Which log-probabilities a request wants.",
    Field("int first", "The position of the first token to report; beyond the context for none."),
    Field("int count", "How many of the likeliest tokens to report with each."),
    alignment=8,
)
_LOGPROBS = (
    Field("const LogprobOrder* logprob_orders", "One for each batch slot; null if no request wants any."),
    Field("float* raw_logits", "A copy of each row's logits, from before the logits processor."),
    Field("u32* host_logprobs", "Mapped host memory, for the records of this launch."),
)
_SAMPLING = (
    Field("int top_k", "0 for none."),
    Field("float top_p"),
    Field("float min_p"),
    Field("float temperature", "0 for greedy."),
    Field("int state_count", "The length of the host's list of token states. With 0, the logits stay as they are."),
    Field("float repetition_penalty"),
    Field("float presence_penalty"),
    Field("float frequency_penalty"),
)
_MEMORY = (
    Field("const char* weights"),
    Field("const float* rope", "Each table as [context][pair][cos, sin]."),
    Field("char* cache", "The first batch slot's page table."),
    Field("u32* exchanges", "Zero at launch, as are the next four."),
    Field("u32* copies", "The exchanges that have a copy in each IOD, from the start of a page."),
    Field("u32* tickets", "One count for each XCD."),
    Field("u32* alarm"),
    Field("Fault* faults", "One for each block."),
)
LAUNCH = Struct(
    "Launch",
    "The kernel's argument.",
    *_MEMORY,
    Field("Request* request"),
    Field("const int* tokens", "Those that are known at launch."),
    Field("const int* end_tokens"),
    Field("u32* host_tokens", "Mapped host memory, which the host reads while the kernel runs."),
    Field("const u32* host_cancel", "Mapped host memory; when it is set, the kernel leaves at a token boundary."),
    Field("float* logits"),
    Field("const TokenState* listed_states"),
    Field("TokenState* token_states", "One for each logit."),
    *_LOGPROBS,
    Field("u32* mask_board", "Mapped host memory; null unless the request has a grammar."),
    Field("u32* mask_copy"),
    Field("float* trace", "Null, or room for every stored value at every position."),
    Field("Mark* marks", "Null, or `mark_room` for each block, interleaved."),
    Field(f"u64 first_pages[{2 * FIRST_PAGES}]", "A copy of the page table's first entries."),
    Field("u64 seed"),
    Field("u32 mark_room"),
    Field("int context"),
    Field("int pause", "The kernel leaves at this position, since a further step might lack pages."),
    Field("int keep_from", "Keep the logits of every position from this one; -1 for none."),
    Field("int scores_prompt", "Whether the prompt's log-probabilities are wanted, so that each step needs the head."),
    Field("int end_count"),
    *_SAMPLING,
    Field("u32 timeout_ms", "How long any wait may last."),
)
BATCH_REQUEST = Struct(
    "Request",
    "A batch slot's request. The kernel reads it when it starts, and writes where it stands when it leaves.",
    Field("u64 seed"),
    *REQUEST.fields,
    Field("int draft_position", "The next token for the draft model to read."),
    Field("int end_count"),
    *_SAMPLING,
    Field("float credit", "The plain steps that its drafts may yet lose."),
    Field("float draft_tries", "With the next, the drafter's recent acceptance."),
    Field("float draft_misses"),
)
BATCH_LAUNCH = Struct(
    "Launch",
    "The kernel's argument.",
    *_MEMORY,
    Field("Request* requests", "One for each batch slot. That of an empty slot is marked as finished."),
    Field("int* tokens", "`token_pitch` for each batch slot, starting with the tokens known at launch."),
    Field("const int* end_tokens", "kMostEndTokens for each batch slot."),
    Field("u32* host_tokens", "`context` for each batch slot, in mapped memory that the host reads meanwhile."),
    Field("const u32* host_cancel", "Mapped host memory; when it is set, the kernel leaves after a pass."),
    Field("float* logits"),
    Field("const TokenState* listed_states", "kVocabulary for each batch slot; null if no request has any."),
    Field("TokenState* token_states", "One for each logit of each batch slot, then the same for a draft model."),
    *_LOGPROBS,
    Field("Mark* marks", "Null, or `mark_room` for each block, interleaved."),
    Field("u32* mask_boards", "Mapped host memory, with kBoardWords for each batch slot."),
    Field("float* experts_a_step", "Where the kernel leaves how many experts a pass of the model read on average."),
    Field("float* draft_records", "Null, or room for the drafter's logits in rounds at `recorded_lengths` lengths."),
    Field("u64 slot_bytes", "From one batch slot's page table to the next."),
    Field("u32 mark_room"),
    Field("int context"),
    Field(f"int pauses[{MAX_ROWS}]", "The kernel leaves when a request is there, since a step might lack pages."),
    Field("int token_pitch"),
    Field("int recorded_lengths"),
    Field("u32 masked_slots", "A bit for each batch slot whose request has a grammar."),
    Field("int reads", "Passes of the model that only read, at the start."),
    Field("int drafts", "The most drafts that a request gets in a step."),
    Field("int adapts", "Whether it gets only those that pay."),
    Field("int makes_up", "Whether lookup makes drafts up where it has no match."),
    Field("int pretended", "-1, or for a timing the drafts that a round accepts whatever they are."),
    Field(f"float step_costs[{MAX_ROWS}]", "Of the model's pass with 1, 2 and more rows. Costs are in plain steps."),
    Field("float draft_cost", "Of a pass in which the drafter drafts."),
    Field("float read_cost", "Of one in which it only reads."),
    Field("float earnings", "The part of a plain step that is added to a request's credit."),
    Field("float most_credit"),
    Field("u32 timeout_ms", "How long any wait may last."),
)


@cache
def launch_struct(batch: bool, ranks: int, head_filter: bool) -> Struct:
    """What one rank is given."""
    plain = BATCH_LAUNCH if batch else LAUNCH
    if head_filter:
        plain = plain.extended(Field("const char* head_copy", "The head filter's; null to run the full head."))
    linked = (
        Field("const u32* inbox", "What this rank polls and all write. Zero in every rank before any starts."),
        Field(f"u32* inboxes[{ranks}]"),
        Field("int rank"),
    )
    return plain.extended(*linked) if ranks > 1 else plain


def side_by_side(launches: Sequence[ctypes.Structure]) -> ctypes.Structure:
    """The argument of a launch that holds these ranks."""
    return _launches(type(launches[0]), len(launches))(tuple(launches))


@cache
def _launches(launch: type[ctypes.Structure], count: int) -> type[ctypes.Structure]:
    return type("Launches", (ctypes.Structure,), {"_fields_": [("of", launch * count)]})


_MATRIX = (
    Field("char* to"),
    Field("u64 tile_stride"),
    Field("u64 seed"),
    Field("u64 expert_stride"),
    Field("u32 last_expert"),
    Field("u32 first_row"),
    Field("u32 last_row", "Later rows repeat it."),
    Field("u32 first_column"),
    Field("u32 rows"),
    Field("u32 columns"),
    Field("u32 drawn_columns", "The others are zero."),
)
FILL = Struct("Fill", "The argument of fill_random.", *_MATRIX, Field("u32 fp16"), Field("float bound"))
FILL_LOSSLESS = Struct(
    "FillLossless", "The argument of fill_lossless.", *_MATRIX, Field("u32 base"), Field("float bound")
)
FILL_CODES = Struct(
    "FillCodes",
    "The argument of fill_codes.",
    *_MATRIX,
    Field("u32 lane_words", "The Words of codes that a lane has in a piece."),
    Field("u32 scale_words", "Of a bundle. These and the next two count words of 32 bits."),
    Field("u32 bundle_words"),
    Field("u32 tile_words"),
    Field("u32 keep"),
    Field("u32 set"),
    Field("u32 zero_points", "A word of codes that stand for zero."),
    Field("u32 scale", "A word of scales."),
)
QUANTISE_HEAD = Struct(
    "QuantiseHead",
    "The argument of quantise_head.",
    Field("const Words* head"),
    Field("Words* copy"),
    Field("u32 tiles"),
    Field("u32 fragments", "Of a tile."),
    Field("u32 fp16"),
)
READ = Struct("Read", "The argument of read_plain.", Field("const Words* from"), Field("u32* sink"), Field("u64 count"))
