"""A picture of tensors: a box for each op, and a frame round the body of each scan."""

from collections.abc import Sequence
from typing import Any

from graphc.compiler.schedule import Region, Schedule, schedule
from graphc.debug.drawing.canvas import Canvas, Drawing
from graphc.debug.drawing.labels import index_behind, number, shown_with, tensors_in
from graphc.graph import walk
from graphc.graph.tensor import Tensor
from graphc.graph.variable import Variable
from graphc.primitives import leaves, markers, views
from graphc.primitives.host import HOST_CALL
from graphc.primitives.loops import ARGUMENT, AT, FINAL, STACK
from graphc.primitives.matmul import MATMUL
from graphc.primitives.tuples import RESULT

_UNSEEN = {
    views.BROADCAST,
    views.RESIZE,
    markers.REQUIRE,
    markers.ATTACH,
    markers.GUARD,
    markers.GATE,
    markers.BRANCH,
    markers.ROWWISE,
    markers.CUSTOM,
}
_ORDERED = {"subtract", "divide", "floor_divide", "remainder", "pow", "less", "less_equal", "matmul", "where", "take"}


def picture(outputs: Any) -> Drawing:
    results = tensors_in(outputs, "tensors, or a function from gx.compile")
    results = walk.transform(results, _without_plumbing)
    canvas = Canvas()
    _level(canvas, schedule(results))
    flat = isinstance(outputs, dict) and len(outputs) == len(results)
    for i, (key, y) in enumerate(zip(outputs if flat else range(len(results)), results)):
        title = getattr(key, "name", None) or (str(key) if flat else f"output {i}" if len(results) > 1 else "output")
        canvas.box(i, "output", title, number(y) or "")
        _connect(canvas, [y], i)
    return canvas.finished()


def _without_plumbing(node: Tensor, inputs: list[Tensor]) -> Tensor:
    if node.op in _UNSEEN:
        return inputs[0]
    if (index := index_behind(node, inputs)) is not None:
        return index
    if node.op is markers.VJP:  # an arrow from every param would hide the model
        count = node.attrs["count"]
        return shown_with(node, inputs[:count] + [x for x in inputs[count : 2 * count] if number(x) is None])
    if node.op is markers.GRADIENT:
        (request,) = node.inputs
        return shown_with(node, inputs, of=request.inputs[2 * request.attrs["count"] + node.attrs["position"]])
    return shown_with(node, inputs)


def _level(canvas: Canvas, order: Schedule) -> None:
    for item in order.items:
        if isinstance(item, Region):
            _loop(canvas, item)
        elif item.op is not ARGUMENT and _inline(item) is None:
            operands = item.inputs[:1] if item.op is AT else item.inputs
            _box(canvas, item, _title(item, operands))
            _connect(canvas, operands, item, numbered=item.op.name in _ORDERED)


def _loop(canvas: Canvas, region: Region) -> None:
    loop = region.loop
    with canvas.frame(f"scan {'back ' * loop.reverse}over {loop.length}", str(region.results[0].source)):
        for carry, initial, following in zip(loop.carries, loop.initials, loop.nexts):
            _box(canvas, carry, "carry" if _inline(initial) is None else f"carry, from {_inline(initial)}")
            _connect(canvas, [initial], carry)
            if _inline(following) is None:
                canvas.arrow(following, carry, back=True)
        body = [item for item in region.body.items if isinstance(item, Tensor) and item.op is not AT]
        inner = [x for item in region.body.items if isinstance(item, Region) for x in item.inputs]
        if loop.step in {*loop.nexts, *region.values, *inner, *(x for item in body for x in item.inputs)}:
            _box(canvas, loop.step, "step")
        _level(canvas, region.body)
    for result, value in zip(region.results, region.values):
        _box(canvas, result, {FINAL: "last carry", STACK: "every step"}.get(result.op, "sum over steps"))
        _connect(canvas, [loop.nexts[loop.position(value)] if result.op is FINAL else value], result)


def _inline(node: Tensor) -> str | None:
    """The text of a number or a size, which is written where it is used and gets no box."""
    return str(node.attrs["size"]) if node.op is leaves.SIZE else number(node)


def _title(node: Tensor, operands: Sequence[Tensor]) -> str:
    if node.op is markers.GRADIENT:
        return f"gradient for {node.attrs['of'].name or node.attrs['of'].op}"
    if node.op is HOST_CALL:
        return str(node.attrs["function"])
    if node.op is RESULT:
        return f"result {node.attrs['position']}"
    if node.op is views.SLICE:
        return f"slice of axis {node.attrs['axis']}, from {node.attrs['start']}"
    name = node.name or {AT: "this step", markers.VJP: "backward pass"}.get(node.op, node.op.name)
    written = [_inline(x) for x in operands]
    return f"{name}({', '.join(text or '·' for text in written)})" if any(written) else name


def _box(canvas: Canvas, node: Tensor, title: str) -> None:
    kinds = {leaves.INPUT: "input", MATMUL: "product"}
    special = node.op.kind == "loop" or node.op in (ARGUMENT, AT, HOST_CALL, markers.VJP)
    kind = "variable" if isinstance(node, Variable) else kinds.get(node.op, "special" if special else "plain")
    type_ = "" if node.op is markers.VJP or node.op.kind == "tuple" else f"{node.dtype}{list(node.shape)}"
    canvas.box(node, kind, title, type_, str(node.source))


def _connect(canvas: Canvas, operands: Sequence[Tensor], key: Any, numbered: bool = False) -> None:
    drawn = [(place, x) for place, x in enumerate(operands, 1) if _inline(x) is None]
    for place, x in drawn:
        canvas.arrow(x, key, f" {place}" if numbered and len(drawn) > 1 else "")
