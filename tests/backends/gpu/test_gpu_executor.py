"""Where data lives, and what a call asks of the device."""

import gc
import sys
import types

import numpy as np
import pytest
from gpu_models import stock

import graphc as gx
from emulator import DeviceArray, Emulator

pytestmark = pytest.mark.gpu


@pytest.fixture
def to_gpu(gpu):
    if isinstance(gpu, Emulator):
        return lambda array: np.array(array).view(DeviceArray)
    return pytest.importorskip("cupy").asarray


def trainer(backend="cupy", w=None):
    x, w = gx.input("x", ("rows", 100)), gx.param(np.eye(100), "w") if w is None else w
    loss = gx.mean((x @ w - 1) ** 2)
    return gx.compile([x], loss, gx.optim.SGD(0.5).minimize(loss), backend=backend), w


def test_a_step_is_one_replay_and_moves_only_its_inputs_and_outputs(emulate):
    device, (step, w) = emulate(), trainer()
    for rows in (8, 3):
        step(np.ones((rows, 100)))
    device.counts.clear()
    for rows in (3, 8, 3):
        step(np.ones((rows, 100)))
    assert (device.counts["captured"], device.counts["replayed"]) == (0, 3)
    assert device.counts["uploaded"] + device.counts["downloaded"] < w.host.nbytes / 3


def test_a_persistent_loop_takes_as_many_launches_at_any_length(emulate):
    device, model = emulate(), stock(gx.nn.LSTMCell, 8)
    function, launches = model.compiled(), []
    for time in (4, 4, 12):
        device.counts.clear()
        function(model.data(time, 1))
        launches.append(device.counts["Launch"] + device.counts["Gemm"])
    assert launches[1] == launches[2] < 20


def test_graphs_are_captured_again_when_the_arena_grows(gpu):
    (step, w), (reference, expected) = trainer(), trainer("numpy")
    for rows in (2, 300, 2, 900, 300, 2):
        x = np.random.default_rng(rows).normal(size=(rows, 100))
        np.testing.assert_allclose(step(x), reference(x), rtol=1e-4)
    np.testing.assert_allclose(w.value, expected.value, atol=1e-5)


def test_a_variable_follows_its_users_between_host_and_device(gpu, tmp_path):
    step, w = trainer()
    on_cpu, other = trainer("numba", w)[0], trainer("cupy", w)[0]
    reference, expected = trainer("numpy")
    x = np.random.default_rng(0).normal(size=(4, 100))
    for function in (step, other, on_cpu, step, step):
        np.testing.assert_allclose(function(x), reference(x), rtol=1e-4)
    gx.save(tmp_path / "w.safetensors", {"w": w})
    w.value = np.zeros((100, 100))
    assert step(x) == 1
    gx.load(tmp_path / "w.safetensors", {"w": w})
    np.testing.assert_allclose(step(x), reference(x), rtol=1e-4)
    del step, other
    gc.collect()
    np.testing.assert_allclose(w.value, expected.value, atol=1e-5)


def test_device_memory_goes_with_its_function_and_variables(emulate):
    device = emulate()
    trainer()[0](np.ones((2, 100)))
    gc.collect()
    gc.collect()
    assert not device.blocks


def test_device_arrays_in_give_device_arrays_out(to_gpu):
    x, y, i = gx.input("x", ("n", 3)), gx.input("y", ()), gx.input("i", (2,), "int32")
    function = gx.compile([x, y, i], {"sum": x + y, "rows": x[i]}, backend="cupy")
    data = np.arange(12.0).reshape(3, 4)
    first = function(to_gpu(data).T, 1.0, to_gpu(np.array([3, 0])))
    function(to_gpu(np.zeros((4, 3), "float32")), to_gpu(np.float32(5)), [0, 0])
    assert type(first["sum"]) is type(to_gpu(data))
    assert (first["sum"].tolist(), first["rows"].tolist()) == ((data.T + 1).tolist(), data.T[[3, 0]].tolist())
    assert type(function(data.T, 1.0, [0, 0])["sum"]) is np.ndarray
    with pytest.raises(gx.OutOfRangeError, match="4"):
        function(to_gpu(data.T), 1.0, [0, 4])


def test_device_arrays_do_not_pass_through_the_host(emulate):
    device, x = emulate(), gx.input("x", (10_000,))
    result = gx.compile([x], x + 1, backend="cupy")(np.ones(10_000, "float32").view(DeviceArray))
    assert (result == 2).all()
    assert device.counts["uploaded"] + device.counts["downloaded"] < 100


def test_a_pytorch_tensor_on_the_gpu_comes_in_by_dlpack(gpu):
    torch = pytest.importorskip("torch")
    if isinstance(gpu, Emulator) or not torch.cuda.is_available():
        pytest.skip("needs PyTorch on a real GPU")
    x = gx.input("x", (3,))
    assert torch.from_dlpack(gx.compile([x], x * 2, backend="cupy")(torch.arange(3.0).cuda())).tolist() == [0, 2, 4]


@pytest.mark.parametrize(
    ("dtype", "value", "message"),
    [("int32", [0.5], "got float64"), ("int32", [2**40], "cannot hold"), ("float32", [1e300], "cannot hold")],
)
def test_device_arrays_are_refused_as_host_arrays_are(dtype, value, message, to_gpu):
    x = gx.input("x", (1,), dtype)
    with pytest.raises(gx.DTypeError, match=f"the input 'x'.*{message}"):
        gx.compile([x], x + 1, backend="cupy")(to_gpu(np.array(value)))


def test_a_loop_too_long_for_a_graph_is_launched_afresh(gpu, monkeypatch):
    monkeypatch.setattr("graphc_kernels.cuda.tuning.LONGEST_GRAPH", 3)
    monkeypatch.setattr("graphc_backends.cupy.tiers.pays", lambda *_: False)
    xs, total = gx.input("xs", ("time",)), gx.state(np.zeros(()))
    last, _ = gx.scan(lambda c, x: (c * 2 + x, None), total, xs)
    function = gx.compile([xs], last, {total: last}, backend="cupy")
    assert [function(np.ones(5)), function(np.zeros(5))] == [31, 31 * 32]
    assert total.value == 31 * 32


def test_too_little_gpu_memory_is_a_clear_error_and_loses_nothing(gpu):
    size, count = gx.size("size"), gx.state(np.array(0))
    ramp = gx.sin(gx.arange(size).astype("float32"))
    function = gx.compile([size], (ramp * ramp[::-1]).sum() + gx.cumulative_sum(ramp)[-1], {count: count + 1}, "cupy")
    before = function(10)
    with pytest.raises(gx.GraphcError, match=r"GiB of memory, but the GPU .* GiB free: use a smaller batch"):
        function(10**12)
    assert function(10) == before
    assert count.value == 2


def test_without_cupy_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy.cuda.runtime", None)
    with pytest.raises(gx.GraphcError, match=r"needs CuPy.*`gpu` extra"):
        trainer()


@pytest.mark.parametrize(("library", "message"), [(False, r"no GPU.*cudaErrorNoDevice.*nvidia-smi"), (True, "library")])
def test_without_a_card_or_a_library_the_error_says_so(library, message, monkeypatch):
    class CUDARuntimeError(RuntimeError):
        pass

    def current_device():
        raise RuntimeError("libcublas is missing") if library else CUDARuntimeError("cudaErrorNoDevice")

    monkeypatch.setitem(sys.modules, "cupy.cuda.runtime", types.SimpleNamespace(CUDARuntimeError=CUDARuntimeError))
    monkeypatch.setitem(
        sys.modules, "graphc_backends.cupy.cuda_device", types.SimpleNamespace(current_device=current_device)
    )
    with pytest.raises(gx.GraphcError, match=message):
        trainer()
