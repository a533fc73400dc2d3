"""The GPU's benchmarks, with the emulator for the GPU and PyTorch on the CPU. No time here means anything."""

import dataclasses

import numpy as np
import pytest
from typer.testing import CliRunner

from benchmarks import gpu as command
from benchmarks.models import CharLM
from graphc.cli import main

INSTALL = """
from emulator import Emulator
from graphc_backends.cupy import discovery
discovery.device = lambda device=Emulator(): device
"""


@pytest.fixture
def emulated_children(emulate, tmp_path, monkeypatch):
    emulate()
    (tmp_path / "sitecustomize.py").write_text(INSTALL)
    monkeypatch.syspath_prepend(tmp_path)


def test_bench_sets_the_gpu_against_the_cpu(emulated_children, tmp_path, capsys):
    tiny = ["--hidden", "5", "--layers", "1", "--batch", "2", "--length", "3", "--rounds", "1"]
    assert main(["bench", "numba", "cupy", *tiny, "--precision", "tf32", "--plot", str(tmp_path / "plot.svg")]) == 0
    assert capsys.readouterr().out.splitlines()[-1].startswith("cupy (tf32) ")
    assert "cupy (tf32)" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize("cell", ["lstm", "gru", "lnlstm"])
def test_the_peer_trains_the_same_model(cell, emulate):
    pytest.importorskip("torch")
    from benchmarks.engines import with_torch_gpu

    emulate()
    model = CharLM(cell, layers=2, hidden=6, rows=2, steps=3, classes=5, embed=4)
    ours, theirs = command.job(model, "float32").build(), with_torch_gpu.job(model, "float32", False, "cpu").build()
    np.testing.assert_allclose([ours(0) for _ in range(4)], [np.asarray(theirs(0)) for _ in range(4)], rtol=1e-5)


def test_the_command_prints_its_table_last(emulated_children, monkeypatch):
    def engines(model, precision, all_of_them=command.engines):
        ours = all_of_them(model, precision)[0]
        return [ours, dataclasses.replace(ours, name="twin")]

    monkeypatch.setattr(command, "engines", engines)
    monkeypatch.setitem(command.MODELS, "gru", CharLM("gru", layers=1, hidden=6, rows=2, steps=3))
    result = CliRunner().invoke(command.app, ["gru", "--no-tests", "--no-cpu", "--rounds", "1"])
    head, _, row = result.stdout.splitlines()[-3:]
    assert result.exit_code == 0
    assert "twin ms" in head
    assert row.split()[1:4:2] == ["gru", "float32"]


def test_the_command_keeps_its_time_limit(emulate):
    emulate()
    result = CliRunner().invoke(command.app, ["--minutes", "0"])
    assert result.exit_code == 1
    assert result.stdout.count("out of time") == len(command.RUNS) + 2
