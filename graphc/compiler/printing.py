"""A graph as text, one node to a line, with each loop's body indented."""

from collections.abc import Iterator, Sequence

from graphc.compiler.schedule import Region, Schedule, schedule
from graphc.graph.tensor import Tensor
from graphc.primitives.loops import ARGUMENT
from graphc.primitives.views import literal_value

_SHOWN_ATTRIBUTES = ("name", "axis", "axes", "start", "combine", "position")


def as_text(graph: Sequence[Tensor]) -> str:
    printer = _Printer()
    lines = list(printer.lines(schedule(graph), ""))
    return "\n".join([*lines, f"return {printer.listed(graph)}"])


class _Printer:
    def __init__(self) -> None:
        self.names: dict[Tensor, str] = {}

    def listed(self, nodes: Sequence[Tensor]) -> str:
        def name(x: Tensor) -> str:
            value = literal_value(x)
            return self.names.setdefault(x, f"%{len(self.names)}") if value is None else repr(value)

        return ", ".join(map(name, nodes))

    def lines(self, order: Schedule, indent: str) -> Iterator[str]:
        for item in order.items:
            if isinstance(item, Region):
                yield from self.loop(item, indent)
            elif literal_value(item) is None and item.op is not ARGUMENT:
                yield self.line(item, item.inputs, indent)

    def line(self, node: Tensor, inputs: Sequence[Tensor], indent: str) -> str:
        attributes = [f"{key}={node.attrs[key]}" for key in _SHOWN_ATTRIBUTES if node.attrs.get(key) is not None]
        arguments = ", ".join(filter(None, [self.listed(inputs), *attributes]))
        return (
            f"{indent}{self.listed([node])}: {node.dtype}{list(node.shape)} = {node.op}({arguments})  # {node.source}"
        )

    def loop(self, region: Region, indent: str) -> Iterator[str]:
        loop = region.loop
        steps = f"{self.listed([loop.step])} in range({loop.length}){'[::-1]' * loop.reverse}"
        carries = f", carrying {self.listed(loop.carries)} from {self.listed(loop.initials)}" * bool(loop.carries)
        yield f"{indent}for {steps}{f' while {self.listed(loop.carries[:1])}' * loop.is_conditional}{carries}:"
        yield from self.lines(region.body, indent + "  ")
        yield f"{indent}  next {self.listed(loop.nexts)}"
        yield from (self.line(result, result.inputs[1:], indent) for result in region.results)
