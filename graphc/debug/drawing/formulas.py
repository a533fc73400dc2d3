"""An expression as a formula, in the names of graphc's ops."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from graphc.compiler.schedule import Region, Schedule, schedule
from graphc.debug.drawing.algebra import on_paper
from graphc.debug.drawing.labels import number, tensors_in
from graphc.graph import tree, walk
from graphc.graph.tensor import Tensor
from graphc.graph.variable import Variable
from graphc.primitives import elementwise as ew
from graphc.primitives import leaves, reductions, views
from graphc.primitives.host import HOST_CALL
from graphc.primitives.lookups import TAKE
from graphc.primitives.loops import AT, FINAL, STACK
from graphc.primitives.matmul import MATMUL
from graphc.primitives.tuples import RESULT
from graphc.runtime.roles import named

_LONGEST = 60  # a longer part gets a line of its own

# How tightly each kind of expression binds. `@` is put below `*`, so that a mixture of them gets brackets.
_COMPARISON, _BITS, _SUM, _MATRIX, _PRODUCT, _SIGN, _ATOM = range(7)
# The symbol, the rank of the result, and the least ranks that its operands may have without brackets.
_INFIX = {
    ew.ADD: ("+", _SUM, _SUM, _SUM),
    ew.SUBTRACT: ("-", _SUM, _SUM, _MATRIX),
    MATMUL: ("@", _MATRIX, _SIGN, _SIGN),
    ew.MULTIPLY: ("*", _PRODUCT, _PRODUCT, _PRODUCT),
    ew.DIVIDE: ("/", _PRODUCT, _PRODUCT, _SIGN),
    ew.POW: ("**", _SIGN, _ATOM, _ATOM),
    **{op: (sign, _BITS, _SIGN, _SIGN) for op, sign in {ew.AND: "&", ew.OR: "|", ew.XOR: "^"}.items()},
    **{op: (sign, _BITS, _SIGN, _SIGN) for op, sign in {ew.SHIFT_LEFT: "<<", ew.SHIFT_RIGHT: ">>"}.items()},
    **{op: (sign, _COMPARISON, _SUM, _SUM) for op, sign in {ew.LESS: "<", ew.LESS_EQUAL: "<="}.items()},
    **{op: (sign, _COMPARISON, _SUM, _SUM) for op, sign in {ew.EQUAL: "==", ew.NOT_EQUAL: "!="}.items()},
}


class Formula(str):
    """Text that a prompt or a notebook shows without quotes."""

    def __repr__(self) -> str:
        return str(self)


def formula(outputs: Any) -> Formula:
    """The tensors as simplified expressions, with gradients worked out. A part that is used twice gets a name."""
    results = on_paper(tensors_in(outputs, "a tensor, or a tuple, list or dict of them"))
    writer = _Writer(results)
    writer.level(schedule(results), "")
    last = tree.refill(outputs, (Formula(writer.terms[y].text) for y in results))
    return Formula("\n".join([*writer.lines, repr(last)]))


class _Term(NamedTuple):
    text: str
    rank: int = _ATOM

    def within(self, least: int) -> str:
        return self.text if self.rank >= least else f"({self.text})"


class _Writer:
    def __init__(self, results: Sequence[Tensor]) -> None:
        nodes = walk.nodes(results)
        self.results = set(results)
        self.uses = Counter([*results, *(x for node in nodes for x in node.inputs)])
        variables = named([node for node in nodes if isinstance(node, Variable)])
        self.terms: dict[Tensor, _Term] = {each: _Term(name) for name, each in variables.items()}
        self.terms |= {node: _Term(str(node.name)) for node in nodes if node.op is leaves.INPUT}
        taken = {term.text for term in self.terms.values()}
        self.names = (name for i in itertools.count(1) if (name := f"t{i}") not in taken)
        self.lines: list[str] = []

    def assign(self, node: Tensor, text: str, indent: str) -> None:
        self.terms[node] = _Term(next(self.names))
        self.lines.append(f"{indent}{self.terms[node].text} = {text}")

    def level(self, order: Schedule, indent: str) -> None:
        for item in order.items:
            if isinstance(item, Region):
                self.loop(item, indent)
            elif item not in self.terms:
                self.terms[item] = term = self.term(item)
                trivial = (
                    not item.inputs or item.op is AT or number(item) or term.text.removesuffix(".T").isidentifier()
                )
                if (len(term.text) > _LONGEST and item not in self.results) or (self.uses[item] > 1 and not trivial):
                    self.assign(item, term.text, indent)

    def loop(self, region: Region, indent: str) -> None:
        loop, terms, inner = region.loop, self.terms, indent + "    "
        for carry, initial in zip(loop.carries, loop.initials):
            self.assign(carry, terms[initial].text, indent)
        gathered = [result for result in region.results if result.op is not FINAL]
        for result in gathered:
            self.assign(result, f"zeros({result.shape})", indent)
        terms[loop.step] = step = _Term("ijklmn"[min(len(indent) // 4, 5)] * (1 + len(indent) // 24))
        steps = f"range({loop.length})"
        self.lines.append(f"{indent}for {step.text} in {f'reversed({steps})' if loop.reverse else steps}:")
        self.level(region.body, inner)
        for result in gathered:
            target = f"{terms[result].text}[{step.text}] =" if result.op is STACK else f"{terms[result].text} +="
            self.lines.append(f"{inner}{target} {terms[result.inputs[1]].text}")
        if loop.carries:
            sides = (", ".join(terms[x].text for x in side) for side in (loop.carries, loop.nexts))
            self.lines.append(inner + " = ".join(sides))
        terms |= {result: terms[result.inputs[1]] for result in region.results if result.op is FINAL}

    def term(self, node: Tensor) -> _Term:
        if (text := number(node)) is not None:
            return _Term(f"full({node.shape}, {text})") if node.shape else _Term(text, _ATOM - text.startswith("-"))
        operands = [self.terms[x] for x in node.inputs]
        if node.op is ew.XOR and views.literal_value(node.inputs[1]) is True:
            return _Term(f"~{operands[0].within(_ATOM)}", _SIGN)
        if node.op in _INFIX:
            symbol, rank, left, right = _INFIX[node.op]
            return _Term(f"{operands[0].within(left)} {symbol} {operands[1].within(right)}", rank)
        if node.op is ew.NEGATIVE:
            return _Term(f"-{operands[0].within(_ATOM)}", _SIGN)
        if node.op is leaves.SIZE:
            text = str(node.attrs["size"])
            return _Term(text, _ATOM if text.isidentifier() else _SUM)
        return _Term(self.suffixed(node, operands) or self.call(node, [term.text for term in operands]))

    def suffixed(self, node: Tensor, operands: list[_Term]) -> str | None:
        x, attrs = operands[0].within(_ATOM) if operands else "", node.attrs
        if node.op in (TAKE, AT):
            return f"{x}[{operands[1].text}]"
        if node.op is RESULT:
            return f"{x}[{attrs['position']}]"
        if node.op is views.TRANSPOSE and node.ndim == 2:
            return f"{x}.T"
        if node.op is views.RESHAPE and _drops_reduced_axes(node) and self.uses[node.inputs[0]] == 1:
            return x.removesuffix(", keepdims=True)") + ")" if x.endswith(", keepdims=True)") else None
        if node.op is not views.SLICE:
            return None
        stop = attrs["start"] + attrs["size"] * attrs["step"]
        ends = [attrs["start"] or "", "" if isinstance(stop, int) and stop < 0 else stop]
        return f"{x}[{':, ' * attrs['axis']}{':'.join(map(str, ends + [attrs['step']] * (attrs['step'] != 1)))}]"

    def call(self, node: Tensor, texts: list[str]) -> str:
        name, attrs = node.op.name, node.attrs
        if node.op is leaves.CONSTANT:
            array = attrs["data"].array
            return f"asarray({array.tolist()})" if array.size <= 6 else f"constant{list(node.shape)}"
        if node.op in reductions.COMBINE:
            axes = attrs["axes"]
            listed = [] if len(axes) == node.ndim else [f"axis={axes[0] if len(axes) == 1 else axes}"]
            return f"{name}({', '.join([*texts, *listed, 'keepdims=True'])})"
        if node.op is reductions.LOGSUMEXP:
            return f"{name}({texts[0]}, axis=-1, keepdims=True)"
        if node.op is HOST_CALL:
            return f"{name}({', '.join([attrs['function'].name.removeprefix('the host_call of '), *texts])})"
        if node.op is views.CONCAT:
            return f"concat([{', '.join(texts)}], axis={attrs['axis']})"
        renamed = {"iota": "arange", "broadcast": "broadcast_to", "transpose": "permute_dims", "cast": "astype"}
        return f"{renamed.get(name, name)}({', '.join([*texts, *map(str, attrs.values())])})"


def _drops_reduced_axes(node: Tensor) -> bool:
    (x,) = node.inputs
    kept = (size for axis, size in enumerate(x.shape) if axis not in x.attrs.get("axes", ()))
    return x.op in reductions.COMBINE and node.shape == tuple(kept)
