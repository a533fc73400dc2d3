"""Printing from the middle of a compiled function."""

import builtins
from dataclasses import dataclass
from typing import Any

from graphc.errors import GraphcError
from graphc.graph import context, tree
from graphc.graph.context import Source
from graphc.graph.dtypes import BOOL, Array
from graphc.ops.elementwise import where
from graphc.ops.operands import as_tensor
from graphc.primitives import host, leaves

_NAME = "gx.debug.print"


def print(x: Any, text: str = "", *values: Any) -> Any:
    """`x`, such that computing it prints a line: once in each call, or in each step of a scan. Use the result.

    With `values`, the line is `text.format(*values)`. Without, it is `x` after the label `text`.
    """
    if isinstance(x, str) or not isinstance(text, str):
        raise GraphcError("gx.debug.print takes a tensor and then text, and its result must be used: h = print(h, 'h')")
    x = tree.map_leaves(as_tensor, x)
    shown = tree.map_leaves(as_tensor, values) if values else (x,)
    printer = _Printer(text, bool(values), context.user_line())
    # Reading the steps keeps the call inside its loops, and selecting by its result keeps it alive.
    printed = host.call(printer, _NAME, (tuple(context.current.steps), shown), like=leaves.literal(True, BOOL))
    return tree.map_leaves(lambda leaf: where(printed, leaf, printed), x)


@dataclass(eq=False)
class _Printer:
    text: str
    is_format: bool
    source: Source

    def __call__(self, steps: tuple[Array, ...], shown: tuple[Any, ...]) -> bool:
        values = tree.map_leaves(lambda array: array[()], shown)
        prefix = f"[step {', '.join(map(str, steps))}] " if steps else ""
        builtins.print(prefix + self._line(values), flush=True)
        return True

    def _line(self, values: tuple[Any, ...]) -> str:
        if not self.is_format:
            return f"{self.text or self.source}: {values[0]!s}"
        try:
            return self.text.format(*values)
        except (LookupError, TypeError, ValueError) as error:
            raise GraphcError(f"{_NAME} cannot fill in {self.text!r}: {error} (at {self.source})") from None
