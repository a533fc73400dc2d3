"""What is particular to the numba backend: its plans, its threads, and its targets."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import graphc as gx
from graphc.program.program import Loop, Product, RowKernel, kernels
from graphc.runtime import cores
from graphc_backends import cache
from graphc_backends.numba import listing, native, opcodes
from graphc_backends.numba.autotuner import ThreadAutotuner
from graphc_backends.numba.executor import Call
from graphc_backends.numba.plan import PlanWriter
from graphc_kernels.cpu import tuning


def language_model(cell_type=gx.nn.LSTMCell, hidden=40, **options):
    """The loss and all gradients."""
    gx.seed(0)
    table, cell, head = gx.nn.Embedding(19, 12), cell_type(12, hidden), gx.nn.Linear(hidden, 19)
    tokens = gx.input("tokens", ("time", "batch"), "int32")
    _, hs = gx.scan(cell, cell.initial(tokens.shape[1]), table(tokens))
    loss = gx.losses.cross_entropy(head(hs), tokens[::-1])
    params = [p for layer in (table, cell, head) for p in layer.variables.values()]
    return gx.compile([tokens], [loss, *gx.grad(loss, params)], **options)


def tokens_of(time, batch):
    return np.random.default_rng(0).integers(0, 19, (time, batch)).astype(np.int32)


def phase_threads(plan):
    """The threads of each phase. The plan is decoded, since any operand may have the value of an opcode."""
    return [words[opcodes.THREADS] for _, words in listing.instructions(plan) if words[0] == opcodes.PHASE]


def loops_of(function):
    return [item for item in function.step.program.compute if isinstance(item, Loop)]


@pytest.mark.parametrize("cell", [gx.nn.RNNCell, gx.nn.GRUCell, gx.nn.LSTMCell, gx.nn.LayerNormLSTMCell])
def test_a_step_is_one_product_and_one_kernel_on_independent_rows(cell):
    loops = loops_of(language_model(cell, backend="numpy"))
    backward = [RowKernel, Product] + [RowKernel] * (cell is gx.nn.GRUCell)  # its state also bypasses the product
    assert [[type(item) for item in loop.body] for loop in loops] == [[Product, RowKernel], backward]
    assert [loop.batch for loop in loops] == [gx.size("batch")] * 2


def test_a_thin_product_leaves_the_rows_of_a_loop_independent():
    xs, down, up = gx.input("xs", ("time", "batch", 80)), gx.param(np.ones((80, 3))), gx.param(np.ones((3, 80)))
    last, _ = gx.scan(lambda h, x: (gx.tanh(h @ down) @ up + x, None), xs[0], xs)
    function = gx.compile([xs], gx.grad(last.sum(), [down, up]), backend="numpy")
    assert [loop.batch for loop in loops_of(function)] == [gx.size("batch")] * 2


def test_rows_are_not_independent_if_the_body_mixes_them():
    xs = gx.input("xs", ("time", "batch", 8))
    for mix in (lambda h: h.mean(0), lambda h: h[::-1], lambda h: h[0]):
        last, _ = gx.scan(lambda h, x, mix=mix: (gx.tanh(h + x) - mix(h), None), xs[0], xs)
        assert [loop.batch for loop in loops_of(gx.compile([xs], last, backend="numpy"))] == [None]


def test_softmax_and_layer_norm_are_one_kernel_and_so_is_an_update():
    x, norm = gx.input("x", ("rows", 50)), gx.nn.LayerNorm(50)
    assert len(gx.compile([x], gx.softmax(norm(x)), backend="numpy").step.program.compute) == 1
    program = gx.compile([x], [], gx.optim.Adam(0.1).minimize(norm(x).sum(), [norm.weight])).step.program
    assert sorted(len(kernel.sweeps[0].stores) for kernel in kernels(program.commit))[-1] == 3


def test_another_batch_or_length_compiles_nothing(monkeypatch):
    function = language_model()
    monkeypatch.setattr(native.Library, "__init__", None)
    for shape in [(1, 1), (3, 70), (200, 2)]:
        assert np.isfinite(function(tokens_of(*shape))[0])


def test_a_warm_cache_generates_no_machine_code(monkeypatch):
    expected = language_model(hidden=21)(tokens_of(4, 3))[0]
    monkeypatch.setattr(native, "_object_code", None)
    assert language_model(hidden=21)(tokens_of(4, 3))[0] == expected


def test_a_step_is_one_native_call_with_no_python_in_the_loop():
    function, counts = language_model(threads=1), []
    for length in (2, 200):
        tokens, events = tokens_of(length, 3), []
        function(tokens)
        sys.setprofile(lambda frame, event, _, events=events: events.append(event))
        function(tokens)
        sys.setprofile(None)
        counts.append(len(events))
    assert counts[0] == counts[1]


@pytest.mark.parametrize("threads", [2, 3, 16, 64])
def test_any_number_of_threads_gives_the_reference(threads, monkeypatch):
    monkeypatch.setattr(cores, "count", lambda: 64)
    monkeypatch.setattr(tuning, "MIN_TASK_CYCLES", 50)  # so that small work is shared too
    function, reference = language_model(hidden=70, threads=threads), language_model(hidden=70, backend="numpy")
    for shape in [(3, 1), (2, 5), (3, 131), (20, 140)]:
        for result, expected in zip(function(tokens_of(*shape)), reference(tokens_of(*shape))):
            np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-6)
    writer = PlanWriter(function.executor.code, {"time": 3, "batch": 5}, threads, {})
    assert writer.write()[0] and writer.out.threads > 1


@pytest.mark.parametrize(("hidden", "batch", "by_rows"), [(128, 50, True), (128, 1, False), (1024, 16, False)])
def test_with_more_threads_than_rows_a_loop_is_cut_by_rows_unless_its_weights_are_large(
    monkeypatch, hidden, batch, by_rows
):
    monkeypatch.setattr(cores, "count", lambda: 64)
    code = language_model(hidden=hidden).executor.code
    writer = PlanWriter(code, {"time": 50, "batch": batch}, 64, {})
    loops = [phase for phase in code.compute if any(isinstance(item, Loop) for item in phase.items)]
    assert [writer.row_tasks(phase)[2] > 16 for phase in loops] == [by_rows] * 2


def test_many_threads_do_not_each_copy_the_gradients(monkeypatch):
    monkeypatch.setattr(cores, "count", lambda: 64)
    sizes = []
    for threads in (1, 64):
        code = language_model(hidden=512, threads=threads).executor.code
        sizes.append(PlanWriter(code, {"time": 50, "batch": 64}, threads, {}).write()[2])
    assert sizes[1] < 1.2 * sizes[0]


def test_the_plans_that_race_give_the_same_bits(monkeypatch):
    monkeypatch.setattr(cores, "count", lambda: 4)
    executor, tokens = language_model(hidden=70).executor, tokens_of(40, 33)
    plans = [Call(executor, PlanWriter(executor.code, {"time": 40, "batch": 33}, n, {})) for n in (1, 4)]
    assert [max(phase_threads(each.plan), default=1) for each in plans] == [1, 4]
    for alone, shared in zip(*(plan([tokens]) for plan in plans)):
        np.testing.assert_array_equal(alone, shared)


def test_a_late_thread_takes_no_task_of_a_phase_that_has_fewer_threads(monkeypatch):
    """That phase has no private buffers for it, so it would write over other values."""
    monkeypatch.setattr(cores, "count", lambda: 16)
    rng, xs = np.random.default_rng(0), gx.input("xs", (50, 2048, 64))
    w, u = (gx.param(rng.normal(0, 0.1, (64, 64))) for _ in range(2))

    def step(h, x):
        for_many_threads = gx.tanh(x + h.mean(0))[::-1]
        return gx.tanh(gx.tanh(for_many_threads[:64] @ w) @ u), None

    executor, values = gx.compile([xs], gx.scan(step, xs[0, :64], xs)[0]).executor, rng.random(xs.shape, np.float32)
    alone, shared = (Call(executor, PlanWriter(executor.code, {}, n, {})) for n in (1, 16))
    expected = alone([values])
    for _ in range(500):  # about one call in a hundred has a thread that late
        np.testing.assert_array_equal(shared([values]), expected)


@pytest.mark.parametrize("short", [True, False])
def test_the_race_keeps_the_faster_plan_and_notices_a_change(monkeypatch, short):
    clock, cost = [0.0, 0.0], {"shared": 1, "alone": 1.8}
    monkeypatch.setattr("time.perf_counter", lambda: clock[0])
    monkeypatch.setattr("time.process_time", lambda: clock[1])

    def plan(name):
        def run(_):
            clock[0] += cost[name]
            clock[1] += 2
            return name

        return run

    race = ThreadAutotuner(plan("shared"), lambda: plan("alone"), short)
    assert [race([]) for _ in range(1000)].count("alone") == (16 if short else 0)
    cost["shared"] = 5  # another process has taken a core
    assert [race([]) for _ in range(1000)].count("alone") > 970
    cost["shared"] = 1
    assert [race([]) for _ in range(2000)][1000:].count("shared") > 980
    cost["shared"] = 50  # one call is interrupted
    while race([]) != "shared":
        pass
    cost["shared"] = 1
    assert [race([]) for _ in range(300)].count("shared") > 250


def test_a_while_loop_stops_once_it_is_done():
    limit = gx.input("limit", ())
    doubled = gx.while_loop(lambda x: x < limit, lambda x: 2 * x, 1.0, max_steps=10**15)
    function = gx.compile([limit], doubled)
    assert [function(n) for n in (0, 2, 3, 100, 200)] == [1, 2, 4, 128, 256]


def test_profile_accounts_for_a_call_and_changes_nothing():
    x, weight = gx.input("x", ("rows", 64)), gx.param(np.ones((64, 64)))
    function = gx.compile([x], [], gx.optim.SGD(0.1).minimize(gx.tanh(x @ weight * 0.01).sum()))
    profile = function.profile(np.ones((100, 64)))
    assert sum(entry.share for entry in profile.entries) == pytest.approx(1)
    assert sum(entry.gflops is not None for entry in profile.entries) == 2
    assert Path(__file__).name in repr(profile)
    assert sum(profile.by_line.values()) == pytest.approx(profile.seconds)
    assert "gx.compile([x]" in repr(profile)
    assert (weight.value == 1).all()


def test_explain_tells_what_left_the_loop_and_shows_code_on_request(capsys):
    function = language_model()
    text = function.explain()
    assert text in capsys.readouterr().out
    assert "a weight's gradient left its loop" in text and "loop back over time steps, batch independent rows" in text
    assert "define" not in text and "define" in function.explain(code=True)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the narrower targets are x86")
@pytest.mark.parametrize(("cpu", "features"), [("haswell", "+avx,+avx2,+fma"), ("generic", "")])
def test_narrower_processors(cpu, features):
    folder = Path(__file__).parent
    chosen = [
        folder / "test_cpu_products.py",
        folder / "test_accuracy.py",
        folder / "test_cpu_shapes.py",
        f"{__file__}::test_any_number_of_threads_gives_the_reference[3]",
    ]
    environment = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", "not cupy", *map(str, chosen)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:]


def test_it_compiles_where_numba_is_switched_off(tmp_path):
    code = "import graphc as gx; x = gx.input('x', ()); print(gx.compile([x], 2 * x)(4))"
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1", "GRAPHC_CACHE_DIR": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "8.0\n"


def test_the_cache_is_private():
    language_model(hidden=22)
    entries = list(cache.directory().iterdir())
    assert entries and all(entry.stat().st_mode & 0o077 == 0 for entry in entries)


def test_attention_over_a_time_major_memory_keeps_rows_independent():
    memory, queries = gx.input("memory", ("source", "batch", 8)), gx.input("queries", ("time", "batch", 8))

    def attend(h, query):
        weights = gx.softmax(gx.tanh(memory + h + query).sum(-1), axis=0)
        return (weights[..., None] * memory).sum(0), None

    last, _ = gx.scan(attend, queries[0], queries)
    function, reference = (
        gx.compile([memory, queries], gx.grad(last.sum(), queries), backend=b) for b in ("numba", "numpy")
    )
    assert [loop.batch for loop in loops_of(function)] == [gx.size("batch")] * 2
    arrays = [np.random.default_rng(0).normal(size=(length, 64, 8)) for length in (30, 9)]
    np.testing.assert_allclose(function(*arrays), reference(*arrays), atol=1e-5)


def test_one_thread_does_a_weights_gradient_in_one_piece():
    """Each piece would copy the whole right operand again."""
    x, g = gx.input("x", (5000, 128)), gx.input("g", (5000, 3000))
    assert PlanWriter(gx.compile([x, g], x.T @ g, threads=1).executor.code, {}, 1, {}).write()[0][0] == opcodes.CALL


def test_names_never_reach_generated_code(backend):
    x = gx.input('x"; @$. */', ("#rows", 'a b"*/'))
    _, sums = gx.scan(lambda total, row: (total + row, total), x[0], x)
    np.testing.assert_array_equal(gx.compile([x], sums, backend=backend)([[1, 2], [3, 4]]), [[1, 2], [2, 4]])
