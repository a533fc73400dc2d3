"""The text of one kernel as it is written, and the 64-bit numbers that are its arguments."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

from graphc.graph import sizes
from graphc.graph.dtypes import INT64
from graphc.graph.sizes import Dim, Shape
from graphc.program.arguments import Address, Argument, base_address, split_by_counters
from graphc.program.memory import Buffer, View
from graphc_kernels.cuda.scalars import stored_type

# The number of the check that failed, its value and its limit; then whether blocks waited for each other in vain.
STATUS = Buffer("output", INT64, 4)


class Setting(NamedTuple):
    """A number that is chosen with the launch."""

    name: str
    part: int = 0


LaunchArgument: TypeAlias = Argument | Setting  # a Failure is passed as its number


class Writer:
    """`counters` gives the C variable for each loop counter that the kernel itself advances."""

    def __init__(self, counters: Mapping[str, str] | None = None) -> None:
        self.counters = counters or {}
        self.arguments: dict[LaunchArgument, str] = {}
        self.locals: dict[Buffer, str] = {}
        self.lines: list[str] = []
        self.depth = 1

    def line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    @contextmanager
    def scope(self, head: str = "") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self.depth += 1
        yield
        self.depth -= 1
        self.line("}")

    def argument(self, argument: LaunchArgument) -> str:
        return "w." + self.arguments.setdefault(argument, f"a{len(self.arguments)}")

    def size(self, dim: Dim) -> str:
        fixed, factors = split_by_counters(dim, self.counters)
        start = f"{fixed}LL" if isinstance(fixed, int) else self.argument(fixed)
        moving = self._scaled([(self.counters[name], factor) for name, factor in factors])
        return f"({' + '.join([start, *moving])})" if moving else start

    def _scaled(self, terms: Sequence[tuple[str, Dim]]) -> list[str]:
        return [index if by == 1 else f"{index} * {self.size(by)}" for index, by in terms if by != 0]

    def index(self, view: View, position: Sequence[str]) -> str:
        """The value of an index op at `position`."""
        terms = self._scaled(list(zip(position, view.strides, strict=True)))
        return f"({' + '.join([self.size(view.offset), *terms])})"

    def element(self, view: View, position: Sequence[str], shift: str | None = None, aligned: bool = False) -> str:
        """The element at `position`. Views of one buffer share an argument where they can.

        With `aligned`, the compiler is told if the argument is the start of a buffer, so that it can use wide loads.
        """
        terms = self._scaled(list(zip(position, view.strides, strict=True))) + ([shift] if shift else [])
        if view.buffer in self.locals:
            base, rest = self.locals[view.buffer], view.offset
        else:
            address, rest = base_address(view, self.counters)
            base = f"aligned({self.argument(address)})" if aligned and address.offset == 0 else self.argument(address)
        return f"{base}[{' + '.join(terms if terms and rest == 0 else [*terms, self.size(rest)])}]"

    def unravel(self, flat: str, shape: Shape, prefix: str) -> list[str]:
        """Declare the position in `shape` of the element `flat`, which is not negative."""
        names = [f"{prefix}{axis}" for axis in range(len(shape))]
        for axis, name in enumerate(names):
            inner = sizes.product(shape[axis + 1 :])
            index = flat if inner == 1 else f"(u64){flat} / {self.size(inner)}"
            self.line(f"const i64 {name} = {f'(u64)({index}) % {self.size(shape[axis])}' if axis else index};")
        return names

    def definition(self, blocks_per_processor: int) -> str:
        """The kernel, with `$` for its name."""
        fields = " ".join(f"{_type_of(argument)} {name};" for argument, name in self.arguments.items())
        head = f"struct $_arguments {{ {fields} }};", f"KERNEL($, {blocks_per_processor}) {{"
        return "\n".join([*head, *self.lines, "}"])


def _type_of(argument: LaunchArgument) -> str:
    return f"{stored_type(argument.buffer.dtype)}*" if isinstance(argument, Address) else "i64"
