import numpy as np
import pytest
from typer.testing import CliRunner

from benchmarks import report, suite
from benchmarks.__main__ import app
from benchmarks.cells import CELLS
from benchmarks.corners import CORNERS
from benchmarks.engines import with_graphc
from benchmarks.models import CNN, MLP, CharLM, Inference, Sampling, Seq2Seq, Transformer
from benchmarks.workloads import WORKLOADS
from graphc.cli.bench.harness import Result
from graphc.graph import tree

SMALL = {kind: CharLM(kind, layers=2, hidden=5, rows=3, steps=4, classes=7, embed=6) for kind in CELLS} | {
    "float64": CharLM("lstm", layers=1, hidden=5, rows=3, steps=4, dtype="float64"),
    "mlp": MLP((6, 5, 4), rows=3),
    "transformer": Transformer(layers=1, width=8, heads=2, rows=3, steps=5),
    "cnn": CNN((2, 3, 4), side=8, rows=3),
    "seq2seq": Seq2Seq(hidden=5, rows=3, lengths=((2, 4), (5, 3))),
    "inference": Inference("lstm", layers=2, hidden=5, rows=3, steps=4),
    "sampling": Sampling("lstm", layers=2, hidden=5, rows=1, steps=6),
}


def outputs(job):
    step = job.build()
    return np.array([np.asarray(step(index)) for index in (0, 1, 0, 0)])


def ours(name):
    return outputs(with_graphc.job(SMALL[name], "numpy"))


@pytest.mark.parametrize("name", [name for name, model in SMALL.items() if model.trains])
def test_every_weight_is_trained_from_its_shared_value(name):
    model = SMALL[name]
    weights, batches = model.data()
    step = with_graphc.compile_step(model, weights, batches[0], backend="numpy")
    params = [each for each in step.variables.values() if each.trainable]
    before = [each.value for each in params]
    assert sorted(np.sort(a, None).tobytes() for a in before) == sorted(
        np.sort(a, None).tobytes() for a in tree.leaves(weights)
    )
    assert step(*batches[0]) > step(*batches[0])
    assert not any(np.array_equal(each.value, old) for each, old in zip(params, before))


@pytest.mark.parametrize("name", ["rnn", "gru", "lstm", "lnlstm"])
def test_the_peers_cells_have_the_equations_of_the_stock_ones(name, monkeypatch):
    stock = ours(name)
    monkeypatch.setattr(with_graphc, "STOCK_CELLS", {})
    np.testing.assert_allclose(ours(name), stock, rtol=1e-5)


@pytest.mark.parametrize("name", ["gru", "lstm", "transformer", "cnn", "seq2seq", "sampling"])
def test_pytorch_built_ins_give_the_same_results(name, monkeypatch):
    torch = pytest.importorskip("torch")
    from benchmarks.engines import with_torch

    monkeypatch.setattr(torch, "set_flush_denormal", lambda on: None)  # it would outlast this test
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "")
    np.testing.assert_allclose(outputs(with_torch.job(SMALL[name])), ours(name), rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "gflop"),
    [
        ("lstm-small", 6 * 50 * 50 * ((64 + 128) * 512 + (128 + 128) * 512 + 128 * 65) / 1e9),
        ("inference", 2 * 50 * 50 * ((64 + 128) * 512 + (128 + 128) * 512 + 128 * 65) / 1e9),
        ("mlp", 128 * (4 * 784 * 256 + 6 * 256 * 256 + 6 * 256 * 10) / 1e9),
        ("transformer", 6 * 12 * 64 * (4 * (12 * 128 * 128 + 2 * 64 * 128) + 128 * 65) / 1e9),
        ("cnn", 32 * (4 * 32 * 32 * 27 * 32 + 6 * 16 * 16 * 288 * 64 + 6 * 4096 * 10) / 1e9),
    ],
)
def test_gflop(name, gflop):
    assert WORKLOADS[name].gflop() == pytest.approx(gflop)


@pytest.mark.parametrize("name", CORNERS)
def test_a_corner_gives_the_reference(name):
    result, expected = (outputs(with_graphc.job(CORNERS[name], backend)) for backend in ("numba", "numpy"))
    np.testing.assert_allclose(result, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


def test_a_step_for_profiling():
    step, batch = with_graphc.compiled("lstm-tiny", backend="numpy")
    assert step(*batch) == pytest.approx(np.log(65), rel=0.05)


def test_the_report_sets_graphc_against_the_fastest_peer():
    bursts = {"graphc": [1, 2, 1], "torch": [9, 9], "torch-1": [4, 6, 2], "jax": [5, 7, 3]}
    results = {name: Result([], cold=len(name), bursts=[ms / 1e3 for ms in each]) for name, each in bursts.items()}
    row = report.speed_row(suite.Outcome("mlp", results, ceiling=310), ["graphc", "PyTorch", "JAX"])
    assert list(row.values()) == ["mlp", "0.155", "1.00", "4.00", "5.00", "torch-1", "3.00x (2.00 to 4.00)", "50%"]


def test_the_command_goes_on_after_a_workload_fails(monkeypatch):
    monkeypatch.setitem(WORKLOADS, "broken", MLP((0, 3), rows=2))
    monkeypatch.setattr(suite, "ceiling", lambda model, cores: 100)
    result = CliRunner().invoke(app, ["broken", "trivial", "--engines=graphc", "--backend=numpy", "--rounds=1"])
    assert result.exit_code == 1
    assert "error: broken: graphc failed" in result.output
    assert result.output.count("| trivial ") == 2


@pytest.mark.parametrize("arguments", [["lstm-huge"], ["--engines", "graphc,theano"]])
def test_unknown_names_are_refused(arguments):
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 2
    assert "choose from" in result.output
