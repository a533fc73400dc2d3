"""A plan, decoded and as text."""

from collections.abc import Iterator, Mapping, Sequence

from graphc.program.program import Item, shape_text
from graphc_backends.numba import opcodes
from graphc_backends.numba.phases import Pack

_LENGTHS = {
    opcodes.STOP: 1,
    opcodes.GATE: 1,
    opcodes.PHASE: opcodes.PHASE_LENGTH,
    opcodes.LOOP: opcodes.LOOP_LENGTH,
    opcodes.REPEAT: opcodes.REPEAT_LENGTH,
}


def instructions(plan: Sequence[int]) -> Iterator[tuple[int, Sequence[int]]]:
    """Each instruction's position and words."""
    position = 0
    while position < len(plan):
        length = _LENGTHS.get(plan[position]) or (
            opcodes.CALL_LENGTH
            + plan[position + opcodes.ARGUMENT_COUNT]
            + plan[position + opcodes.PATCH_COUNT] * opcodes.PATCH_LENGTH
        )
        yield position, plan[position : position + length]
        position += length


def as_text(plan: Sequence[int], owners: Mapping[int, object]) -> str:
    """A line for each instruction, indented within loops and phases. `owners` has each call's work, by position."""
    lines, depth = [], 0
    for position, words in instructions(plan[:-1]):
        depth -= words[0] in (opcodes.STOP, opcodes.REPEAT)
        lines.append("  " * depth + _line(words, owners.get(position)))
        depth += words[0] in (opcodes.PHASE, opcodes.LOOP)
    return "\n".join(lines)


def _line(words: Sequence[int], owner: object) -> str:
    if isinstance(owner, Pack):
        return f"call pack [{shape_text(owner.source.shape)}]"
    if isinstance(owner, Item):
        return f"call {owner.title()}"
    match words[0]:
        case opcodes.PHASE:
            return (
                f"phase of {words[opcodes.ROWS]} rows: {words[opcodes.TASKS]} tasks, {words[opcodes.THREADS]} threads"
            )
        case opcodes.LOOP:
            return f"loop from step {words[opcodes.FIRST_STEP]}"
        case opcodes.REPEAT:
            return f"repeat to step {words[opcodes.LAST_STEP]}"
    return {opcodes.STOP: "barrier", opcodes.GATE: "gate", opcodes.LEAVE: "leave unless running"}[words[0]]
