import pytest

from graphc.cli import main
from graphc.cli.bench import backends
from graphc.cli.bench.harness import Result
from graphc.runtime.backend import find

TINY = ["--layers", "1", "--batch", "2", "--length", "3", "--rounds", "1"]


def test_bench_prints_a_table_and_draws_a_plot_without_the_peers(tmp_path, capsys, monkeypatch):
    for peer in ("torch", "jax"):
        (tmp_path / f"{peer}.py").write_text("raise SystemExit('a peer was imported')")
    monkeypatch.syspath_prepend(tmp_path)
    assert main(["bench", "--hidden", "5", *TINY, "--plot", str(tmp_path / "plot.svg")]) == 0
    lines = capsys.readouterr().out.splitlines()
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("|")]
    assert cells[0][4] == "speed over numba"
    assert [row[:2] for row in cells[2:]] == [["5", "numpy"], ["5", "numba"]]
    assert lines[-1].startswith("numpy ")
    assert "numba" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nonesuch"], "there is no backend 'nonesuch'"),
        (["--hidden", "8,x"], "--hidden takes positive whole numbers"),
        (["--hidden", "0"], "--hidden takes positive whole numbers"),
        (["--precision", "int3"], "no backend here has the precision 'int3'"),
        (["--threads", "0"], "--threads"),
        (["--plot", "chart.doc"], "must end in one of"),
        (["--plot", "nowhere/chart.png"], "there is no folder nowhere"),
    ],
)
def test_bad_options_get_one_line_before_anything_is_timed(arguments, message, capsys):
    assert main(["bench", "numpy", *arguments]) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_backend_without_the_precision_runs_in_float32(monkeypatch):
    monkeypatch.setattr(find("numba"), "precisions", ("float32", "bfloat16"))
    assert backends.precisions(["numpy", "numba"], "bfloat16") == {"numpy": "float32", "numba": "bfloat16"}


@pytest.mark.parametrize(
    ("seconds", "sentence"),
    [
        ([2, 2, 2, 2], "gpu does not beat numba at any of these sizes."),
        ([2, 2, 0.5, 0.5], "gpu beats numba from hidden size 64 on."),
        ([0.5, 2, 2, 0.5], "gpu beats numba from hidden size 128 on."),
        ([0.5, 0.5, 2, 2], "gpu beats numba only at hidden size 16, 32."),
    ],
)
def test_crossover(seconds, sentence):
    measurements = {
        hidden: {"numba": Result([], 0, bursts=[1]), "gpu": Result([], 0, bursts=[each])}
        for hidden, each in zip([16, 32, 64, 128], seconds)
    }
    assert backends.crossover(measurements, "gpu", "numba") == sentence
