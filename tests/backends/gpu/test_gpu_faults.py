"""Kernels with a planted fault: the emulator must show it, and the executor must not train on it."""

import re

import numpy as np
import pytest
from gpu_models import stock, tiers

import graphc as gx
from emulator import H100
from graphc_backends.cupy.self_check import SelfCheck


def replacing(pattern, replacement):
    def edit(text):
        changed, count = re.subn(pattern, replacement, text)
        assert count, "the fault was not planted"
        return changed

    return edit


# The hidden size of an LSTM, and a fault in its persistent kernels.
FAULTS = {
    "no barrier between stages": (40, r"(?m)^        block_barrier\(\);\n(?=        \{)", ""),
    "no barrier after the left operand": (40, r"(fill\(tile, start, count, left\);)\s*block_barrier\(\);", r"\1"),
    "no barrier": (160, r"if \(!block_group.barrier\(\d+\)\) return;", "block_barrier();"),
    "a shifted index": (160, r"rank \* EACH \+ i % EACH", "rank * EACH + i % EACH + 1"),
}


@pytest.fixture(autouse=True)
def no_verdicts(tmp_path, monkeypatch):
    """A planted fault is not part of the cache's key."""
    monkeypatch.setenv("GRAPHC_CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_persistent_kernel_is_wrong_on_the_emulator_and_is_never_used(fault, emulate, monkeypatch):
    hidden, *edit = FAULTS[fault]
    emulate(edit=replacing(*edit))
    model = stock(gx.nn.LSTMCell, hidden)
    function = model.compiled()
    with pytest.warns(RuntimeWarning, match="persistent kernel for the loop at .* gave other results"):
        assert model.error(function, 4, 2) < 2e-5
    assert model.error(function, 4, 2) < 2e-5
    assert "tier 1, launches for each step: its persistent kernel gave other results" in function.explain()
    monkeypatch.setattr(SelfCheck, "are_due", lambda _: False)
    assert not model.error(model.compiled(), 4, 2) < 1e-2


def test_the_emulator_shows_a_missing_barrier_between_sweeps(emulate):
    x = gx.input("x", (3, 100))
    y = gx.exp(x)
    z, data = y[:, 1:51] * y[:, :50] + y.sum(axis=-1, keepdims=True), np.random.default_rng(0).normal(size=(3, 100))
    expected = gx.compile([x], z, backend="numpy")(data)
    emulate()
    np.testing.assert_allclose(gx.compile([x], z, backend="cupy")(data), expected, rtol=1e-5)
    emulate(edit=replacing(r"group.barrier\(\);|block_barrier\(\);", ""))
    assert not np.allclose(gx.compile([x], z, backend="cupy")(data), expected, rtol=1e-2)


def test_the_emulator_shows_a_barrier_that_not_all_threads_reach(emulate):
    emulate(edit=replacing(r"char\* const scratch", r"if (thread() == 0) block_barrier(); \g<0>"))
    x = gx.input("x", (3,))
    with pytest.raises(AssertionError, match="never reached"):
        gx.compile([x], x + 1, backend="cupy")(np.ones(3))


def test_a_block_that_never_arrives_ends_the_step_without_a_commit(emulate, monkeypatch):
    emulate(edit=replacing(r"arrive\(counter\);", "if (block() != 1) arrive(counter);"))
    monkeypatch.setattr(SelfCheck, "are_due", lambda _: False)
    model, count = stock(gx.nn.LSTMCell, 160), gx.state(np.array(0))
    function = gx.compile([model.xs], model.results[0], {count: count + 1}, backend="cupy")
    with pytest.raises(gx.GraphcError, match="waited for each other in vain"):
        function(model.data(2, 1))
    assert count.value == 0


def test_a_kernel_is_tried_once_on_a_machine_and_only_real_data_counts(emulate):
    device, model = emulate(), stock(gx.nn.RNNCell, 8)

    def is_tried(data):
        device.counts.clear()
        gx.compile([model.xs], model.results[0].sum(), backend="cupy")(data)
        return device.counts["downloaded"] > 512

    nothing, data = np.full((5, 2, 5), np.nan), model.data(5, 2)
    assert [is_tried(nothing), is_tried(data), is_tried(data)] == [True, True, False]


@pytest.mark.filterwarnings("error:the persistent")
@pytest.mark.parametrize(("hidden", "precision", "tier"), [(128, "float32", 2), (512, "tf32", 3)])
def test_the_kernels_that_an_h100_gets(hidden, precision, tier, emulate):
    emulate(H100)
    model = stock(gx.nn.LSTMCell, hidden)
    function = model.compiled(precision=precision)
    assert model.error(function, 2, 1) < (2e-5 if precision == "float32" else 3e-3)
    assert tiers(function) == [tier, tier]


def test_a_failed_check_ends_a_loop_that_is_launched_afresh(emulate):
    device, n, i = emulate(), gx.size("n"), gx.input("i", (), "int32")
    table = gx.constant([1.0, 2.0])

    def step(carry, _):
        return gx.cumulative_sum(carry) * table[i + (carry[0] > 0)], None  # an inner loop: no persistent kernel

    function = gx.compile([n, i], gx.scan(step, gx.ones(3), length=n)[0], backend="cupy")
    with pytest.raises(gx.OutOfRangeError):
        function(60_000, 5)
    assert 0 < device.counts["Launch"] < 5000
