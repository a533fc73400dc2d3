"""Running any cell over whole sequences: padded, packed, stacked, and in both directions."""

import functools
from typing import Any, NoReturn

from graphc import ops
from graphc.errors import GraphcError, ShapeError
from graphc.graph import tree
from graphc.graph.layers.layer import Layer
from graphc.graph.tensor import Tensor, next_serial
from graphc.nn.basic import Dropout, call
from graphc.nn.cells import STOCK_CELLS
from graphc.nn.padding import chosen, per_step, running_rows, setting, valid_steps, zeroed
from graphc.ops.control.closures import predicated
from graphc.ops.operands import promote
from graphc.primitives.reductions import MAX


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
    xs = tree.map_leaves(ops.asarray, xs)
    if not (sequences := tree.leaves(xs)) or any(x.ndim < 2 for x in sequences):
        raise ShapeError(f"unroll needs sequences (time, batch, ...), but got {[x.shape for x in sequences]}")
    time, batch = sequences[0].shape[:2]
    valid = valid_steps(sequences[0], lengths, "unroll")
    resets = None if resets is None else per_step(ops.astype(resets, "bool"), (time, batch), "resets")
    if valid is not None and resets is not None:
        resets = resets & valid
    return _run(cell, _initial(cell, batch) if carry is None else carry, xs, valid, resets, reverse, training)


def _initial(cell: Any, batch: Any) -> Any:
    if not hasattr(cell, "initial"):
        raise GraphcError(f"{cell!r:.60} has no `.initial(batch)`, which gives a cell's first carry")
    return cell.initial(batch)


def _run(
    cell: Any, carry: Any, xs: Any, valid: Tensor | None, resets: Tensor | None, reverse: bool, training: bool | None
) -> tuple[Any, Any]:
    if isinstance(cell, Stacked | Bidirectional):
        return cell._run(carry, xs, valid, resets, reverse, training)
    fresh = None if resets is None else _initial(cell, resets.shape[1])

    def run(carry: Any, xs: Any, stand_in: Any = None) -> tuple[Any, Any]:
        """`stand_in` is the carry that padded steps read in place of their own."""

        def step(before: Any, now: Any) -> Any:
            x, is_valid, is_reset = now
            read = before if is_reset is None else chosen(is_reset, fresh, before)
            if is_valid is None:
                return call(cell, read, x, training=training)
            read = read if stand_in is None else chosen(is_valid, read, stand_in)
            with setting(running_rows, (*running_rows.get(), is_valid)):
                after, y = call(cell, read, x, training=training)
            return chosen(is_valid, after, before), zeroed(is_valid, y)

        return ops.scan(step, carry, (xs, valid, resets), reverse=reverse)

    if valid is None:
        return run(carry, xs)
    has_steps = ops.any(valid, 0)
    if type(cell) in STOCK_CELLS:  # they are finite on zeros, which costs nothing inside the loop
        carry = tree.map_leaves(lambda x: x if isinstance(x, Tensor) else promote(x, xs, cell.W)[0], carry)
        last, ys = run(zeroed(has_steps, carry), zeroed(valid, xs))
    else:
        first_carry, first_x = _first_steps(carry, fresh, xs, valid, resets, reverse)
        xs, any_steps, start = chosen(valid, xs, first_x), ops.any(has_steps), next_serial()
        last, ys = predicated(run(carry, xs, first_carry), start, any_steps)  # an empty batch has no step to repeat
    return chosen(has_steps, last, carry), ys


def _first_steps(carry: Any, fresh: Any, xs: Any, valid: Tensor, resets: Tensor | None, reverse: bool) -> Any:
    """The carry and the input of each row's first step, or of another row's if it has none, without gradients.

    Padded steps repeat it. It is known to be harmless, whereas a cell may make NaN or a bad index of anything else.
    """
    is_first = valid & ~ops.pad(valid, [(1, 1), (0, 0)], False)[slice(2, None) if reverse else slice(-2)]
    if resets is not None:
        carry = chosen(ops.any(is_first & resets, 0), fresh, carry)
    has_steps, rows = ops.any(valid, 0), ops.arange(valid.shape[1])
    is_donor = rows == MAX(ops.where(has_steps, rows, 0), axes=(0,))  # unlike gx.max, it allows an empty batch
    own = carry, _selected(is_first, xs)
    return tree.map_leaves(ops.stop_gradient, chosen(has_steps, own, _selected(is_donor, own)))


def _selected(one_hot: Tensor, values: Any) -> Any:
    """The element along axis 0 at which `one_hot` is true. Unlike a lookup, this allows there to be none."""
    return tree.map_leaves(lambda x: ops.sum(x, 0).astype(x.dtype), zeroed(one_hot, values))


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
        """A list of the cells' first carries, from the bottom up."""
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
        """The first carries of the forward and the backward cell."""
        return _initial(self.forward, batch), _initial(self.backward, batch)

    def __call__(self, *arguments: Any) -> NoReturn:
        raise GraphcError("Bidirectional needs the whole sequence, so it is not a scan's step: use gx.nn.unroll")

    def _run(
        self, carry: Any, xs: Any, valid: Tensor | None, resets: Tensor | None, reverse: bool, training: bool | None
    ) -> tuple[Any, Any]:
        if reverse:
            raise GraphcError("Bidirectional already reads both ways, so it takes no `reverse`")
        first, second = _carries(carry, 2)
        ends = None if resets is None else ops.pad(resets, [(0, 1), (0, 0)], False)[1:]
        first, ahead = _run(self.forward, first, xs, valid, resets, False, training)
        second, behind = _run(self.backward, second, xs, valid, ends, True, training)
        return (first, second), tree.map_leaves(lambda a, b: ops.concat([a, b], axis=-1), ahead, behind)


def _carries(carry: Any, count: int) -> list[Any]:
    if not isinstance(carry, tuple | list) or len(carry) != count:
        raise GraphcError(f"expected a carry for each of {count} cells, as `.initial` gives, but got {carry!r:.100}")
    return list(carry)
