"""graphc: declare a model as the textbook does, compile its whole training step, and run it."""

from graphc import _startup  # isort: skip

import importlib
import os
from math import e, inf, nan, pi
from typing import TYPE_CHECKING

from numpy import bool, float32, float64, int32, int64, newaxis

from graphc import debug, losses, nn, ops, optim, random
from graphc.control.branch import cond, while_loop
from graphc.control.check import check_grad
from graphc.control.checkpoints import checkpoint
from graphc.control.gradients import custom_grad, grad, jvp, vjp
from graphc.control.scan import scan, vmap
from graphc.drawing import draw, formula
from graphc.errors import (
    DivergedError,
    DTypeError,
    GraphcError,
    OutOfRangeError,
    ShapeError,
    SkippedStepWarning,
)
from graphc.export import export_onnx
from graphc.fitting.loop import fit
from graphc.graph.sizes import Size
from graphc.graph.tensor import Tensor
from graphc.graph.variable import Variable
from graphc.ops.creation import (
    arange,
    asarray,
    constant,
    eye,
    full,
    full_like,
    input,
    linspace,
    ones,
    ones_like,
    param,
    size,
    state,
    tril,
    triu,
    zeros,
    zeros_like,
)
from graphc.ops.elementwise import (
    abs,
    acos,
    acosh,
    add,
    asin,
    asinh,
    astype,
    atan,
    atan2,
    atanh,
    bitwise_and,
    bitwise_invert,
    bitwise_left_shift,
    bitwise_or,
    bitwise_right_shift,
    bitwise_xor,
    ceil,
    clip,
    copysign,
    cos,
    cosh,
    divide,
    equal,
    erf,
    exp,
    expm1,
    floor,
    floor_divide,
    greater,
    greater_equal,
    hypot,
    isfinite,
    isinf,
    isnan,
    less,
    less_equal,
    log,
    log1p,
    log2,
    log10,
    log_sigmoid,
    logaddexp,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    maximum,
    minimum,
    multiply,
    negative,
    not_equal,
    positive,
    pow,
    reciprocal,
    relu,
    remainder,
    round,
    rsqrt,
    sigmoid,
    sign,
    signbit,
    sin,
    sinh,
    softplus,
    sqrt,
    square,
    stop_gradient,
    subtract,
    tan,
    tanh,
    trunc,
    where,
)
from graphc.ops.host import host_call
from graphc.ops.indexing import one_hot, take, take_along_axis
from graphc.ops.linalg import einsum, matmul, outer, tensordot, vecdot
from graphc.ops.manipulation import (
    broadcast_arrays,
    broadcast_to,
    concat,
    expand_dims,
    flip,
    matrix_transpose,
    moveaxis,
    pad,
    permute_dims,
    repeat,
    reshape,
    roll,
    split,
    squeeze,
    stack,
    swapaxes,
    tile,
    unstack,
)
from graphc.ops.statistics import (
    all,
    any,
    argmax,
    argmin,
    count_nonzero,
    cumulative_prod,
    cumulative_sum,
    log_softmax,
    logsumexp,
    max,
    mean,
    min,
    norm,
    prod,
    softmax,
    std,
    sum,
    top_k,
    var,
)
from graphc.random import seed
from graphc.runtime.effects import with_update
from graphc.runtime.function import Function, compile
from graphc.storage import load, save

if TYPE_CHECKING or "PMI_RANK" in os.environ:  # under mpiexec, an exception must end the job from here on
    from graphc import parallel
else:

    def __getattr__(name: str) -> object:
        if name != "parallel":
            raise AttributeError(f"module 'graphc' has no attribute {name!r}")
        return importlib.import_module("graphc.parallel")
