"""The row and column kernels of a Program as one module, of functions that each do a range of their work."""

from dataclasses import dataclass

from graphc.graph.sizes import Dim
from graphc.program.arguments import Argument
from graphc.program.program import ColumnKernel, Item, Loop, RowKernel
from graphc_kernels.cpu import ir, scalar_loops
from graphc_kernels.cpu.columns import write_columns
from graphc_kernels.cpu.ir import I64, POINTER, Function
from graphc_kernels.cpu.kernel_args import KernelArgs
from graphc_kernels.cpu.rows import write_rows
from graphc_kernels.cpu.target import Target


@dataclass(frozen=True, eq=False)
class Routine:
    """The function `name` reads `arguments`, and does any range of `units`. Each row is an equal run of units."""

    name: str
    arguments: list[Argument]
    units: Dim


class ModuleWriter:
    """Collects the functions of one Program."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.names: dict[str, str] = {}
        self.functions = [_reporter()]
        self.definitions = [self.functions[0].definition("report", "internal")]

    def add(self, item: Item, around: Loop | None) -> Routine:
        """Generate the function for a row kernel, a column kernel or a scalar loop."""
        args = KernelArgs(ir.entry_point(), around)
        match item:
            case Loop():
                units: Dim = scalar_loops.write_loop(args, self.target, item)
            case RowKernel():
                units = write_rows(args, self.target, item)
            case ColumnKernel():
                units = write_columns(args, self.target, item)
        code = args.function.definition("")
        if code not in self.names:
            self.names[code] = f"kernel{len(self.names)}"
            self.functions.append(args.function)
            self.definitions.append(args.function.definition(f"$.{self.names[code]}"))
        return Routine(self.names[code], list(args.values), units)

    def text(self) -> str:
        return ir.module(self.definitions, self.functions)


def _reporter() -> Function:
    """Records a failed check, unless one has failed before: later ones may be its consequence."""
    f = Function([POINTER, I64, I64])
    record, value, limit = f.parameters
    status = f.load(POINTER, record)
    claim = f"cmpxchg {status}, ptr null, {record} monotonic monotonic"
    with f.when(f.emit(ir.Type("i1"), f"extractvalue {f.emit(ir.Type('{ptr, i1}'), claim)}, 1")):
        f.store(value, record + 8)
        f.store(limit, record + 16)
    return f
