"""The errors and warnings that a user can cause."""


class GraphcError(Exception):
    """The base of every error that a user can cause."""


class ShapeError(GraphcError, ValueError):
    """Shapes or sizes do not fit together."""


class DTypeError(GraphcError, TypeError):
    """A value has a type that the operation cannot take."""


class OutOfRangeError(GraphcError, IndexError):
    """An index or a class label lies outside its axis."""


class DivergedError(GraphcError):
    """Training has stopped, because step after step had a non-finite gradient."""


class SkippedStepWarning(RuntimeWarning):
    """A call had a non-finite gradient, so it committed no update."""
