"""Finding a decoder's most probable output, inside the graph."""

import math
from collections.abc import Callable
from typing import Any

from graphc import ops
from graphc.errors import ShapeError
from graphc.graph import tree
from graphc.graph.tensor import Tensor
from graphc.nn.padding import chosen
from graphc.validation import require_count, require_nonnegative


def beam_search(
    step: Callable[[Any, Tensor], tuple[Any, Tensor]],
    carry: Any,
    first: Any,
    *,
    end: int,
    length: Any,
    width: int = 1,
    length_penalty: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """The best tokens (length, batch), padded with `end`, and their log-probability (batch,). Width 1 is greedy.

    `step(carry, tokens) -> (carry, logits)` starts from the tokens `first` (batch,). It sees `width` rows for
    each of the batch, so what it uses besides its carry needs `gx.repeat(x, width, axis=0)`.
    The final beams are ranked by log-probability / tokens ** length_penalty.
    """
    require_count(width=width)
    require_nonnegative(length_penalty=length_penalty)
    first = ops.asarray(first, "int32")
    if first.ndim != 1:
        raise ShapeError(f"`first` needs a token for each of the batch, but got the shape {first.shape}")
    shape = (first.shape[0], width)
    first_rows = ops.arange(shape[0])[:, None] * width

    def extend(state: Any, _: None) -> tuple[Any, Any]:
        carry, tokens, scores, ended, counts = state
        # A beam that has ended repeats its first step, so `step` never sees what lies past an end.
        carry, logits = step(*chosen(~ended, (carry, tokens), tree.map_leaves(ops.stop_gradient, start[:2])))
        classes = logits.shape[-1]
        only_end = ops.where(ops.one_hot(end, classes), 0, -math.inf)
        totals = scores[:, None] + ops.where(ended[:, None], only_end, ops.log_softmax(logits).astype("float32"))
        scores, best = ops.top_k(totals.reshape(shape[0], width * classes), width)
        parents, tokens = (first_rows + best // classes).flatten(), (best % classes).astype("int32").flatten()
        tokens = ops.where(scores.flatten() == -math.inf, end, tokens)  # there were more beams than possible tokens
        carry, counts = tree.map_leaves(lambda x: x[parents], (carry, counts + ~ended))
        return (carry, tokens, scores.flatten(), tokens == end, counts), (parents, tokens)

    carry, tokens = tree.map_leaves(lambda x: ops.repeat(x, width, axis=0), (carry, first))
    scores = ops.broadcast_to(
        ops.where(ops.arange(width) == 0, 0, -math.inf), shape
    ).flatten()  # one live beam, or all would be equal
    start = (carry, tokens, scores, ops.zeros_like(tokens, "bool"), ops.zeros_like(scores))
    (_, _, scores, _, counts), history = ops.scan(extend, start, length=length)
    winners = first_rows[:, 0] + ops.argmax((scores / ops.maximum(counts, 1) ** length_penalty).reshape(shape), -1)
    _, found = ops.scan(lambda rows, then: (then[0][rows], then[1][rows]), winners, history, reverse=True)
    return found, scores[winners]
