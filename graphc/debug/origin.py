"""The place where a NaN or an inf began, as a report."""

from __future__ import annotations

import linecache
from dataclasses import dataclass

from graphc.graph.context import Source


@dataclass(frozen=True, repr=False)
class Origin:
    """What `find_nan` found. `index`, `value` and `operands` describe the first element that went wrong."""

    op: str  # the op as declared, or "input", "variable" or "constant"
    name: str | None  # of an input or a variable
    source: Source
    backward: bool  # whether it arose in the op's gradient
    steps: tuple[int, ...]  # the step of each scan around it, outermost first
    value: float
    index: tuple[int, ...]
    count: int
    shape: tuple[int, ...]
    operation: str  # the primitive that ran, which in a gradient is not `op`
    operands: tuple[float, ...]  # empty unless it is elementwise
    given: bool  # it was fed, stored or written down, and not computed
    reached: str = ""
    related: Origin | None = None  # the op that turned this inf into NaN, or the given inf behind this NaN

    @property
    def step(self) -> int | None:
        """The step of the innermost scan around it."""
        return self.steps[-1] if self.steps else None

    def __repr__(self) -> str:
        code = linecache.getline(self.source.file, self.source.line).strip()
        lines = [self._headline(), *([f"    {code}"] if code else []), self._element()]
        if self.related is not None:
            lines.append(f"{'Before that,' if self.related.given else 'Then'} {self.related._headline()}")
        return "\n".join([*lines, f"It reaches {self.reached}."] if self.reached else lines)

    def _headline(self) -> str:
        if self.given:
            what = f"the {self.op} {self.name!r}" if self.name else f"a {self.op}"
            return f"{what} at {self.source} holds {self._value()}"
        what = f"the gradient of {self.op}" if self.backward else self.op
        when = f", in step {', '.join(map(str, self.steps))}" if self.steps else ""
        return f"{what} at {self.source} made {self._value()}{when}"

    def _value(self) -> str:
        return str(self.value).replace("nan", "NaN")

    def _element(self) -> str:
        computed = f"{self.operation}({', '.join(f'{x:.6g}' for x in self.operands)}) = " if self.operands else ""
        where = f" at {list(self.index)} of the shape {self.shape}" if self.shape else ""
        others = f", and {self.count - 1} more" if self.count > 1 else ""
        return f"    {computed}{self._value()}{where}{others}"
