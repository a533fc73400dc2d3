"""The protocol of a Program's items, and the analyses that all backends share, on items that are built by hand."""

import numpy as np
import pytest

import graphc as gx
from graphc.graph import sizes
from graphc.graph.context import Source
from graphc.graph.dtypes import FLOAT32
from graphc.program import split_reductions
from graphc.program.arguments import Address, base_address, split_by_counters
from graphc.program.emit import temporary
from graphc.program.expressions import Expr, Numbering, constant, integer, load, sweep_of
from graphc.program.fuse import Block
from graphc.program.hazards import Footprint, Touch, Touches
from graphc.program.independence import RowGroup
from graphc.program.memory import Buffer, View
from graphc.program.program import ColumnKernel, Loop, Product, Program, RowKernel
from graphc_backends.cupy.code import Code
from graphc_backends.numba import Executor
from graphc_backends.numba.phases import Phases
from graphc_kernels.cuda.target import Target

SHAPE = (8, 16)
ROWS, STEP = sizes.named("rows"), sizes.named("step")


def matrices(count, shape=SHAPE):
    return [temporary(shape, FLOAT32) for _ in range(count)]


def copy(target, source):
    return RowKernel(target.shape[:-1], [sweep_of([(target, load(source))])], set())


def write_row(table, row):
    """`table[3] = row`, in place."""
    sweep = sweep_of([(table.sliced(0, 0, 1, 1), load(row))], "set", integer(3 * table.strides[0], row.shape))
    return ColumnKernel((), (1,), sweep, table, set(), keeps_target=True)


def loop_of(*body, length=5, **options):
    return Loop("step", "parity", length, False, list(body), [], set(), **options)


def test_a_loop_answers_for_its_body():
    (a, b, c), weights, flag = matrices(3), temporary((16, 16), FLOAT32), temporary((), np.dtype(bool))
    product, kernel = Product(b, a, weights, set()), copy(c, b)
    inner = loop_of(product, length=3)
    outer = loop_of(inner, kernel, running=flag)
    assert (outer.kernels(), outer.loops(), outer.products()) == ([product, kernel], [outer, inner], [product])
    assert (outer.flops(), outer.elementwise_ops()) == (5 * 3 * 2 * 8 * 16 * 16, 5 * 8 * 16 * 2)
    assert [access.view for access in outer.accesses() if not access.writes] == [flag, a, weights, b]
    assert Program([], [], [outer], []).users()[flag.buffer] == {outer}
    assert not outer.in_place and loop_of(write_row(c, temporary((1, 16), FLOAT32))).in_place


def test_constants_that_only_compare_equal_are_kept_apart():
    numbering = Numbering()
    assert [numbering.add_tree(constant(value, FLOAT32)) for value in (0.0, -0.0, 0.0)] == [0, 1, 0]


def test_dependences():
    (a, b, c), row = matrices(3), temporary((1, 16), FLOAT32)

    def ordered(first, second):
        return Footprint(second).must_follow(Footprint(first))

    assert ordered(copy(b, a), copy(c, b))  # read after write
    assert ordered(copy(b, a), write_row(a, row))  # write after read
    assert ordered(copy(a, b), write_row(a, row)) and ordered(write_row(a, row), write_row(a, row))  # write after write
    assert ordered(copy(b, a), loop_of(write_row(a, row)))
    assert not ordered(copy(b, a), copy(c, a))
    assert not ordered(*(copy(c.sliced(0, start, 1, 1), row) for start in (0, 1)))  # as in a concatenation


def test_a_call_to_the_host_follows_even_unrelated_work():
    x, (a, b) = gx.input("x", (3,)), matrices(2)
    program = gx.compile([x], gx.debug.print(x, "x"), backend="numpy").step.program
    (call,) = [item for item in program.compute if item.calls_host]
    assert Footprint(call).must_follow(Footprint(copy(b, a))) and loop_of(call).calls_host


def test_the_cpu_moves_no_write_in_place_ahead_of_a_read():
    """The loop could join the first kernel's phase, by overtaking the kernel between them."""
    (a, b, table, other), small = matrices(4), temporary((3, 16), FLOAT32)
    rows = table.laid_out((8, 1, 16), (16, 0, 1))
    sweep = sweep_of([(rows, load(a.laid_out((8, 1, 16), (16, 0, 1))))], "set", integer(0, ()))
    loop = loop_of(ColumnKernel((8,), (1,), sweep, rows, set(), keeps_target=True), batch=8)

    def order(read):
        items = [copy(b, a), copy(small, read.sliced(0, 0, 1, 3)), loop]
        phases = Phases(Program([], [], items, []), None, 2).split(items)
        return [items.index(item) for phase in phases for item in phase.items]

    assert (order(other), order(table)) == ([0, 2, 1], [0, 1, 2])


def test_the_gpu_launches_a_write_in_place_after_the_reads():
    (a, b, other), row = matrices(3), temporary((1, 16), FLOAT32)

    def launches(table):
        program = Program([], [], [copy(b, a), write_row(table, row)], [])
        return len(Code(program, Target(90, 132, 227 * 1024), "float32").compute)

    assert (launches(other), launches(a)) == (1, 2)


def test_fusion_moves_no_read_ahead_of_a_write_in_place():
    """Not even one through another window of the same buffer."""
    (a, b, c, other), row = matrices(4), temporary((1, 16), FLOAT32)
    window = View.whole(Buffer("window", FLOAT32, 128, parent=a.buffer), SHAPE)

    def items(table):
        block = Block(in_loop=True)
        block.add(sweep_of([(b, load(a))]), Source("", 0))
        block.append(write_row(table, row))
        block.add(sweep_of([(c, Expr("negative", FLOAT32, [load(window)]))]), Source("", 0))
        return [item.kind for item in block.items]

    assert (items(other), items(a)) == (["rows", "columns"], ["rows", "columns", "rows"])


@pytest.mark.parametrize(
    ("old", "new", "races"),
    [
        (("x", True, 16), ("x", False, 16), False),
        (("x", True, 16), ("x", False, 8), True),
        (("x", False, None), ("x", True, 16), True),
        (("x", True, None), ("x", True, None), True),
        (("x", False, None), ("x", False, 8), False),
        (("x", True, None), ("y", True, None), False),
    ],
)
def test_workers_race_where_one_writes_and_their_partitions_differ(old, new, races):
    assert Touches([Touch(*old)]).race_with([Touch(*new)]) == races


def test_a_row_group_refuses_a_kernel_that_reads_other_rows_and_is_unchanged_by_it():
    (a, b, c), group = matrices(3), RowGroup(8)
    assert group.admit(copy(b, a.sliced(0, 7, -1, 8)))  # nothing in the group writes `a`
    assert not group.admit(copy(c, b.sliced(0, 7, -1, 8)))
    assert not group.admit(copy(a, b))
    assert group.admit(copy(c, b))
    assert not RowGroup(8).admit(copy(a, a.sliced(0, 7, -1, 8)))


def test_slices_of_a_buffer_share_an_argument_and_the_kernel_adds_its_own_counters():
    steps = temporary((10, ROWS, 16), FLOAT32)
    view = steps.at(STEP).sliced(1, 4, 1, 4)
    assert base_address(view, []) == (Address(steps.buffer, 16 * ROWS * STEP), 4)
    assert base_address(view, ["step"]) == (Address(steps.buffer, 0), 16 * ROWS * STEP + 4)
    assert split_by_counters(view.offset + ROWS, ["parity", "step"]) == (ROWS + 4, (("step", 16 * ROWS),))


def reduction_of(function, *shapes):
    inputs = [gx.input(f"x{i}", shape, "float64") for i, shape in enumerate(shapes)]
    compiled = gx.compile(inputs, function(*inputs), backend="numpy")
    (item,) = [item for item in compiled.step.program.compute if item.kind != "rows"]
    return compiled, item


@pytest.mark.parametrize(("length", "count"), [(12, 3), (14, 4), ("n", 4)])
@pytest.mark.parametrize(
    "function",
    [lambda x, y: x.T @ y, lambda x, y: (x * y).sum(0), lambda x, y: (x - y).max(0)],
    ids=["@", "sum", "max"],
)
def test_a_split_reduction_gives_the_whole_result(function, length, count):
    reference, item = reduction_of(function, (length, 16), (length, 16))
    parts, items = split_reductions.in_pieces(item, count), reference.step.program.compute
    assert len(parts) == (2 if length == 12 else 3) and parts[0].row_shape == (count,)
    items[items.index(item) : items.index(item) + 1] = parts
    executor = Executor(reference.step)
    for rows in (3, 8, 21) if length == "n" else (length,):  # 3 leaves the pieces empty, and 8 the remainder
        arrays = list(np.random.default_rng(rows).normal(size=(2, rows, 16)))
        np.testing.assert_allclose(executor.bind({"n": rows})(arrays)[0], reference(*arrays), atol=1e-12)


def test_only_a_plain_reduction_is_split():
    _, batched = reduction_of(lambda x, y: x @ y, (2, 16, 99), (2, 99, 16))
    _, with_kept_axes = reduction_of(lambda x: x.sum(1), (2, 99, 16))
    for item in (batched, with_kept_axes, write_row(*matrices(1), *matrices(1, (1, 16))), copy(*matrices(2))):
        assert split_reductions.in_pieces(item, 2) == []


@pytest.mark.parametrize(("count", "room", "rows"), [(1, 0, 0), (5, 80, 16)])
def test_a_single_piece_needs_no_partial_results(count, room, rows):
    _, kernel = reduction_of(lambda x: x.sum(0), (99, 16))
    partials, total = split_reductions.partial_results(kernel, sizes.named("count"))
    assert [sizes.evaluate(size, {"count": count}) for size in (partials.buffer.size, *total.rows)] == [room, rows]
