"""The layout of a mask board: the host memory through which a kernel asks for token masks, and gets them.

Each batch slot has a board. Places count 32-bit words from its start. templates/loop/token_mask.j2 has the protocol.
"""

from __future__ import annotations

from kogen.ir.geometry import ALIGNMENT, MAX_ROWS, ceil_div, round_up

_LINE = ALIGNMENT // 4  # The kernel and the host write on lines of their own.

# What the kernel writes: a length with a count of drafts in its low bits, then tokens, each as its id plus one.
QUESTION_AT, TOKENS_AT, DRAFTS_AT = 0, _LINE, 2 * _LINE
DRAFT_BITS, TOKEN_RING = 5, _LINE
# Between the engine and the process that makes the masks.
ANSWERED_AT, STOP_AT = 3 * _LINE, 3 * _LINE + 1
# An answer for the next token, and one for each draft. It starts with the halves of its forced tokens. Every block
# reads those, and reads of one line of host memory take turns, so they are repeated on many lines.
ANSWERS_AT, MOST_FORCED, FORCED_COPIES = 4 * _LINE, 7, 128
FORCED_WORDS = FORCED_COPIES * _LINE
PAYLOAD_BITS, TAGS = 16, 0xFFFF

# How long a step waits for a mask: if the request is alone, and if it would hold up others.
LONE_WAIT_US, SHARED_WAIT_US = 20_000, 200
MOST_MISSES = 256  # After this many passes in a row without a request's mask, the launch ends.


def answer_words(vocabulary: int) -> int:
    return FORCED_WORDS + round_up(ceil_div(vocabulary, PAYLOAD_BITS), _LINE)


def board_words(vocabulary: int) -> int:
    return ANSWERS_AT + MAX_ROWS * answer_words(vocabulary)


def tag_of(length: int) -> int:
    """The high half of each word of the answers at this length. It is never 0."""
    return length % TAGS + 1 << PAYLOAD_BITS


def board_constants(vocabulary: int, rows: int) -> list[dict[str, int]]:
    """For the kernel's source, a line for each."""
    sizes = {"answer_words": answer_words(vocabulary), "board_words": board_words(vocabulary)}
    return [
        {"question_at": QUESTION_AT, "tokens_at": TOKENS_AT, "drafts_at": DRAFTS_AT, "answers_at": ANSWERS_AT, **sizes},
        {"draft_bits": DRAFT_BITS, "token_ring": TOKEN_RING, "mask_tags": TAGS, "forced_words": FORCED_WORDS},
        {"most_forced": min(MOST_FORCED, rows - 1), "forced_copies": FORCED_COPIES, "most_misses": MOST_MISSES},
        {"lone_wait_us": LONE_WAIT_US, "shared_wait_us": SHARED_WAIT_US},
    ]
