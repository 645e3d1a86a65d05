"""The lines in which `kogen build` shows a kernel's inner loops."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from kogen.toolchain.loops.count import InnerLoop


def loop_lines(loops: Sequence[InnerLoop]) -> Iterator[str]:
    """One for each kind of weights."""
    if loops:
        yield "Inner loops, in cycles a stage (derived from the machine code, not measured):"
    for weights in dict.fromkeys(loop.weights for loop in loops):
        own = [loop for loop in loops if loop.weights == weights]
        least, slowest = min(loop.cycles for loop in own), max(own, key=lambda loop: loop.cycles)
        cycles = f"{least:,} to {slowest.cycles:,}" if least < slowest.cycles else f"{least:,}"
        notes = [f"memory allows {slowest.allowed_cycles:,}"]
        if slowest.cycles > slowest.allowed_cycles:
            notes.append(f"the loop at {slowest.offset:#x} is {slowest.cycles / slowest.allowed_cycles - 1:.0%} over")
        if (spilling := max(own, key=lambda loop: loop.scalar_spills)).scalar_spills:
            notes.append(f"scalar spills: {spilling.scalar_spills} in the loop at {spilling.offset:#x}")
        yield f"  {weights}: {cycles} in {len(own)} loop{'s' if len(own) > 1 else ''}; {'; '.join(notes)}"
