"""Showing a graph, as a picture or as a formula. Graphviz is loaded only when it is used."""

from __future__ import annotations

from importlib import util
from typing import TYPE_CHECKING, Any

from graphc.debug.drawing.formulas import formula
from graphc.errors import GraphcError
from graphc.runtime.function import Function
from graphc.runtime.storage import PathLike

if TYPE_CHECKING:
    from graphc.debug.drawing.canvas import Drawing

__all__ = ["draw", "formula"]


def draw(what: Any, path: PathLike | None = None) -> Drawing:
    """A picture of tensors as they were declared, or of the kernels that a compiled function runs.

    A notebook shows it inline. With `path`, it is also saved there as SVG.
    """
    if util.find_spec("graphviz") is None:
        raise GraphcError("draw needs the graphviz package (pip install graphviz), and Graphviz's `dot` program")
    from graphc.debug.drawing import kernels, tensors

    drawing = kernels.picture(what) if isinstance(what, Function) else tensors.picture(what)
    if path is not None:
        drawing.save(path)
    return drawing
