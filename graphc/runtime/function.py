"""`compile`, and the function that it returns."""

import functools
import os
import threading
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from graphc.compiler import effects, pipeline
from graphc.compiler.rewrite import Rewrites
from graphc.errors import DivergedError, GraphcError, SkippedStepWarning
from graphc.graph import dtypes, tree, walk
from graphc.graph.locks import Access
from graphc.graph.pickling import Snapshot
from graphc.graph.sizes import Size
from graphc.graph.streams import CountedCalls, call_counter
from graphc.graph.tensor import Tensor
from graphc.graph.variable import Variable
from graphc.ops.operands import as_tensor
from graphc.primitives.leaves import CALL_COUNT, INPUT
from graphc.runtime import backend as backends
from graphc.runtime.backend import Compilation, Executor, Run
from graphc.runtime.roles import named
from graphc.runtime.signature import Signature, size_argument

if TYPE_CHECKING:
    from graphc.runtime.profile import Profile

Shapes = tuple[tuple[int, ...], ...]

MAX_SKIPPED_IN_A_ROW = 20
_MAX_BINDINGS = 512  # bounds the memory of a function that sees ever new shapes

# Backends generate code one at a time, since they share libraries of it, and a forked child must find none half made.
_generating = threading.RLock()
os.register_at_fork(before=_generating.acquire, after_in_parent=_generating.release, after_in_child=_generating.release)


class Function:
    """A compiled graph. Call it with an array for each input, by position or by name."""

    def __init__(
        self,
        inputs: Sequence[Tensor | Size],
        outputs: Any,
        updates: Mapping[Any, Any],
        backend: str,
        threads: int | None,
        precision: str,
        optimize: bool,
    ) -> None:
        self._configure(backend, threads, precision, optimize)
        self._structure = tree.map_leaves(as_tensor, outputs)
        self._outputs: list[Tensor] = tree.leaves(self._structure)
        self._updates, ok = effects.collect(self._outputs, updates)
        self._guarded = ok is not None
        self._outputs += [] if ok is None else [ok]
        self._counter = self._count_calls()
        self._skipped_in_a_row = 0
        self._compile(inputs)

    def __getstate__(self) -> dict[str, Any]:
        """The declared graph, which a copy compiles again."""
        declared = ("_structure", "_outputs", "_updates", "_guarded", "_counter", "_skipped_in_a_row")
        return {
            "snapshot": Snapshot(self.variables.values()),
            "options": (self._backend, *self._options),
            "inputs": self._signature.inputs,
            "declared": {name: getattr(self, name) for name in declared},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._configure(*state["options"])
        vars(self).update(state["declared"])
        self._compile(state["inputs"])

    def __copy__(self) -> "Function":
        return self

    def _configure(self, backend: str, threads: int | None, precision: str, optimize: bool) -> None:
        self._backend, self._executor_type = backend, backends.find(backend)
        if precision not in self._executor_type.precisions:
            offered = ", ".join(self._executor_type.precisions)
            raise GraphcError(f"the {backend} backend has no precision {precision!r}: it offers {offered}")
        self._convert = getattr(self._executor_type, "convert", dtypes.convert)
        self._options = (threads, precision, optimize)
        self._stages = pipeline.OPTIMIZED if optimize else pipeline.UNOPTIMIZED

    def _compile(self, inputs: Sequence[Tensor | Size]) -> None:
        graph = [*self._outputs, *self._updates.values()]
        nodes = walk.nodes([*graph, *self._updates])
        self._signature = Signature(inputs, nodes)
        self.variables = named([node for node in nodes if isinstance(node, Variable)], graph)
        self._variants: dict[tuple[tuple[str, int], ...], tuple[Compilation, Executor]] = {}
        self._bindings: dict[Shapes, Run] = {}
        # If the counter is the only update, each call reserves a count and passes it in, so that calls can overlap.
        self._counted = CountedCalls(self._counter) if self._counter is not None and len(self._updates) == 1 else None
        if self._counted:
            self._access = Access(reads=set(self.variables.values()) - {self._counter})
        else:
            self._access = Access(reads=self.variables.values(), writes=self._updates)
        self.step, self.executor = self._variant({})

    def _count_calls(self) -> Variable | None:
        """Random nodes read a counter that belongs to this function alone."""
        graph = [*self._outputs, *self._updates.values()]
        if readers := [node for node in walk.nodes(graph) if node.op is CALL_COUNT]:
            calls = call_counter(readers)
            graph = walk.replace(graph, dict.fromkeys(readers, calls))
            self._outputs, values = graph[: len(self._outputs)], graph[len(self._outputs) :]
            self._updates = dict(zip(self._updates, values)) | {calls: calls + 1}
            return calls
        return None

    def _prepared(self, literal: dict[str, int]) -> tuple[list[Tensor], list[Tensor]]:
        """The inputs, and the outputs followed by the updates' values, ready for the passes."""
        tensors = self._signature.tensors
        declared = [*tensors, *self._outputs, *self._updates.values()]
        graph = pipeline.prepare(declared, self._signature.equalities(literal))
        return graph[: len(tensors)], graph[len(tensors) :]

    def _variant(self, literal: dict[str, int]) -> tuple[Compilation, Executor]:
        key = tuple(literal.items())
        if key not in self._variants:
            inputs, graph = self._prepared(literal)
            if self._counted:
                inputs.append(INPUT(name=self._counted.counter.name, shape=(), dtype=dtypes.INT64))
                graph = walk.replace(graph[: len(self._outputs)], {self._counted.counter: inputs[-1]})
            fired = Rewrites()
            graph = pipeline.run_passes(graph, self._stages, fired)
            outputs, values = graph[: len(self._outputs)], graph[len(self._outputs) :]
            updates = {target: value for target, value in zip(self._updates, values) if value is not target}
            step = Compilation(inputs, outputs, updates, fired, *self._options)
            with _generating:
                self._variants.setdefault(key, (step, self._executor_type(step)))
        return self._variants[key]

    def _read(self, arguments: Sequence[Any], by_name: Mapping[str, Any]) -> tuple[list[Any], Shapes]:
        """An array for each tensor input, and the shape of every input."""
        inputs = self._signature.inputs
        values = self._signature.arrange(arguments, by_name) if by_name or len(arguments) != len(inputs) else arguments
        arrays, shapes = [], []
        for item, value in zip(inputs, values):
            if isinstance(item, Size):
                shapes.append((size_argument(value, repr(item)),))
                continue
            if type(value) is not np.ndarray or value.dtype != item.dtype:
                value = self._convert(value, item.dtype, f"the input {item.name!r} (declared at {item.source})")
            arrays.append(value)
            shapes.append(value.shape)
        return arrays, tuple(shapes)

    def __call__(self, /, *arguments: Any, **by_name: Any) -> Any:
        arrays, shapes = self._read(arguments, by_name)
        results = self._access.run(self._bindings.get(shapes) or self._bind(shapes), arrays)
        if self._guarded:
            self._note_skipping(not results.pop())
        return results[0] if isinstance(self._structure, Tensor) else tree.refill(self._structure, results)

    def declared_for(
        self, /, *arguments: Any, **by_name: Any
    ) -> tuple[dict[Tensor, Any], dict[str, int], list[Tensor]]:
        """For tools: a call's array for each input, its sizes, and the graph that it computes, before any pass."""
        arrays, shapes = self._read(arguments, by_name)
        bound = self._signature.bind(shapes)
        inputs, graph = self._prepared(self._signature.degenerate(bound))
        return dict(zip(inputs, arrays)), bound, graph

    def _bind(self, shapes: Shapes) -> Run:
        bound = self._signature.bind(shapes)
        step, executor = self._variant(self._signature.degenerate(bound))
        run = step.capacities.bind(executor.bind, bound)
        if self._counted:
            run = functools.partial(self._counted.run, run)
        for oldest in list(self._bindings)[: 1 - _MAX_BINDINGS]:
            self._bindings.pop(oldest, None)  # another thread may have done so
        self._bindings[shapes] = run
        return run

    def _note_skipping(self, skipped: bool) -> None:
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if skipped else 0
        if self._skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
            raise DivergedError(
                f"the gradient has been non-finite (NaN or inf) or huge for {self._skipped_in_a_row} steps in a row, "
                "so nothing is being learned: check the data for NaN, or lower the learning rate"
            )
        if skipped:
            message = "the gradient is not finite (NaN or inf) or too large to square, so this step was skipped"
            warnings.warn(message, SkippedStepWarning, stacklevel=3)

    def explain(self, code: bool = False, *, brief: bool = False) -> str:
        """Print a summary of the loops and costs, then every kernel, with your source lines. Also returns the text.

        `brief` leaves out the kernels. With `code`, the generated code follows.
        """
        from graphc.program.explain import Explanation, describe

        text = describe(self.step, self.step.program, self.executor, code, brief)
        print(text)
        return Explanation(text)

    def stage(self, name: str) -> str:
        """Print the graph as it is after the pipeline's stage of that name, or as "declared". Also returns the text."""
        from graphc.compiler.printing import as_text
        from graphc.program.explain import Explanation

        if name not in (known := ["declared", *self._stages]):
            raise GraphcError(f"there is no stage {name!r}: choose one of {', '.join(map(repr, known))}")
        stages = {} if name == "declared" else self._stages
        text = as_text(pipeline.run_passes(self._prepared({})[1], stages, Rewrites(), until=name))
        print(text)
        return Explanation(text)

    def profile(self, /, *arguments: Any, **by_name: Any) -> "Profile":
        """The time of each source line and each kernel in a call with these arguments. No variable changes."""
        from graphc.runtime.profile import measure

        arrays, shapes = self._read(arguments, by_name)
        bound = self._signature.bind(shapes)
        arrays += [self._counted.counter.value] if self._counted else []
        return self._access.run(measure, *self._variant(self._signature.degenerate(bound)), bound, arrays)


def compile(
    inputs: Sequence[Tensor | Size],
    outputs: Any,
    updates: Mapping[Any, Any] | None = None,
    backend: str = "numba",
    threads: int | None = None,
    precision: str = "float32",
    optimize: bool = True,
) -> Function:
    """Compile a graph to a function from `inputs` to NumPy arrays in the structure of `outputs`.

    `updates` maps variables to their next values: all read the old values, then all commit.
    `optimize=False` applies nothing but the stable forms.
    """
    if not isinstance(inputs, list | tuple):
        raise GraphcError(f"`inputs` must be a list, but got {inputs!r}")
    if updates is not None and not isinstance(updates, Mapping):
        raise GraphcError(f"`updates` must be a dict from variable to next value, but got {updates!r:.60}")
    if threads is not None and (not isinstance(threads, int) or threads < 1):
        raise GraphcError(f"`threads` must be at least 1, but got {threads!r}")
    return Function(inputs, outputs, updates or {}, backend, threads, precision, optimize)
