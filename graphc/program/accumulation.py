"""When a scatter adds up in float64."""

from graphc.graph import sizes
from graphc.graph.dtypes import FLOAT32, DType
from graphc.graph.sizes import Dim
from graphc.program import tuning


def widens(dtype: DType, combine: str, count: Dim, rows: Dim) -> Dim:
    """1 if scattering `count` rows into a table of `rows` adds up in float64, and otherwise 0.

    A float32 sum stops counting at 2**24. A wide table costs memory traffic, so it is kept for long scatters,
    and a large table waits until about as many rows go in as it has.
    """
    if (dtype, combine) != (FLOAT32, "add"):
        return 0
    return sizes.reaches(count, min(max(sizes.typical(rows), tuning.LONG_SCATTER), tuning.LONGEST_FLOAT32_SCATTER))
