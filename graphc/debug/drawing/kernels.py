"""A picture of a Program: a box for each kernel, and an arrow wherever one reads what another wrote."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from graphc.debug.drawing.canvas import Canvas, Drawing
from graphc.program.explain import lines_of
from graphc.program.memory import Buffer
from graphc.program.program import Item, Kernel, Loop, kernels
from graphc.runtime.function import Function

_STYLES = {"product": "product", "host call": "special"}
_WIDEST_COMMIT = 8  # its kernels stand side by side, so more than these become one box


def picture(function: Function) -> Drawing:
    return _Painter(function).canvas.finished()


def _roots(kernel: Item, writes: bool) -> list[Buffer]:
    return [access.view.buffer.root for access in kernel.accesses() if access.writes == writes]


def _work(kernel: Item) -> str:
    work = sum((sweep.work() for sweep in kernel.sweeps), Counter[str]())
    listed = ", ".join(name if count == 1 else f"{name}×{count}" for name, count in work.most_common())
    return listed or ("copy" if kernel.sweeps else "")


class _Painter:
    def __init__(self, function: Function) -> None:
        program = function.step.program
        self.canvas = canvas = Canvas()
        self.writers: dict[Buffer, list[Hashable]] = defaultdict(list)
        self.names = {program.variables[x]: name for name, x in function.variables.items() if x in program.variables}
        for view in program.inputs:
            assert view.buffer.tensor is not None
            canvas.box(view.buffer, "input", str(view.buffer.tensor.name), f"{view.buffer.dtype}{list(view.shape)}")
            self.writers[view.buffer].append(view.buffer)
        read = {root for kernel in kernels(program.compute) for root in _roots(kernel, writes=False)}
        for variable, buffer in program.variables.items():
            if buffer in read:  # an optimizer's state, which only the commit reads, is named there
                canvas.box(buffer, "variable", self.names[buffer], f"{variable.dtype}{list(variable.shape)}")
                self.writers[buffer].append(buffer)
        self.items(program.compute)
        for i, view in enumerate(program.outputs):
            is_guard = function._guarded and view is program.outputs[-1]
            canvas.box(
                i,
                "output",
                "is the gradient finite?" if is_guard else f"output {i}",
                f"{view.buffer.dtype}{list(view.shape)}",
            )
            for writer in self.writers[view.buffer]:
                canvas.arrow(writer, i)
        for buffer in self.names:
            self.writers.pop(buffer, None)
        self.commit(program.commit)

    def commit(self, items: Sequence[Kernel]) -> None:
        if len(items) <= _WIDEST_COMMIT:
            with self.canvas.frame("commit"):
                self.items(items)
            return
        self.canvas.box("commit", "variable", "commit", f"{len(items)} kernels update the variables")
        for kernel in items:
            self.connect(kernel, "commit")

    def connect(self, kernel: Item, box: Hashable) -> None:
        for root in _roots(kernel, writes=False):
            for writer in self.writers[root]:
                self.canvas.arrow(writer, box)

    def items(self, items: Sequence[Item]) -> None:
        for item in items:
            if isinstance(item, Loop):
                self.loop(item)
            else:
                self.kernel(item)

    def kernel(self, kernel: Item) -> None:
        written = dict.fromkeys(_roots(kernel, writes=True))
        updated = ", ".join(self.names[root] for root in written if root in self.names)
        notes = [_work(kernel), updated and f"updates {updated}", lines_of(kernel)]
        kind = _STYLES.get(kernel.kind, "plain")
        lines = [line for note in notes for line in textwrap.wrap(note, 48, break_on_hyphens=False)]
        self.canvas.box(kernel, "variable" if updated else kind, kernel.title(), *lines)
        self.connect(kernel, kernel)
        for root in written.keys() - self.names.keys():
            self.writers[root].append(kernel)

    def loop(self, loop: Loop) -> None:
        with self.canvas.frame(loop.title(), lines_of(loop)):
            self.items(loop.body)
        body: dict[Hashable, int] = {kernel: place for place, kernel in enumerate(kernels(loop.body))}
        carried = {read.buffer for read, _ in loop.carries}
        for place, kernel in enumerate(kernels(loop.body)):
            for buffer in (access.view.buffer for access in kernel.accesses() if access.view.buffer in carried):
                for writer in self.writers[buffer.root]:
                    if body.get(writer, -1) >= place:
                        self.canvas.arrow(writer, kernel, back=True)
