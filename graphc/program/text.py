"""A Program as text, for `explain`."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from graphc.compiler.optimized import OptimizedGraph
from graphc.graph import sizes
from graphc.program import arena
from graphc.program.memory import Buffer, View
from graphc.program.program import (
    Item,
    Program,
    shape_text,
)

_WORTH_TELLING = {
    "split_concatenated_operand": "a product with a concatenation was split",
    "merge_sibling_products": "products that share an operand were merged",
    "hoist": "a product or lookup left its loop, to be done before it for all steps",
    "hoist_before_broadcast": "a value that all rows share left its loop, to be computed before it",
    "sink_output_products": "a product that only outputs need left its loop, to be done after it",
    "total_of_products": "a weight's gradient left its loop, as one product over all steps",
    "total_of_scatters": "a table's gradient left its loop, as one scatter over all steps",
    "accumulator_is_total": "a carry that only adds up became a sum over the steps",
    "multiply_table_first": "table[i] @ W became (table @ W)[i]",
    "one_hot_product_is_lookup": "a product with a one-hot became a lookup",
}


class Explanation(str):
    """Text that has been printed already, so a prompt or a notebook does not show it again."""

    def __repr__(self) -> str:
        return ""


def lines_of(item: Item) -> str:
    return ", ".join(map(str, sorted(item.sources)))


class _Printer:
    def __init__(self, notes: Mapping[Item, str]) -> None:
        self.notes = notes
        self.names: dict[Buffer, str] = {}
        self.used = Counter[str]()

    def name(self, view: View) -> str:
        buffer = view.buffer.root
        if buffer not in self.names:
            base = (buffer.tensor.name if buffer.tensor is not None else None) or buffer.role.replace("temporary", "t")
            self.used[base] += 1
            numbered = buffer.tensor is None or self.used[base] > 1
            self.names[buffer] = f"{base}{self.used[base]}" if numbered else base
        return self.names[buffer]

    def items(self, items: Sequence[Item], indent: str) -> Iterator[str]:
        for item in items:
            yield f"{indent}{item.title()}    # {lines_of(item)}"
            yield from [f"{indent}  ({self.notes[item]})"] if item in self.notes else []
            yield from (f"{indent}    {line}" for line in item.statements(self.name))
            yield from self.items(item.body, indent + "  ")


def _rewrites(step: OptimizedGraph) -> Iterator[str]:
    """What the compiler did to the user's loops and formulas, with their lines."""
    for name, lines in sorted(step.rewrites.lines.items()):
        if name in _WORTH_TELLING:
            yield f"  {_WORTH_TELLING[name]}    # {', '.join(map(str, sorted(lines)))}"
    others = [f"{name} x{count}" for name, count in sorted(step.rewrites.items()) if name not in _WORTH_TELLING]
    yield from textwrap.wrap(", ".join(others), 110, initial_indent="  ", subsequent_indent="  ")


def describe(step: OptimizedGraph, program: Program, executor: object = None, code: bool = False) -> str:
    """An executor may have a method `notes`, which says how it runs each loop, and `source`, for its code."""
    printer = _Printer(getattr(executor, "notes", dict)())
    buffers = arena.buffers_of(program.items)
    lines = [
        "inputs: " + ", ".join(f"{printer.name(x)} {x.buffer.dtype}[{shape_text(x.shape)}]" for x in program.inputs),
        "rewrites:",
        *_rewrites(step),
        f"FLOPs in products: {sizes.total(item.flops() for item in program.compute)}",
        f"bytes, before any are reused: {sizes.total(buffer.size * buffer.dtype.itemsize for buffer in buffers)}",
        "compute:",
        *printer.items(program.compute, "  "),
        "commit:",
        *printer.items(program.commit, "  "),
        "outputs: " + ", ".join(f"{printer.name(y)} {y.buffer.dtype}[{shape_text(y.shape)}]" for y in program.outputs),
    ]
    if code:
        lines += ["generated code:", getattr(executor, "source", lambda: "none: this backend generates no code")()]
    return "\n".join(lines)
