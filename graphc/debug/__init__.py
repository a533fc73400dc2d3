"""Looking inside a call: where a NaN came from, and printing from a graph."""

from graphc.debug.nans import find_nan
from graphc.debug.origin import Origin
from graphc.debug.printing import print

__all__ = ["Origin", "find_nan", "print"]
