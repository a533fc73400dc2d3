"""`graphc charlm`, as a user types it."""

import json
import math
import shlex
import subprocess
import sys

import numpy as np
import pytest

from charlm_helpers import TEXT, rows, train, write
from graphc import cli
from graphc.charlm import plotting, run


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("charlm")
    train(home / "run", epochs=3)
    write(home / "empty.txt", "")
    write(home / "short.txt", "t")
    (home / "latin.txt").write_bytes("the\nfoxé".encode("cp1252"))
    (home / "damaged").mkdir()
    (home / "damaged" / run.LAST).write_bytes((home / "run" / run.LAST).read_bytes()[:-10])
    return home


@pytest.fixture
def command(home, monkeypatch, capsys):
    def call(line):
        words = shlex.split(line)
        backend = [] if words[0] == "plot" else ["--backend=numpy"]
        return cli.main(["charlm", words[0], *backend, *words[1:]]), *capsys.readouterr()

    monkeypatch.chdir(home)
    return call


def test_training_needs_no_file_and_resuming_no_options(command, home):
    status, out, _ = command("train --out own --steps 2 --hidden 8 --layers 1 --batch 2 --val-fraction 0.001")
    assert status == 0
    assert "chars/s  validation loss" in out
    assert len(out.split("\n\n", 1)[1]) == 501
    assert command("train --out own --resume --steps 3")[0] == 0
    assert "already at step 3" in command("train --out own --resume")[1]
    assert [row["step"] for row in rows(home / "own")] == [1, 2, 3]
    assert "--hidden is 128" in command("train --out own --resume --hidden 128")[2]


def test_a_small_file_trains_on_a_smaller_batch_under_a_bar(command, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", "1")
    status, out, _ = command("train run.txt --out small --hidden 8 --layers 1 --steps 2")
    assert status == 0
    assert "so the batch is 21" in out
    assert "━" in out


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (TEXT[:55], "--cell lstm"),
        (TEXT[:105], "--cell gru"),
        (TEXT[:200], "--cell lnlstm --batch 1 --length 7 --dropout 0.5"),
        ("aaaaaa", "--cell rnn --batch 1 --length 2"),
        ("ab", "--length 1 --val-fraction 0"),
    ],
    ids=["55", "105", "one-stream", "one-character", "two-characters"],
)
def test_every_command_takes_a_tiny_run(command, tmp_path, monkeypatch, content, options):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "t.txt", content)
    first = f"train t.txt --out r --hidden 2 --layers 1 --epochs 1 {options}"
    for line in [first, "train --out r --resume --epochs 2", "eval r t.txt", "sample r --length 5", "cells r t.txt"]:
        assert command(line)[::2] == (0, ""), line
    assert command("plot r")[::2] == (0, "")


def test_a_picture_format_whose_program_is_missing(command, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert command("plot run -o plot.pgf")[2].startswith("error: cannot draw plot.pgf")


def test_sample(command):
    assert command("sample run --prompt 'the \"quick\" b' --length 8 --temperature 0") == (0, TEXT[:21] + "\n", "")
    status, out, error = command("sample run --prompt é --length 9 --top-k 2")
    assert (status, len(out)) == (0, 11)
    assert error.startswith("warning: the prompt") and "U+00E9" in error


def test_eval(command):
    score = json.loads(command("eval run run.txt --json")[1])
    assert score["loss"] < 0.5
    assert score["characters"] == len(TEXT) - 1
    assert 2 ** score["bits_per_character"] == pytest.approx(score["perplexity"]) == math.exp(score["loss"])
    assert f"loss {score['loss']:.4f} nats" in command("eval run run.txt")[1]
    assert json.loads(command("eval run latin.txt --encoding cp1252 --json")[1])["unknown"] == {"é": 1}


def test_plot_and_cells(command, home):
    with (home / "run" / run.METRICS).open("a") as file:
        file.write('{"step": 6')
    assert command("plot run")[0] == command("cells run run.txt -o page.html")[0] == 0
    assert (home / "run" / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert "forget" in (home / "page.html").read_text("utf-8")


def test_the_plot_draws_each_series():
    losses, norms = plotting.figure(*np.array([[1, 2], [3, 4], [np.nan, 5], [6, 7]])).axes
    assert [line.get_xydata().tolist() for line in losses.lines[1:]] == [[[1, 3], [2, 4]], [[2, 5]]]
    assert norms.lines[1].get_ydata().tolist() == [6, 7]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train missing.txt --out new", "missing.txt: No such file"),
        ("train empty.txt --out new", "empty.txt is empty"),
        ("train short.txt --out new", "need at least 54"),
        ("train latin.txt --out new", "line 2"),
        ("train run --out new", "run: "),
        ("train run.txt", "--out"),
        ("train run.txt --out run.txt", "is a file"),
        ("train run.txt --out run", "already holds a run"),
        ("train run.txt --out new --resume", "no last.safetensors in new"),
        *(
            (f"train run.txt --out new {options}", options.split()[0])
            for options in [
                *("--hidden 0", "--batch many", "--lr nan", "--lr -1", "--dropout 1", "--val-fraction 1", "--seed -1"),
                *("--steps 0", "--threads 0", "--clip -1", "--lr-decay 2", "--optimizer best", "--momentum 0.9"),
                *(f"--{name} 9000000000000000000" for name in ("hidden", "embed", "layers", "length")),
                *(f"--{name} {2**63}" for name in ("batch", "seed", "threads", "epochs", "steps", "checkpoint-every")),
                *("--hidden 1000000", "--layers 100000", "--lr inf", "--clip nan", "--val-fraction 0.999999999999"),
                *("--cell lstn", "--cell missing.py:Cell", "--colour red"),
            ]
        ),
        ("train run.txt --out new --backend fortran", "no backend 'fortran'"),
        ("train run.txt --out new --precision int3", "no precision 'int3'"),
        ("sample missing", "no best.safetensors or last.safetensors in missing"),
        ("sample damaged", "is damaged"),
        ("sample run --temperature -1", "--temperature"),
        ("sample run --top-k 0", "--top-k"),
        (f"sample run --top-k {2**63}", "--top-k must be below"),
        ("sample run --length 9000000000000000000", "GiB of memory"),
        ("sample run --checkpoint first", "--checkpoint"),
        ("sample run --cell gru", "--cell is gru"),
        ("eval run short.txt", "too short"),
        ("plot missing", "No such file"),
        ("plot run -o run.txt", "picture format"),
        ("cells run run.txt -o run.txt", "its own text"),
        ("cells run run.txt -o run/last.safetensors", "a run's file"),
        ("cells run run.txt --start 99999", "--start 99999"),
    ],
)
def test_a_mistake_gets_one_line(command, home, line, message):
    status, _, error = command(line)
    assert status in (1, 2)
    assert error.startswith("error: ") and error.count("\n") == 1
    assert message in error
    assert not (home / "new").exists()


@pytest.mark.parametrize("name", ["hidden", "layers", "batch", "length", "rounds"])
def test_a_benchmark_of_an_absurd_size_is_refused_before_it_starts(capsys, name):
    assert cli.main(["bench", "numpy", f"--{name}", "9000000000000000000"]) in (1, 2)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and f"--{name}" in line


def test_help_loads_no_heavy_library():
    code = (
        "import sys, graphc.cli; graphc.cli.main(['charlm']); print({'numba', 'rich', 'matplotlib'} & {*sys.modules})"
    )
    out = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "sample" in out
    assert out.endswith("set()\n")
