"""Everything that a backend plug-in needs. docs/backends.md shows one; the modules behind these names may move."""

from graphc.compiler.evaluate import Evaluation
from graphc.compiler.schedule import schedule
from graphc.graph.variable import Variable, assign_together
from graphc.graph.walk import nodes
from graphc.primitives.matmul import MATMUL
from graphc.program.arena import Lifetimes
from graphc.program.hazards import Footprint
from graphc.program.program import ColumnKernel, HostCall, Item, Loop, Product, Program, RowKernel
from graphc.program.sweeps import Check, Constant, Index, Load, Op
from graphc.runtime.backend import Compilation, Executor, Run

__all__ = [
    "MATMUL",
    "Check",
    "ColumnKernel",
    "Compilation",
    "Constant",
    "Evaluation",
    "Executor",
    "Footprint",
    "HostCall",
    "Index",
    "Item",
    "Lifetimes",
    "Load",
    "Loop",
    "Op",
    "Product",
    "Program",
    "RowKernel",
    "Run",
    "Variable",
    "assign_together",
    "nodes",
    "schedule",
]
