"""Matrix products and contractions."""

import re
from collections.abc import Sequence
from typing import Any

from graphc.errors import ShapeError
from graphc.graph import sizes
from graphc.graph.dtypes import INT32
from graphc.graph.tensor import Tensor
from graphc.ops import operands, reductions
from graphc.ops.creation import arange
from graphc.ops.operands import as_axes, conform, promote
from graphc.primitives import views
from graphc.primitives.matmul import MATMUL, by_matrix


def matmul(x1: Any, x2: Any) -> Tensor:
    """The matrix product `x1 @ x2`. Leading axes broadcast, and a vector counts as a row or a column."""
    a, b = promote(x1, x2, least=INT32)
    problem = f"matmul cannot multiply the shapes {a.shape} and {b.shape}"
    if a.ndim == 0 or b.ndim == 0:
        raise ShapeError(problem)
    left, right = a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None]
    depth = operands.agreed_size([left.shape[-1], right.shape[-2]])
    left = conform(left, (*left.shape[:-1], depth), problem)
    right = conform(right, (*right.shape[:-2], depth, right.shape[-1]), problem)
    result = _product(left, right, problem)
    rows, columns = result.shape[-2:-1] if a.ndim > 1 else (), result.shape[-1:] if b.ndim > 1 else ()
    return views.reshape(result, result.shape[:-2] + rows + columns)


def _product(a: Tensor, b: Tensor, problem: str) -> Tensor:
    if a.dtype.kind == "f" and b.ndim == 2:
        return by_matrix(a, b)
    batch = operands.common_shape([a.shape[:-2], b.shape[:-2]])
    a, b = (operands.stretch(x, batch + x.shape[-2:], problem) for x in (a, b))
    if a.dtype.kind == "f":
        return MATMUL(a, b)
    return reductions.sum(a[..., None] * b[..., None, :, :], -2, a.dtype)


def vecdot(x1: Any, x2: Any, axis: int = -1) -> Tensor:
    """The dot products of vectors along `axis`. The other axes broadcast."""
    a, b = (views.move_axis(x, operands.as_axis(axis, x.ndim), x.ndim - 1) for x in promote(x1, x2))
    problem = f"vecdot needs vectors of one length, but got {a.shape} and {b.shape}"
    return reductions.sum(a * conform(b, (*b.shape[:-1], a.shape[-1]), problem), -1)


def outer(x1: Any, x2: Any) -> Tensor:
    """The matrix of all products x1[i] * x2[j]. Both arguments are flattened first."""
    a, b = promote(x1, x2)
    return a.flatten()[:, None] * b.flatten()


def tensordot(x1: Any, x2: Any, axes: Any = 2) -> Tensor:
    """Contract the last `axes` axes of `x1` with the first of `x2`, or the axes in a pair of lists."""
    a, b = promote(x1, x2)
    left, right = (range(a.ndim - axes, a.ndim), range(axes)) if isinstance(axes, int) else axes
    left, right = as_axes(left, a.ndim), as_axes(right, b.ndim)
    problem = f"tensordot cannot contract {a.shape} and {b.shape} over the axes {axes}"
    if len(left) != len(right):
        raise ShapeError(problem)
    summed = dict(zip(right, left))
    b = conform(b, tuple(a.shape[summed[i]] if i in summed else size for i, size in enumerate(b.shape)), problem)
    first = [f"a{axis}" for axis in range(a.ndim)]
    second = [f"a{summed[axis]}" if axis in summed else f"b{axis}" for axis in range(b.ndim)]
    kept = [label for label in first + second if (first + second).count(label) == 1]
    return _contract([(a, first), (b, second)], kept, problem)


Labelled = tuple[Tensor, list[str]]
_SPEC = re.compile(r"[a-zA-Z]*\*?[a-zA-Z]*")


def einsum(subscripts: str, *arrays: Any) -> Tensor:
    """NumPy's einsum. Operands are contracted from left to right."""
    tensors = promote(*arrays, least=INT32)
    problem = f"einsum {subscripts!r} does not fit the shapes {' and '.join(str(x.shape) for x in tensors)}"
    left, arrow, right = subscripts.replace(" ", "").replace("...", "*").partition("->")
    specs = left.split(",")
    if len(specs) != len(tensors) or not all(_SPEC.fullmatch(spec) for spec in [*specs, right]):
        raise ShapeError(problem)
    terms = [(x, _labels(spec, x.ndim - len(spec) + 1)) for x, spec in zip(tensors, specs)]
    if not arrow:
        right = "*" + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    output = _labels(right, max(sum(label.isdigit() for label in labels) for _, labels in terms))
    known = {label for _, labels in terms for label in labels}
    if any(x.ndim != len(labels) for x, labels in terms) or len(known & set(output)) != len(output):
        raise ShapeError(problem)
    return _contract(terms, output, problem)


def _labels(spec: str, hidden: int) -> list[str]:
    """The letters, with the axes under an ellipsis numbered from the right so that they broadcast."""
    return [label for c in spec for label in ([str(i) for i in range(hidden, 0, -1)] if c == "*" else c)]


def _contract(terms: Sequence[Labelled], output: list[str], problem: str) -> Tensor:
    terms = [_diagonal(term, problem) for term in terms]
    result = terms[0]
    for i, term in enumerate(terms[1:], 2):
        needed = {*output, *(label for _, labels in terms[i:] for label in labels)}
        result = _pair(_summed(result, needed | {*term[1]}), _summed(term, needed | {*result[1]}), needed, problem)
    return _arranged(_summed(result, set(output)), output)


def _diagonal(term: Labelled, problem: str) -> Labelled:
    x, labels = term
    while repeated := [label for label in labels if labels.count(label) > 1]:
        axes = [axis for axis, label in enumerate(labels) if label == repeated[0]]
        rest = [axis for axis in range(x.ndim) if axis not in axes]
        x = views.transpose(x, axes + rest)
        x = conform(x, x.shape[:1] * len(axes) + x.shape[len(axes) :], problem)
        x, labels = x[(arange(x.shape[0]),) * len(axes)], [repeated[0], *(labels[axis] for axis in rest)]
    return x, labels


def _summed(term: Labelled, keep: set[str]) -> Labelled:
    x, labels = term
    axes = [axis for axis, label in enumerate(labels) if label not in keep]
    return reductions.sum(x, axes, x.dtype), [label for label in labels if label in keep]


def _arranged(term: Labelled, order: list[str]) -> Tensor:
    return views.transpose(term[0], [term[1].index(label) for label in order])


def _pair(first: Labelled, second: Labelled, needed: set[str], problem: str) -> Labelled:
    """Contract two of einsum's terms, as one batched product."""
    batch = [label for label in first[1] if label in second[1] and label in needed]
    inner = [label for label in first[1] if label in second[1] and label not in needed]
    rows = [label for label in first[1] if label not in second[1]]
    columns = [label for label in second[1] if label not in first[1]]
    a, b = _arranged(first, rows + batch + inner), _arranged(second, columns + batch + inner)
    row_shape, column_shape = a.shape[: len(rows)], b.shape[: len(columns)]
    shared = operands.common_shape([a.shape[len(rows) :], b.shape[len(columns) :]])
    batch_shape, depth = shared[: len(batch)], sizes.product(shared[len(batch) :])
    a, b = (
        views.reshape(operands.stretch(x, own + shared, problem), (sizes.product(own), *batch_shape, depth))
        for x, own in ((a, row_shape), (b, column_shape))
    )
    result = _product(views.move_axis(a, 0, a.ndim - 2), views.move_axis(b, 0, b.ndim - 1), problem)
    return views.reshape(result, batch_shape + row_shape + column_shape), batch + rows + columns
