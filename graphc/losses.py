"""Losses and penalties.

Each loss takes the prediction first, and `mask=`, which is false where an element does not count, and
`reduction=`: "mean" over what counts (0 if nothing does), "sum", or "none" for each element's loss.
"""

import math
from collections.abc import Callable
from typing import Any

from graphc import ops
from graphc.errors import DTypeError, GraphcError, ShapeError
from graphc.graph.tensor import Tensor
from graphc.nn.padding import counted, zeroed
from graphc.ops import operands
from graphc.ops.elementwise import checked
from graphc.ops.indexing import class_labels
from graphc.optim.params import trainable, untrainable
from graphc.optim.pooling import summed_over_samples
from graphc.validation import require_fraction

__all__ = [
    "absolute",
    "binary_cross_entropy",
    "cross_entropy",
    "exponential",
    "hinge",
    "l1",
    "l2",
    "logistic",
    "squared",
    "zero_one",
]


def _reduced(losses: Tensor, keep: Tensor | None, reduction: str, weights: Tensor | None = None) -> Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise GraphcError(f"`reduction` must be 'mean', 'sum' or 'none', but got {reduction!r}")
    losses = _masked(losses, keep, 0)
    if reduction != "mean":
        return losses if reduction == "none" else summed_over_samples(ops.sum(losses))
    if keep is None and weights is None:
        return ops.sum(losses) / ops.maximum(losses.size, 1)
    count = ops.sum(_masked(ops.ones_like(losses) if weights is None else weights, keep, 0))
    return ops.sum(losses) / ops.where(count == 0, 1, count)


def _masked(x: Tensor, keep: Tensor | None, filler: int) -> Tensor:
    return x if keep is None else ops.where(keep, x, filler)


def _paired(name: str, prediction: Any, target: Any, mask: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    prediction, target = operands.same_shape(operands.promote(operands.floating(prediction), target), f"the {name}")
    return prediction, target, counted(mask, prediction.shape, "losses")


def squared(prediction: Any, target: Any, *, mask: Any = None, reduction: str = "mean") -> Tensor:
    """The squared error (ŷ - y)², whose mean is the MSE."""
    prediction, target, keep = _paired("squared loss", prediction, target, mask)
    return _reduced(ops.square(prediction - target), keep, reduction)


def absolute(prediction: Any, target: Any, *, mask: Any = None, reduction: str = "mean") -> Tensor:
    """The absolute error |ŷ - y|, whose mean is the MAE."""
    prediction, target, keep = _paired("absolute loss", prediction, target, mask)
    return _reduced(ops.abs(prediction - target), keep, reduction)


def _valid(x: Tensor, ok: Tensor, keep: Tensor | None, text: str) -> Tensor:
    """`x`. A call in which `ok` fails for an element that counts is an error."""
    ok = ok if keep is None else ok | ~keep
    return ops.where(checked(ops.zeros(x.shape, "int64"), ok, 0, GraphcError, text) == 0, x, 0)


def _of_margin(
    name: str, loss: Callable[[Tensor], Tensor], score: Any, label: Any, mask: Any, reduction: str
) -> Tensor:
    score, label, keep = _paired(name, score, label, mask)
    label = _valid(label, ops.abs(label) == 1, keep, f"the {name} needs labels of -1 or 1: for 0 and 1, pass 2 * y - 1")
    return _reduced(loss(label * score), keep, reduction)


def hinge(score: Any, label: Any, *, mask: Any = None, reduction: str = "mean") -> Tensor:
    """max(0, 1 - y·ŷ), for labels of -1 or 1."""
    return _of_margin("hinge loss", lambda margin: ops.relu(1 - margin), score, label, mask, reduction)


def logistic(score: Any, label: Any, *, mask: Any = None, reduction: str = "mean") -> Tensor:
    """log(1 + exp(-y·ŷ)), for labels of -1 or 1."""
    return _of_margin("logistic loss", lambda margin: ops.softplus(-margin), score, label, mask, reduction)


def exponential(score: Any, label: Any, *, mask: Any = None, reduction: str = "mean") -> Tensor:
    """exp(-y·ŷ), for labels of -1 or 1."""
    return _of_margin("exponential loss", lambda margin: ops.exp(-margin), score, label, mask, reduction)


def zero_one(
    score: Any, label: Any, *, mask: Any = None, ignore_index: int | None = -100, reduction: str = "mean"
) -> Tensor:
    """The error rate: a metric, not something to train on.

    Either scores with a last axis of classes and integer labels, or one score for each label of -1 or 1.
    """
    score, label = operands.floating(score), ops.asarray(label)
    if score.ndim == label.ndim:
        rate = _of_margin("0-1 loss", lambda m: (~(m > 0)).astype(m.dtype), score, label, mask, reduction)
    else:
        label, keep = _classes(score, label, mask, ignore_index)
        wrong = (ops.argmax(score, -1) != label) | ops.isnan(ops.max(score, -1))
        rate = _reduced(wrong.astype(score.dtype), keep, reduction)
    why = "the 0-1 loss is a step function, so its gradient is zero and it cannot be trained on"
    return untrainable(rate, f"{why}: minimize hinge, logistic or cross_entropy, and report zero_one")


def binary_cross_entropy(logits: Any, targets: Any, *, mask: Any = None, reduction: str = "mean") -> Tensor:
    """-y·log σ(z) - (1 - y)·log(1 - σ(z)), for targets from 0 to 1. It takes logits: leave the sigmoid out."""
    logits, targets, keep = _paired("binary cross-entropy", logits, targets, mask)
    text = "binary cross-entropy needs targets from 0 to 1: for labels of -1 and 1, use the logistic loss"
    targets = _valid(targets, ~((targets < 0) | (targets > 1)), keep, text)
    losses = _weighted(targets, ops.softplus(-logits)) + _weighted(1 - targets, ops.softplus(logits))
    return _reduced(losses, keep, reduction)


def _weighted(share: Tensor, surprise: Tensor) -> Tensor:
    """Their product, in which an impossible outcome that is never the target costs nothing."""
    return ops.where((share == 0) & ops.isinf(surprise), 0, share * surprise)


def _classes(scores: Tensor, labels: Tensor, mask: Any, ignore_index: int | None) -> tuple[Tensor, Tensor | None]:
    """Checked labels, 0 where they do not count; and where they do."""
    if labels.dtype.kind != "i":
        raise DTypeError(f"class labels must be integers, but got {labels.dtype} of shape {labels.shape}")
    problem = f"scores of shape {scores.shape} need labels of shape {scores.shape[:-1]}, but got {labels.shape}"
    labels = operands.conform(labels, scores.shape[:-1], problem)
    keep = counted(mask, labels.shape, "losses")
    if ignore_index is not None:
        keep = labels != ignore_index if keep is None else keep & (labels != ignore_index)
    return class_labels(_masked(labels, keep, 0), scores.shape[-1]), keep


def _selected(values: Tensor, labels: Tensor) -> Tensor:
    """Each row's value at its label. Unlike a lookup, this joins the softmax's kernel."""
    return ops.sum(ops.where(labels[..., None] == ops.arange(values.shape[-1]), values, 0), -1)


def cross_entropy(
    logits: Any,
    labels: Any,
    *,
    mask: Any = None,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    weight: Any = None,
    reduction: str = "mean",
) -> Tensor:
    """-log softmax(logits)[label], with classes on the last axis.

    Labels are integers, or probabilities in the shape of `logits`. `weight` has a factor for each class.
    A logit of -inf rules its class out, so `label_smoothing` is spread over the others.
    """
    require_fraction(label_smoothing=label_smoothing)
    logits = operands.floating(logits)
    labels = ops.asarray(labels, logits.dtype if operands.as_tensor(labels).dtype.kind == "f" else None)
    if logits.ndim == 0:
        raise ShapeError("cross_entropy needs logits with a last axis of classes, but got a scalar")
    if weight is not None:
        weight = ops.asarray(weight, logits.dtype)
        weight = operands.conform(weight, logits.shape[-1:], f"{weight.shape} weights do not fit {logits.shape} logits")
    is_soft, weights = labels.dtype.kind == "f" and labels.ndim == logits.ndim, None
    if is_soft:
        logits, labels = operands.same_shape([logits, labels], "cross_entropy with soft labels")
        keep = counted(mask, logits.shape[:-1], "losses")
    else:
        labels, keep = _classes(logits, labels, mask, ignore_index)
    log_p = ops.log_softmax(zeroed(keep, logits))  # masking the losses alone would let NaN through to the gradient
    if is_soft:
        shares = zeroed(keep, labels)
        losses = ops.sum(_weighted(shares if weight is None else shares * weight, -log_p), -1)
    elif weight is None:
        losses = -_selected(log_p, labels)
    else:
        weights = weight[labels]
        losses = _weighted(weights, -_selected(log_p, labels))
    if label_smoothing:
        kept = _weighted(ops.asarray(1 - label_smoothing, losses.dtype), losses)
        losses = kept + label_smoothing * _uniform_loss(log_p, weight)
    return _reduced(losses, keep, reduction, weights)


def _uniform_loss(log_p: Tensor, weight: Tensor | None) -> Tensor:
    """The cross-entropy with equal shares for the classes that are possible."""
    possible = log_p != -math.inf
    terms = ops.where(possible, -log_p if weight is None else -log_p * weight, 0)
    return ops.sum(terms, -1) / ops.maximum(ops.sum(possible.astype(log_p.dtype), -1), 1)


def l1(params: Any) -> Tensor:
    """The sum of |θ| over a param, a layer, or a list or dict of them."""
    return ops.asarray(sum((ops.sum(ops.abs(param)) for param in trainable(params)), 0.0))


def l2(params: Any) -> Tensor:
    """The sum of θ² over a param, a layer, or a list or dict of them."""
    return ops.asarray(sum((ops.sum(ops.square(param)) for param in trainable(params)), 0.0))
