"""A Program as text, for `explain`."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from graphc.compiler.optimized import OptimizedGraph
from graphc.graph import sizes
from graphc.graph.sizes import Dim, Shape
from graphc.program import arena
from graphc.program.memory import Buffer, View
from graphc.program.program import (
    INTEGERS,
    ColumnKernel,
    HostCall,
    Item,
    Kernel,
    Loop,
    Product,
    Program,
    Sweep,
    row_shape,
    sweeps,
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


def _by(shape: Shape) -> str:
    return " x ".join(f"({size})" if " " in str(size) else str(size) for size in shape) or "1"


def title(item: Item) -> str:
    if isinstance(item, Loop) and item.is_branch:
        return "branch"
    if isinstance(item, Loop):
        rows = "" if item.batch is None else f", {item.batch} independent rows"
        most = "" if item.running is None else "at most "
        return f"loop {'back ' if item.reverse else ''}over {most}{item.length} steps{rows}"
    if isinstance(item, Product):
        batch = f"{_by(item.out.shape[:-2])} of " if len(item.out.shape) > 2 else ""
        return f"product {batch}[{_by(item.a.shape[-2:])}] @ [{_by(item.b.shape[-2:])}]"
    if isinstance(item, HostCall):
        return "call to Python"
    if isinstance(item, ColumnKernel):
        kind = "reduce" if item.sweep.stores[0].shift is None else "write in place" if item.in_place else "scatter"
        return f"{kind} {_by(item.reduced)} rows of {_by((*item.kept, item.sweep.width))}"
    return f"kernel {_by(item.rows)} rows of {', '.join(str(sweep.width) for sweep in item.sweeps)}"


def lines_of(item: Item) -> str:
    return ", ".join(map(str, sorted(item.sources)))


def flops(item: Item) -> Dim:
    """Floating-point operations in matrix products."""
    if isinstance(item, Loop):
        return item.length * sizes.total(map(flops, item.body))
    return 2 * sizes.product(item.out.shape) * item.a.shape[-1] if isinstance(item, Product) else 0


def elements(kernel: Kernel) -> Dim:
    """Elementwise operations."""
    rows = sizes.product(row_shape(kernel) + (kernel.reduced if isinstance(kernel, ColumnKernel) else ()))
    return rows * sizes.total(sweep.width * (len(sweep.ops) + len(sweep.stores)) for sweep in sweeps(kernel))


class _Printer:
    def __init__(self, notes: Mapping[Loop, str]) -> None:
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
            yield f"{indent}{title(item)}    # {lines_of(item)}"
            if isinstance(item, Loop):
                yield from [f"{indent}  ({self.notes[item]})"] if item in self.notes else []
                yield from self.items(item.body, indent + "  ")
            elif isinstance(item, Product):
                yield f"{indent}    {self.name(item.out)} = {self.name(item.a)} @ {self.name(item.b)}"
            else:
                yield from (f"{indent}    {self.sweep(sweep)}" for sweep in sweeps(item))

    def sweep(self, sweep: Sweep) -> str:
        work = Counter(op.name for op in sweep.ops if op.name not in ("load", "literal"))
        work.update(f"{store.combine}-reduce" for store in sweep.stores if store.combine)
        steps = ", ".join(name if count == 1 else f"{count} {name}" for name, count in work.items()) or "copy"
        read = dict.fromkeys(self.name(op.detail) for op in sweep.loads() if op.detail.buffer is not INTEGERS)
        written = dict.fromkeys(self.name(store.view) for store in sweep.stores)
        return f"{', '.join(written)} = {{{steps}}}({', '.join(read)})"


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
    buffers = arena.buffers_of([*program.compute, *program.commit])
    lines = [
        "inputs: " + ", ".join(f"{printer.name(x)} {x.buffer.dtype}[{_by(x.shape)}]" for x in program.inputs),
        "rewrites:",
        *_rewrites(step),
        f"FLOPs in products: {sizes.total(map(flops, program.compute))}",
        f"bytes, before any are reused: {sizes.total(buffer.size * buffer.dtype.itemsize for buffer in buffers)}",
        "compute:",
        *printer.items(program.compute, "  "),
        "commit:",
        *printer.items(program.commit, "  "),
        "outputs: " + ", ".join(f"{printer.name(y)} {y.buffer.dtype}[{_by(y.shape)}]" for y in program.outputs),
    ]
    if code:
        lines += ["generated code:", getattr(executor, "source", lambda: "none: this backend generates no code")()]
    return "\n".join(lines)
