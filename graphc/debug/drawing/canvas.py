"""Boxes, arrows and frames, laid out by Graphviz."""

import functools
import html
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import graphviz

from graphc.errors import GraphcError
from graphc.runtime.storage import PathLike, write_atomically

MAX_BOXES = 1500  # a larger picture is unreadable
_MANY_BOXES = 200  # beyond this, a polished layout with curved arrows takes too long

_FONT = "Helvetica,Arial,sans-serif"
_GREY = "#57606a"
_FILLS = {
    "input": "#d3ecd5",
    "variable": "#fdebc0",
    "plain": "#ffffff",
    "product": "#d2e4fb",
    "special": "#e8dcf7",
    "output": "#fbd9d3",
}


class Drawing:
    """A picture. `dot` is its description in Graphviz's language, and `svg` the picture itself."""

    def __init__(self, dot: str) -> None:
        self.dot = dot

    def __repr__(self) -> str:
        return "<a drawing: show it in a notebook, or use .save('graph.svg')>"

    @functools.cached_property
    def svg(self) -> str:
        try:
            svg: str = graphviz.pipe_string("dot", "svg", self.dot, encoding="utf-8", quiet=True)
        except graphviz.ExecutableNotFound:
            raise GraphcError(
                "drawing needs Graphviz's `dot` program, which is not on the PATH: "
                "apt-get install graphviz, brew install graphviz, or see graphviz.org/download"
            ) from None
        except graphviz.CalledProcessError as error:
            raise GraphcError(f"Graphviz could not lay out this graph: {error.stderr}") from None
        return svg

    def _repr_svg_(self) -> str:
        return self.svg

    def save(self, path: PathLike) -> None:
        """As SVG, or in Graphviz's language if the name ends in .dot."""
        suffix = Path(path).suffix.lower()
        if suffix not in (".svg", ".dot"):
            raise GraphcError(f"a drawing is saved as .svg or .dot, but got {str(path)!r}")
        write_atomically(path, (self.svg if suffix == ".svg" else self.dot).encode())


def _text(text: str) -> str:
    """A label escaped so that Graphviz finds neither markup in it nor one of its own escapes, such as \\N."""
    printable = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text[:200])
    return html.escape(printable or " ").replace("\\", "\\\\").replace("]", "&#93;")


def _label(title: str, notes: Sequence[str]) -> str:
    small = [f'<font point-size="9" color="{_GREY}">{_text(note)}</font>' for note in notes if note]
    return f"<{'<br/>'.join([_text(title), *small])}>"


class Canvas:
    """A Graphviz graph under construction. Any hashable key names a box. An arrow may be added before its boxes."""

    def __init__(self) -> None:
        self._graphs = [graphviz.Digraph("graphc")]
        self._graphs[0].attr(fontname=_FONT, fontsize="11", ranksep="0.3", nodesep="0.25", pad="0.15", newrank="true")
        self._graphs[0].attr("node", shape="box", style="rounded,filled", fontname=_FONT, fontsize="11", height="0.3")
        self._graphs[0].attr("edge", color=_GREY, arrowsize="0.6", fontname=_FONT, fontsize="9", fontcolor=_GREY)
        self._names: dict[Hashable, str] = {}
        self._arrows: dict[tuple[Hashable, Hashable, bool], str] = {}
        self._frames = 0

    def __contains__(self, key: Hashable) -> bool:
        return key in self._names

    def box(self, key: Hashable, kind: str, title: str, *notes: str) -> None:
        self._names[key] = name = f"n{len(self._names)}"
        if len(self._names) > MAX_BOXES:
            raise GraphcError(f"this graph has more than {MAX_BOXES} nodes, too many to draw: draw one layer's output")
        self._graphs[-1].node(name, _label(title, notes), fillcolor=_FILLS[kind], color=_GREY)

    def arrow(self, start: Hashable, end: Hashable, label: str = "", back: bool = False) -> None:
        """A `back` arrow leads to the next step of a loop."""
        self._arrows.setdefault((start, end, back), label)

    @contextmanager
    def frame(self, title: str, *notes: str) -> Iterator[None]:
        self._frames += 1
        style = {"style": "rounded,filled", "color": "#8c959f", "fillcolor": "#8c959f20", "labeljust": "l"}
        self._graphs.append(graphviz.Digraph(f"cluster{self._frames}", graph_attr=style))
        self._graphs[-1].attr(label=_label(title, notes))
        yield
        inner = self._graphs.pop()
        self._graphs[-1].subgraph(inner)

    def finished(self) -> Drawing:
        if len(self._names) > _MANY_BOXES:
            self._graphs[0].attr(nslimit="2", mclimit="0.3", splines="line", outputorder="edgesfirst")
        for (start, end, back), label in self._arrows.items():
            names, text = [self._names[start], self._names[end]], _label(label, ()) if label else None
            if back:  # laid out as if it led forwards, so that a step reads from top to bottom
                self._graphs[0].edge(*names[::-1], text, dir="back", style="dashed")
            else:
                self._graphs[0].edge(*names, text)
        return Drawing(self._graphs[0].source)
