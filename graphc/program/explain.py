"""What `explain` prints: a summary that a user can act on, then a listing of the Program."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from graphc.compiler.optimized import OptimizedGraph
from graphc.graph import sizes
from graphc.graph.context import Source
from graphc.graph.sizes import Dim, Size
from graphc.program import arena
from graphc.program.independence import RowGroup
from graphc.program.memory import Buffer, View
from graphc.program.program import Item, Loop, Program, kernels, shape_text

_KINDS = {"rows": "kernel", "columns": "kernel", "loop": "inner loop", "host call": "Python call"}
_WORTH_TELLING = {
    "split_concatenated_operand": "a product with a concatenation was split",
    "merge_sibling_products": "products that share an operand were merged",
    "hoist": "a product or lookup left its loop, to be done before it for all steps",
    "hoist_before_broadcast": "a value that all rows share left its loop, to be computed before it",
    "sink_output_products": "a product that only outputs need left its loop, to be done after it",
    "total_of_products": "a weight's gradient left its loop, as one product over all steps",
    "total_of_scatters": "a table's gradient left its loop, as one scatter over all steps",
    "total_of_taken_products": "a weight's gradient left its loop, as products over the steps that are taken",
    "update_only_touched_rows": "an optimizer works only on the rows of a table that were looked up",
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


def describe(step: OptimizedGraph, program: Program, executor: object, code: bool = False, brief: bool = False) -> str:
    """An executor may have a method `notes`, which says how it runs each loop, and `source`, for its code."""
    lines = [*_summary(step, program, getattr(executor, "notes", dict)())]
    if not brief:
        lines += ["", *_listing(step, program)]
    if code:
        lines += ["generated code:", getattr(executor, "source", lambda: "none: this backend generates no code")()]
    return "\n".join(lines)


def _summary(step: OptimizedGraph, program: Program, notes: Mapping[Loop, str]) -> Iterator[str]:
    yield from _loops(program.compute, notes, "")
    for name, what in _WORTH_TELLING.items():
        if name in step.rewrites.lines:
            yield _at(what, step.rewrites.lines[name])
    for language in ("Python", "Numba"):
        if calls := [kernel for kernel in kernels(program.compute) if kernel.title() == f"call to {language}"]:
            yield _at(f"{_count(len(calls), 'call')} to {language}", _sources(calls))
    held = sizes.total(map(_bytes, program.variables.values()))
    if (flops := _flops(program)) != 0:
        yield f"products: about {_roughly(flops, 'FLOP')}"
    yield f"memory: {_roughly(held, 'B')} of variables, and up to about {_roughly(_working_bytes(program), 'B')} a call"


def _loops(items: Sequence[Item], notes: Mapping[Loop, str], indent: str) -> Iterator[str]:
    for loop in (loop for item in items for loop in item.loops() if loop is item):
        yield _at(indent + loop.title().removesuffix(f", {loop.batch} independent rows"), loop.sources)
        yield _at(f"{indent}  {'if taken' if loop.is_branch else 'each step'}: {_work(loop.body)}", _sources(loop.body))
        if loop in notes or not loop.is_branch:
            yield f"{indent}  {notes.get(loop) or _sharing(loop)}"
        yield from _loops(loop.body, notes, indent + "  ")


def _work(body: Sequence[Item]) -> str:
    """A few products by their shapes, and everything else counted by kind."""
    products = [item for item in body if item.kind == "product"]
    named = products if len(products) <= 2 else []
    kinds = Counter(_kind(item) for item in body if item not in named)
    return (
        ", ".join([*(product.title() for product in named), *(_count(count, kind) for kind, count in kinds.items())])
        or "nothing"
    )


def _kind(item: Item) -> str:
    return _KINDS.get(item.kind, item.kind)


def _sharing(loop: Loop) -> str:
    """Whether each thread can take some rows through all the steps, and if not, what prevents it."""
    if loop.batch is not None:
        return f"threads share its {loop.batch} rows, and never wait for each other"
    if calls := [kernel for kernel in kernels(loop.body) if kernel.calls_host]:
        return _at("threads cannot share the loop: it calls Python", _sources(calls))
    if conditional := next((each for each in loop.loops() if each.running), None):
        why = "whether a branch is taken" if conditional.is_branch else "when a loop ends"
        return _at(f"threads cannot share the loop: all rows must agree on {why}", conditional.sources)
    batches = [size for view, _ in loop.carries for size in view.shape[:-1] if size != 1]
    if not batches:
        return "threads cannot share the loop: its carries have no batch axis"
    group = RowGroup(batches[0])
    if blocker := next((item for item in loop.body if not group.admit(item)), None):
        why = f"a {_kind(blocker).removeprefix('inner ')} works across its {batches[0]} rows"
        return _at(f"threads cannot share the loop: {why}", blocker.sources)
    return "threads cannot share the loop: its rows are not independent"


def _sources(items: Iterable[Item]) -> set[Source]:
    return {source for item in items for source in item.sources}


def _at(text: str, sources: Iterable[Source]) -> str:
    return f"{text}    # {', '.join(map(str, sorted(sources)))}".removesuffix("    # ")


def _count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 'es' if noun.endswith('ch') else 's'}"


def _flops(program: Program) -> Dim:
    return sizes.total(item.flops() for item in program.compute)


def _bytes(buffer: Buffer) -> Dim:
    return buffer.size * buffer.dtype.itemsize


def _working_bytes(program: Program) -> Dim:
    return sizes.total(map(_bytes, arena.buffers_of(program.items)))


def _roughly(dim: Dim, unit: str) -> str:
    """`dim` for large sizes, to three digits, as in "6.19 kB * batch*time + 1.41 MB"."""
    for atom in {atom for monomial in sizes.terms(dim) for atom in monomial}:
        if sizes.threshold(atom) is not None:
            dim = sizes.replace(dim, atom, 1)
        elif atom.kind == "clamp" and sizes.is_nonnegative(atom.args[0] - sizes.terms(atom.args[0]).get((), 0)):
            dim = sizes.replace(dim, atom, atom.args[0])
    parts = []
    for monomial, factor in sorted(sizes.terms(dim).items(), key=lambda term: (-len(term[0]), term[0])):
        rounded = float(f"{abs(factor):.3g}")
        power = min((len(str(int(rounded))) - 1) // 3, 4)
        amount = f"{rounded / 1000**power:g} {' kMGT'[power].strip()}{unit}"
        parts.append(
            f"{'-' if factor < 0 else '+'} {amount}" + (f" * {shape_text((Size({monomial: 1}),))}" if monomial else "")
        )
    return " ".join(parts).removeprefix("+ ") or f"0 {unit}"


def _listing(step: OptimizedGraph, program: Program) -> Iterator[str]:
    printer = _Printer()
    yield "inputs: " + ", ".join(map(printer.declared, program.inputs))
    yield "compute:"
    yield from printer.items(program.compute, "  ")
    yield "commit:"
    yield from printer.items(program.commit, "  ")
    yield "outputs: " + ", ".join(map(printer.declared, program.outputs))
    fired = ", ".join(f"{name}={count}" for name, count in sorted(step.rewrites.items()))
    yield from textwrap.wrap(f"rewrites: {fired or 'none'}", 110, subsequent_indent="  ")
    yield f"FLOPs in products: {_flops(program)}"
    yield f"bytes, before any are reused: {_working_bytes(program)}"


class _Printer:
    """Writes items, and gives each buffer a name at its first mention."""

    def __init__(self) -> None:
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

    def declared(self, view: View) -> str:
        return f"{self.name(view)} {view.buffer.dtype}[{shape_text(view.shape)}]"

    def items(self, items: Sequence[Item], indent: str) -> Iterator[str]:
        for item in items:
            yield f"{indent}{item.title()}    # {lines_of(item)}"
            yield from (f"{indent}    {line}" for line in item.statements(self.name))
            yield from self.items(item.body, indent + "  ")
