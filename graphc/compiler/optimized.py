"""What the passes leave for a backend."""

from dataclasses import dataclass

from graphc.compiler.rewrite import Rewrites
from graphc.graph.tensor import Tensor
from graphc.graph.variable import Variable


@dataclass(eq=False)
class OptimizedGraph:
    """A graph with all gradients expanded. Its named sizes, and its loops' lengths, are at least 1."""

    inputs: list[Tensor]
    outputs: list[Tensor]
    updates: dict[Variable, Tensor]
    rewrites: Rewrites  # how often each rule fired, and on which lines
