"""Taking a model elsewhere. ONNX is loaded only when it is used."""

from collections.abc import Sequence
from importlib import util
from typing import Any

from graphc.errors import GraphcError
from graphc.graph.sizes import Size
from graphc.graph.tensor import Tensor
from graphc.runtime.storage import PathLike, write_atomically


def export_onnx(path: PathLike, inputs: Sequence[Tensor | Size], outputs: Any) -> None:
    """Write an ONNX model that computes `outputs` from `inputs`, with the variables' present values.

    Named sizes stay dynamic, and a scan stays a loop. A dict of outputs gives them their names.
    """
    if util.find_spec("onnx") is None:
        raise GraphcError("export_onnx needs the onnx package: pip install onnx")
    from graphc.interop.export.model import serialised_model

    write_atomically(path, serialised_model(inputs, outputs))
