"""The three tiers, on a GPU if there is one. Sizes are chosen for the tier on any card."""

import numpy as np
import pytest
from gpu_models import Recurrence, across_the_batch, attending, stock, tiers, two_products, weights

import graphc as gx

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu"), pytest.mark.filterwarnings("error:the persistent")]

LSTM, GRU, LNLSTM = gx.nn.LSTMCell, gx.nn.GRUCell, gx.nn.LayerNormLSTMCell

# Each model, with its tier.
MODELS = {
    "lstm": (lambda: stock(LSTM, 37), 2),
    "lstm with weights in shared memory": (lambda: stock(LSTM, 96), 2),
    "lstm of one row": (lambda: stock(LSTM, 24, batch=1), 2),
    "gru": (lambda: stock(GRU, 40), 2),
    "layer norm": (lambda: stock(LNLSTM, 40), 2),
    "two products": (lambda: two_products(33), 2),
    "float64": (lambda: two_products(20, "float64"), 2),
    "attention": (lambda: attending(24), 2),
    "across the batch": (lambda: across_the_batch(24), 2),
    "large lstm": (lambda: stock(LSTM, 157), 3),
    "large lstm of one row": (lambda: stock(LSTM, 160, batch=1), 3),
    "large gru": (lambda: stock(GRU, 181), 3),
    "large layer norm": (lambda: stock(LNLSTM, 160), 3),
    "large two products": (lambda: two_products(230), 3),
    "large float64": (lambda: two_products(160, "float64"), 3),
    "large attention": (lambda: attending(320), 3),
    "large across the batch": (lambda: across_the_batch(320), 3),
}


@pytest.fixture
def always_persistent(monkeypatch):
    monkeypatch.setattr("graphc_backends.cupy.tiers.pays", lambda *_: True)


@pytest.mark.parametrize("name", MODELS)
def test_persistent_kernels_give_the_reference_results(name, always_persistent):
    make, tier = MODELS[name]
    model = make()
    function = model.compiled()
    for time, batch in [(5, 11), (5, 11), (1, 2)]:  # the first call tries the kernel, and the second captures it
        error = model.error(function, time, 1 if "one row" in name else batch)
        assert error < (1e-12 if "float64" in name else 2e-5)
    assert tiers(function) == [tier, tier]


@pytest.mark.parametrize("name", ["lstm", "layer norm", "attention", "across the batch"])
def test_launches_for_each_step_give_the_reference_results(name, monkeypatch):
    monkeypatch.setattr("graphc_backends.cupy.tiers.pays", lambda *_: False)
    model = MODELS[name][0]()
    function = model.compiled()
    assert model.error(function, 4, 3) < 2e-5
    assert tiers(function) == [1, 1]


@pytest.mark.parametrize(("hidden", "precision"), [(20, "float32"), (20, "tf32"), (160, "float32")])
def test_blocks_with_more_rows_than_a_tile(hidden, precision, gpu, always_persistent):
    model = stock(LSTM, hidden)
    function = model.compiled(precision=precision)
    rows = 9 * gpu.target.processors // function.executor.code.repeats[0].kernel.group_size - 2
    assert model.error(function, 2, rows) < (2e-5 if precision == "float32" else 3e-3)


@pytest.mark.parametrize(
    ("precision", "hidden", "tier", "least", "most"),
    [
        ("tf32", 37, 2, 2e-5, 3e-3),
        ("tf32", 157, 3, 2e-5, 3e-3),
        ("bfloat16", 37, 2, 5e-4, 3e-2),
        ("bfloat16", 221, 3, 5e-4, 3e-2),
    ],
)
def test_tensor_cores_round_the_factors_and_nothing_else(precision, hidden, tier, least, most, gpu):
    if not gpu.target.has_tensor_cores:
        pytest.skip("this GPU has no tensor cores for TF32 and bfloat16")
    model = stock(LSTM, hidden)
    function = model.compiled(precision=precision)
    assert least < model.error(function, 4, 3) < most
    assert tiers(function) == [tier, tier]
    assert all("tensor cores" in note for note in function.executor.notes().values())


def test_a_gated_cell_needs_one_barrier_a_step():
    text = stock(LSTM, 160).compiled().explain()
    assert text.count("tier 3") == text.count("with 1 barrier a step") == 2


def test_weights_too_large_for_the_chip_are_tier_one(gpu):
    hidden = int((gpu.target.processors * 512 * 1024 / 4) ** 0.5)  # more than registers and shared memory together
    u = weights(hidden, hidden)
    model = Recurrence(lambda h, x: (gx.tanh(x + h @ u),) * 2, lambda batch: gx.zeros((batch, hidden)), hidden)
    function = model.compiled()
    assert model.error(function, 3, 2) < 2e-5
    assert "tier 1, launches for each step: its weights do not fit on chip" in function.explain()


def test_a_few_very_wide_rows_are_tier_one():
    xs = gx.input("xs", ("time", "width"))
    last, _ = gx.scan(lambda c, x: (c - c.mean() + x, None), xs[0], xs)
    function = gx.compile([xs], last, backend="cupy")
    for width, tier in [(50, 2), (100_000, 1)]:
        np.testing.assert_allclose(function(np.ones((3, width))), 1)
        assert tiers(function) == [tier]


def test_a_persistent_kernel_inside_an_unrolled_loop():
    u = weights(20, 20)

    def outer(h, x):
        h, _ = gx.scan(lambda h, _: (gx.tanh(h @ u + x), None), h, length=3)
        return h, h

    model = Recurrence(outer, lambda batch: gx.zeros((batch, 20)), 20)
    function = model.compiled()
    assert max(model.error(function, 3, 2) for _ in range(2)) < 2e-5
    assert set(tiers(function)) == {1, 2}
    assert "it holds another loop" in function.explain()


def test_a_finished_while_loop_stops_its_kernel():
    x = gx.input("x", ())
    result = gx.while_loop(lambda value: value < 100, lambda value: value * 2, x, max_steps=10**12)
    function = gx.compile([x], result, backend="cupy")
    assert [function(1.0), function(3.0), function(500.0)] == [128, 192, 500]


def test_a_bad_index_inside_a_persistent_kernel_commits_nothing():
    table, count = gx.constant(np.array([1, 2, 3, 4, 5, 6, 9])), gx.state(np.array(0))
    length = gx.size("length")
    last, _ = gx.scan(lambda i, _: (table[i], None), gx.constant(np.array(0)), length=length)
    function = gx.compile([length], last, {count: count + 1}, backend="cupy")
    assert function(7) == 9
    with pytest.raises(gx.OutOfRangeError, match="9"):
        function(8)
    assert count.value == 1
    assert tiers(function) == [2]
