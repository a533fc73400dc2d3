"""graphc: declare a model as the textbook does, compile its whole training step, and run it."""

from graphc import _startup, ops  # isort: skip (first, since the language's import cycle must be entered at `ops`)

import importlib
import os
from math import e, inf, nan, pi
from typing import TYPE_CHECKING

from numpy import bool, float32, float64, int32, int64, newaxis

from graphc import debug, losses, nn, optim, random
from graphc._version import __version__
from graphc.compiler.effects import with_update
from graphc.debug.drawing import draw, formula
from graphc.debug.gradient_check import check_grad
from graphc.errors import (
    DivergedError,
    DTypeError,
    GraphcError,
    OutOfRangeError,
    ShapeError,
    SkippedStepWarning,
)
from graphc.graph.sizes import Size
from graphc.graph.streams import seed
from graphc.graph.tensor import Tensor
from graphc.graph.variable import Variable
from graphc.interop import torch_weights as _torch_weights
from graphc.interop.export import export_onnx
from graphc.ops import *  # noqa: F403
from graphc.optim.fitting.loop import fit
from graphc.runtime.function import Function, compile
from graphc.runtime.storage import load, save

# `parallel` is left out, so that `import *` does not load it.
__all__ = [
    "DTypeError",
    "DivergedError",
    "Function",
    "GraphcError",
    "OutOfRangeError",
    "ShapeError",
    "Size",
    "SkippedStepWarning",
    "Tensor",
    "Variable",
    "__version__",
    "bool",
    "check_grad",
    "compile",
    "debug",
    "draw",
    "e",
    "export_onnx",
    "fit",
    "float32",
    "float64",
    "formula",
    "inf",
    "int32",
    "int64",
    "load",
    "losses",
    "nan",
    "newaxis",
    "nn",
    "optim",
    "pi",
    "random",
    "save",
    "seed",
    "with_update",
]
__all__ += ops.__all__

nn.from_torch = _torch_weights.from_torch

if TYPE_CHECKING or "PMI_RANK" in os.environ:  # under mpiexec, an exception must end the job from here on
    from graphc import parallel as parallel
else:

    def __getattr__(name: str) -> object:
        if name != "parallel":
            raise AttributeError(f"module 'graphc' has no attribute {name!r}")
        return importlib.import_module("graphc.parallel")
