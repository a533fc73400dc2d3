"""One record is all that a primitive needs, and every record is complete."""

import copy
import inspect
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphc as gx
import graphc.parallel.collectives
from graphc.graph.dtypes import INT64
from graphc.graph.primitive import PRIMITIVES, Lowering, Native, NoExport, Onnx, Primitive, like_first, rebuild
from graphc.ops import elementwise
from graphc.ops.elementwise import public_op
from graphc.primitives.elementwise import define
from graphc.primitives.tuples import results
from graphc_kernels.math import BASIC_OPS, FORMULAS, formula, log1p

BUILT_IN = dict(PRIMITIVES)
DATA = np.float32([[0.3, 2.5, 1.2], [4.0, 0.7, 0.1]])


@pytest.fixture(autouse=True)
def forget_new_records():
    before = [(table, dict(table)) for table in (PRIMITIVES, FORMULAS)]
    yield
    for table, contents in before:
        table.clear()
        table.update(contents)


@pytest.mark.parametrize("op", BUILT_IN.values(), ids=BUILT_IN)
def test_a_record_is_complete(op):
    assert op.doc
    assert pickle.loads(pickle.dumps(op)) is copy.deepcopy(op) is op
    assert (op.name in FORMULAS) == (op.lowering is Lowering.FORMULA)
    assert op.lowering is not Lowering.INSTRUCTION or op.name in BASIC_OPS
    if op.expand is not None:
        assert op.lowering is Lowering.NONE
    elif op.kind == "elementwise" and op.name != "onnx_op":
        assert all([op.numpy, op.gradient, op.batch])
        assert op.lowering in (Lowering.INSTRUCTION, Lowering.FORMULA, Lowering.LIBRARY)
    elif op.lowering is not Lowering.NONE and op.kind not in ("leaf", "loop") and op.name != "loop":
        assert op.numpy
        assert op.gradient or op.name == "result"


def test_the_exporter_knows_what_the_records_leave_to_it():
    pytest.importorskip("onnx")
    from graphc.interop.export import decompositions, translation

    left = {op for op in BUILT_IN.values() if op.export == Onnx() and op.kind != "loop"}
    unknown = left - {*translation._SPECIAL, *decompositions._WORKAROUNDS}
    assert {op.name for op in unknown} == {"input", "variable", "argument", "loop", "broadcast"}  # the builder's own
    assert not [op for op in translation._SPECIAL if isinstance(op.export, NoExport)]


def test_a_name_is_taken_once():
    with pytest.raises(gx.GraphcError, match="called 'tanh' already"):
        define("tanh", "Again.", np.tanh)


def test_every_elementwise_op_has_its_name_and_pickles():
    ops = {name: op for name in gx.ops.__all__ if (op := getattr(gx, name)).__module__ == elementwise.__name__}
    assert len(ops) > 70
    for name, op in ops.items():
        assert (op.__name__, bool(op.__doc__), pickle.loads(pickle.dumps(op))) == (name, True, op)
    assert [*inspect.signature(gx.atan2).parameters] == ["x1", "x2"]
    with pytest.raises(TypeError, match=r"^tanh\(\) takes 1"):
        gx.tanh(1, 2)


def softlog_op():
    record = define(
        "softlog",
        "`log(1 + x * x)`.",
        lambda x: np.log1p(x * x),
        lambda g, y, x: g * 2 * x / (1 + x * x),
        export=Onnx(None, lambda node, x: gx.log1p(x * x)),
    )
    return public_op(record)


def test_a_record_and_its_formula_make_an_op(backend):
    op = softlog_op()

    @formula
    def softlog(x):
        return log1p(x * x)

    x = gx.input("x", ("n", 3))
    y = gx.vmap(op)(x)
    value, gradient = gx.compile([x], (y, gx.grad(y.sum(), x)), backend=backend)(DATA)
    assert_allclose(value, np.log1p(DATA**2), rtol=1e-6)
    assert_allclose(gradient, 2 * DATA / (1 + DATA**2), rtol=1e-6)
    assert (op.__name__, op.__doc__, gx.formula(op(x))) == ("softlog", "`log(1 + x * x)`.", "softlog(x)")


def test_a_record_may_name_a_c_function(backend):
    op = public_op(define("cbrt", "", np.cbrt, lowering=Lowering.LIBRARY))
    for dtype in ("float32", "float64"):
        x = gx.input("x", ("n", 3), dtype)
        assert_allclose(gx.compile([x], op(x), backend=backend)(DATA), np.cbrt(DATA), rtol=1e-6)


def test_a_record_is_exported_by_its_decomposition(tmp_path):
    pytest.importorskip("onnx")
    runtime, x = pytest.importorskip("onnxruntime"), gx.input("x", ("n", 3))
    gx.export_onnx(tmp_path / "model.onnx", [x], softlog_op()(x))
    (value,) = runtime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": DATA})
    assert_allclose(value, np.log1p(DATA**2), rtol=1e-5)
    with pytest.raises(gx.GraphcError, match=r"cannot export cbrt \(at test_records.py:\d+\): ONNX has no such op"):
        gx.export_onnx(tmp_path / "model.onnx", [x], define("cbrt", "", np.cbrt)(x))


def test_a_record_in_the_source_is_a_public_op(tmp_path):
    shutil.copytree(Path(gx.__file__).parent, tmp_path / "graphc")
    with (tmp_path / "graphc/primitives/elementwise.py").open("a") as source:
        source.write('CBRT = define("cbrt", "The cube root.", np.cbrt, lowering=LIBRARY)\n')
    script = "import pickle; from graphc import *; assert pickle.loads(pickle.dumps(cbrt))(8).eval() == 2"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize("backend", ["numba", "cupy"], indirect=True)
def test_what_is_missing_is_named_at_compile_time(backend):
    x = gx.input("x", (3,))
    for op, message in [
        (define("cbrt", "", np.cbrt), "cbrt has no formula"),
        (define("exp2", "", np.exp2, lowering=Lowering.INSTRUCTION), "exp2 has no formula"),
        (Primitive("median", "other", like_first, np.median), "median has no lowering"),
        (Primitive("modf", "tuple", lambda a: [like_first(a)] * 2, np.modf), "modf has no lowering"),
    ]:
        with pytest.raises(gx.GraphcError, match=message):
            gx.compile([x], results(op(x)) if op.kind == "tuple" else op(x), backend=backend)


def test_a_c_function_that_does_not_exist_is_refused():
    x, op = gx.input("x", (3,)), define("no_such_function", "", np.cbrt, lowering=Lowering.LIBRARY)
    with pytest.raises(gx.GraphcError, match="no_such_functionf, which this machine's C library does not have"):
        gx.compile([x], op(x), backend="numba")


# Primitives with several results, and those that a Numba function computes


@numba.njit
def sort_rows(x, sign):
    order = np.empty(x.shape, np.int64)
    for row in np.ndindex(x.shape[:-1]):
        order[row] = np.argsort(sign[()] * x[row])
        x[row] = x[row][order[row]]
    return x, order


def sorting():
    def meaning(x, sign):
        order = np.argsort(sign * x)
        return np.take_along_axis(x, order, -1), order

    def gradient(cotangents, node, _):
        """It reads the order, which the forward pass need not have taken."""
        inverse = results(op(results(node)[1].astype(node.inputs[0].dtype), sign=1))[1]
        return gx.take_along_axis(cotangents[0], inverse, axis=-1)

    def infer(x, sign):
        return [(x.shape, x.dtype), (x.shape, INT64)]

    lowering = Native(f"{__name__}:sort_rows", ("sign",))
    op = Primitive("sort_rows", "tuple", infer, meaning, gradient, rebuild, lowering=lowering)
    return lambda x, sign=1: results(op(x, sign=sign))


@pytest.mark.parametrize("optimize", [True, False])
def test_several_results_from_a_numba_function(backend, optimize):
    sort, x = sorting(), gx.input("x", ("n", 3))
    last, _ = gx.scan(lambda h, row: (sort(h * 0.5 + row)[0], None), gx.zeros(3), x)
    outputs = gx.vmap(lambda row: sort(row, -1))(x), gx.grad(last @ gx.constant([1.0, 2.0, 4.0]), x)
    function = gx.compile([x], outputs, backend=backend, optimize=optimize)
    (values, order), gradient = function(DATA)
    assert_array_equal(values, -np.sort(-DATA))
    assert_array_equal(order, np.argsort(-DATA))
    assert gradient.tolist() == [[2, 1, 0.5], [4, 1, 2]]
    assert gx.check_grad(gx.sin(last), x, {x: DATA}) < 1e-6


def test_vmap_batches_a_tuple():
    sort, x = sorting(), gx.input("x", ("n", 3))
    (call,) = (item for item in gx.compile([x], gx.vmap(sort)(x)).step.program.compute if item.calls_host)
    assert (call.title(), call.inputs[0].shape) == ("call to Numba", x.shape)


def test_a_tuple_may_be_a_decomposition(backend):
    def gradient(cotangents, node, _):
        sin, cos = results(node)
        return sum(g * slope for g, slope in zip(cotangents, (cos, -sin)) if g is not None)

    op = Primitive(
        "sincos", "tuple", lambda a: [like_first(a)] * 2, None, gradient, None, lambda a: [gx.sin(a), gx.cos(a)]
    )
    x = gx.input("x", ("n", 3))
    sin, cos = results(op(x))
    slope = gx.grad((sin + 2 * cos + results(sin.inputs[0])[0]).sum(), x)
    found = gx.compile([x], (cos, slope, gx.grad(gx.grad(sin.sum(), x).sum(), x)), backend=backend)(DATA)
    assert_allclose(found, [np.cos(DATA), 2 * np.cos(DATA) - 2 * np.sin(DATA), -np.sin(DATA)], atol=1e-6)


@numba.njit
def running_sum(x):
    return np.cumsum(x)


def test_one_result_from_a_numba_function(backend):
    op = Primitive("running_sum", "other", like_first, np.cumsum, lowering=Native(f"{__name__}:running_sum"))
    x = gx.input("x", ("n",))
    assert gx.compile([x], op(x * 2) + 1, backend=backend)([1, 2, 3]).tolist() == [3, 7, 13]
