"""A Python function as an op."""

from graphc.graph.primitive import Primitive

# `function(shape, *arrays)` gives an array of that shape and of `dtype`. The arrays are its own to keep.
# It has no batching rule, so in a loop it is called once in every step.
HOST_CALL = Primitive(
    "host_call",
    "other",
    lambda *_, function, shape, dtype: (shape, dtype),
    lambda *arrays, function, shape, dtype: function(shape, *(array.copy() for array in arrays)),
)
