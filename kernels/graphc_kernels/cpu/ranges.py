"""From a flat range of work to positions on several axes. Only the outer axes cost divisions."""

from collections.abc import Iterator
from contextlib import contextmanager

from graphc.graph.sizes import Shape
from graphc_kernels.cpu.ir import Function, Value
from graphc_kernels.cpu.kernel_args import KernelArgs


def unravel(words: KernelArgs, flat: Value, shape: Shape) -> list[Value]:
    position = []
    for size in shape[:0:-1]:
        position.append(flat % words.size(size))
        flat = flat // words.size(size)
    return [flat, *position[::-1]][: len(shape)]


@contextmanager
def runs(f: Function, begin: Value, end: Value, size: Value) -> Iterator[tuple[Value, Value, Value]]:
    """A flat range, as one run (outer index, first, last) for each multiple of `size` that it covers."""
    with f.loop(begin // size, end.blocks_of(size)) as outer:
        yield outer, (begin - outer * size).at_least(0), (end - outer * size).at_most(size)


@contextmanager
def stretches(words: KernelArgs, begin: Value, end: Value, shape: Shape) -> Iterator[tuple[list[Value], Value, Value]]:
    """A flat range of `shape`, as runs along its last axis: the position on the others, the first and the last."""
    if len(shape) < 2:
        yield [], begin, end
        return
    with words.function.when(begin < end), runs(words.function, begin, end, words.size(shape[-1])) as (outer, *run):
        yield unravel(words, outer, shape[:-1]), run[0], run[1]
