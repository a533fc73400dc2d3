"""Running any cell over whole sequences: padded, packed, stacked, and in both directions."""

import functools
from typing import Any, NoReturn

import graphc as gx
from graphc.errors import GraphcError, ShapeError
from graphc.graph import tree
from graphc.graph.tensor import Tensor
from graphc.nn.basic import Dropout, call
from graphc.nn.layer import Layer
from graphc.ops import operands
from graphc.ops.elementwise import checked


def sequence_mask(lengths: Any, time: Any) -> Tensor:
    """Booleans of shape (time, batch) that are true before each sequence's end."""
    ends, steps = operands.as_indices(lengths, "lengths"), gx.arange(time)
    if ends.ndim != 1:
        raise ShapeError(f"`lengths` needs the shape (batch,), but got {ends.shape}")
    text = "a sequence's length is {value}, but the batch has {limit} steps"
    return steps[:, None] < checked(ends, (ends >= 0) & (ends <= steps.size), steps.size, gx.OutOfRangeError, text)


def unroll(
    cell: Any,
    xs: Any,
    carry: Any = None,
    *,
    lengths: Any = None,
    resets: Any = None,
    reverse: bool = False,
    training: bool | None = None,
) -> tuple[Any, Any]:
    """Run a cell over `xs` of shape (time, batch, ...), and return `(last_carry, ys)`.

    carry: what to start from; by default `cell.initial(batch)`.
    lengths: (batch,). Steps past a sequence's end leave its carry as it is, and output zeros.
    resets: (time, batch). Where `resets[t]` holds, the carry becomes `cell.initial(batch)` before step t.
    training: passed to cells that take it.
    """
    xs = tree.map_leaves(gx.asarray, xs)
    if not (sequences := tree.leaves(xs)) or any(x.ndim < 2 for x in sequences):
        raise ShapeError(f"unroll needs sequences (time, batch, ...), but got {[x.shape for x in sequences]}")
    time, batch = sequences[0].shape[:2]
    valid = None if lengths is None else _per_step(sequence_mask(lengths, time), (time, batch), "lengths")
    resets = None if resets is None else _per_step(gx.astype(resets, "bool"), (time, batch), "resets")
    if valid is not None:
        xs = _zeroed(valid, xs)  # whatever pads a sequence, even NaN, must not reach the weights' gradients
        resets = None if resets is None else resets & valid
    return _run(cell, _initial(cell, batch) if carry is None else carry, xs, valid, resets, reverse, training)


def _per_step(flags: Tensor, shape: tuple[Any, Any], name: str) -> Tensor:
    return operands.conform(flags, shape, f"`{name}` covers {flags.shape}, but the sequences' (time, batch) is {shape}")


def _initial(cell: Any, batch: Any) -> Any:
    if not hasattr(cell, "initial"):
        raise GraphcError(f"{cell!r:.60} has no `.initial(batch)`, which gives a cell's first carry")
    return cell.initial(batch)


def _chosen(flags: Tensor, yes: Any, no: Any) -> Any:
    """`where` on every leaf, with the flags on its leading axes."""

    def choose(a: Any, b: Any) -> Tensor:
        a = gx.asarray(a)
        problem = f"with `lengths` or `resets`, a cell's carries and outputs need the batch first, but got {a.shape}"
        a = operands.conform(a, flags.shape + a.shape[flags.ndim :], problem)
        return gx.where(flags.reshape(flags.shape + (1,) * (a.ndim - flags.ndim)), a, b)

    return tree.map_leaves(choose, yes, no)


def _zeroed(keep: Tensor, values: Any) -> Any:
    return _chosen(keep, values, tree.map_leaves(gx.zeros_like, values))


def _run(
    cell: Any, carry: Any, xs: Any, valid: Tensor | None, resets: Tensor | None, reverse: bool, training: bool | None
) -> tuple[Any, Any]:
    if isinstance(cell, Stacked | Bidirectional):
        return cell._run(carry, xs, valid, resets, reverse, training)
    fresh = None if resets is None else _initial(cell, resets.shape[1])

    def step(before: Any, now: Any) -> tuple[Any, Any]:
        x, is_valid, is_reset = now
        after, y = call(cell, before if is_reset is None else _chosen(is_reset, fresh, before), x, training=training)
        return (after, y) if is_valid is None else (_chosen(is_valid, after, before), _zeroed(is_valid, y))

    return gx.scan(step, carry, (xs, valid, resets), reverse=reverse)


class Stacked(Layer):
    """Cells that each read the outputs of the one before. It is a cell itself, whose carry lists theirs.

    `dropout` applies between them. `unroll` runs one cell at a time over the whole sequence, so that every
    cell's input product leaves its loop.
    """

    def __init__(self, *cells: Any, dropout: float = 0.0) -> None:
        if not cells or not all(map(callable, cells)):
            raise GraphcError(f"Stacked needs cells as separate arguments, but got {cells!r:.100}")
        self.cells = list(cells)
        self.between = Dropout(dropout) if dropout else None

    def initial(self, batch: Any) -> list[Any]:
        return [_initial(cell, batch) for cell in self.cells]

    def __call__(self, carry: Any, x: Any, *, training: bool | None = None) -> tuple[list[Any], Any]:
        return self._through(functools.partial(call, training=training), carry, x, training)

    def _run(
        self, carry: Any, xs: Any, valid: Tensor | None, resets: Tensor | None, reverse: bool, training: bool | None
    ) -> tuple[Any, Any]:
        run = functools.partial(_run, valid=valid, resets=resets, reverse=reverse, training=training)
        return self._through(run, carry, xs, training)

    def _through(self, run: Any, carry: Any, x: Any, training: bool | None) -> tuple[list[Any], Any]:
        carries: list[Any] = []
        for cell, own in zip(self.cells, _carries(carry, len(self.cells))):
            if carries and self.between is not None:
                x = call(self.between, x, training=training)
            own, x = run(cell, own, x)
            carries.append(own)
        return carries, x


class Bidirectional(Layer):
    """For `unroll`: one cell reads forwards and one backwards, and their outputs are joined along the features.

    The carry is the pair of theirs. A reset at t divides steps t - 1 and t for both.
    """

    def __init__(self, forward: Any, backward: Any) -> None:
        self.forward, self.backward = forward, backward

    def initial(self, batch: Any) -> tuple[Any, Any]:
        return _initial(self.forward, batch), _initial(self.backward, batch)

    def __call__(self, *arguments: Any) -> NoReturn:
        raise GraphcError("Bidirectional needs the whole sequence, so it is not a scan's step: use gx.nn.unroll")

    def _run(
        self, carry: Any, xs: Any, valid: Tensor | None, resets: Tensor | None, reverse: bool, training: bool | None
    ) -> tuple[Any, Any]:
        if reverse:
            raise GraphcError("Bidirectional already reads both ways, so it takes no `reverse`")
        first, second = _carries(carry, 2)
        ends = None if resets is None else gx.pad(resets, [(0, 1), (0, 0)], False)[1:]
        first, ahead = _run(self.forward, first, xs, valid, resets, False, training)
        second, behind = _run(self.backward, second, xs, valid, ends, True, training)
        return (first, second), tree.map_leaves(lambda a, b: gx.concat([a, b], axis=-1), ahead, behind)


def _carries(carry: Any, count: int) -> list[Any]:
    if not isinstance(carry, tuple | list) or len(carry) != count:
        raise GraphcError(f"expected a carry for each of {count} cells, as `.initial` gives, but got {carry!r:.100}")
    return list(carry)
