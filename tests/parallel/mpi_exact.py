"""Compares ranks with one process on the graphs of step_graphs.py: `mpiexec -n 2 python mpi_exact.py [NAME...]`.

Two ranks are fed the whole batch, and three feed themselves.
"""

import sys

import numpy as np
import pytest
from mpi_cases import COMM, RANK, SIZE, identical, values
from step_graphs import EXACT, MIXING, Inputs, arguments, own_part

import graphc as gx
from graphc.graph import tree

ON_NUMBA = ("batch_norm", "loss_at_each_step")


def compiled(graph, compile, backend="numpy", **options):
    gx.seed(0)
    inputs = Inputs()
    loss, *rest = result if isinstance(result := graph(inputs), tuple) else [result]
    updates = rest.pop() if rest and isinstance(rest[-1], dict) else {}
    updates = gx.optim.SGD(0.1, momentum=0.5).minimize(loss) | updates
    return compile(inputs.all, tree.leaves([loss, rest]), updates, backend, **options)


def assert_same(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(found, expected, *((2e-4, 2e-5) if found.dtype.kind == "f" else (0, 0)))


def compare(name, split):
    """Equal, unequal and empty shards. Without `split` the longer ones come last, so rank 0's may be empty."""
    backend = "numba" if name in ON_NUMBA and split else "numpy"
    step, reference = (
        compiled(EXACT[name], gx.parallel.compile, backend, split=split),
        compiled(EXACT[name], gx.compile),
    )
    assert list(step.variables) == list(reference.variables)
    for seed, rows in enumerate([7, 6, 1, 2]):
        batch = arguments(seed, rows)
        own = slice(rows * RANK // SIZE, rows * (RANK + 1) // SIZE)
        for found, expected in zip(step(*batch if split else own_part(batch, own)), reference(*batch), strict=True):
            if all(COMM.allgather(found.shape == expected.shape)):
                assert_same(found, expected)
                assert identical(found)
            else:
                assert not split and COMM.allreduce(found.size) == expected.size
        assert identical(*values(step).values())
        for key, value in values(step).items():
            assert_same(value, reference.variables[key].value)


def refuse(name):
    line = MIXING[name].__code__.co_firstlineno
    with pytest.raises(gx.GraphcError, match=rf"step_graphs.py:{line} mixes the rows.*per_shard=True"):
        compiled(MIXING[name], gx.parallel.compile)
    compiled(MIXING[name], gx.parallel.compile, per_shard=True)


def check(name):
    if name in MIXING:
        return refuse(name)
    compare(name, split=SIZE != 3)


if __name__ == "__main__":
    for name in sys.argv[1:] or [*EXACT, *MIXING]:
        check(name)
        COMM.Barrier()
        if RANK == 0:
            print("passed", name, flush=True)
