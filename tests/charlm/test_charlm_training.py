"""Training runs of the char-LM: what they learn, what they write, and how they go on."""

import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing

import numpy as np
import pytest

import graphc as gx
from charlm_helpers import NUMPY, STEPS_PER_EPOCH, TEXT, TINY, bits, history, rows, train, write
from graphc import charlm
from graphc.charlm import metrics, run
from graphc.charlm.alphabet import Alphabet
from graphc.charlm.corpus import Corpus
from graphc.charlm.evaluation import Scorer

OWN_CELL = """
import numpy as np
import graphc as gx

class Leaky:
    def __init__(self, inputs, hidden):
        self.layer = gx.nn.Linear(inputs + hidden, hidden)
        self.start = gx.param(np.zeros(hidden))

    def initial(self, batch):
        return {"h": gx.broadcast_to(self.start, (batch, *self.start.shape))}

    def __call__(self, carry, x):
        h = 0.5 * carry["h"] + gx.tanh(self.layer(gx.concat([carry["h"], x], axis=-1)))
        return {"h": h}, h
"""


def plain_losses(model, tokens):
    """The loss at each place of (time, batch) tokens, from one unbroken pass."""
    _, logits = model(model.initial(tokens.shape[1]), gx.asarray(tokens[:-1], "int32"))
    losses = gx.losses.cross_entropy(logits, gx.asarray(tokens[1:], "int32"), reduction="none")
    return gx.compile([], losses, backend="numpy")()


def test_it_learns_logs_and_resumes_bit_for_bit(tmp_path, backend):
    options = {"engine": charlm.Engine(backend), "dropout": 0.1, "lr_decay": 0.9}
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    model = train(whole, epochs=6, **options)
    logged = rows(whole)
    assert [row["step"] for row in logged] == list(range(1, 6 * STEPS_PER_EPOCH + 1))
    assert [row["step"] for row in logged if "val_loss" in row] == [22, 44, 66, 88, 110, 132]
    assert all(row["grad_norm"] > 0 and row["chars_per_second"] > 0 for row in logged)
    assert logged[0]["train_loss"] > 2.5 > 0.3 > logged[-1]["val_loss"]
    assert charlm.sample(model, TEXT[:45], 40, temperature=0, engine=options["engine"]) == TEXT[45:85]

    train(broken, steps=30, **options)
    assert "val_loss" in rows(broken)[-1]
    charlm.train([], broken, resume=True, epochs=6, engine=options["engine"], quiet=True)
    assert history(broken) == history(whole)
    assert bits(broken) == bits(whole)


def test_state_is_carried_between_windows_and_reset_for_each_epoch(tmp_path):
    model = train(tmp_path / "run", epochs=2, optimizer="sgd", lr=1e-30)
    corpus = Corpus(model.alphabet.look_up(TEXT), 4, 12, 0.05)
    streams = np.concatenate([corpus.window(0)[:1], *(corpus.window(i)[1:] for i in range(STEPS_PER_EPOCH))])
    expected = plain_losses(model, streams).reshape(STEPS_PER_EPOCH, -1).mean(axis=1)
    np.testing.assert_allclose([row["train_loss"] for row in rows(tmp_path / "run")], np.tile(expected, 2), 1e-6)


def test_a_new_model_starts_from_the_training_texts_frequencies(tmp_path):
    model = train(tmp_path / "run", "aaab" * 20 + "c" * 20, steps=1, lr=1e-30, val_fraction=0.2)
    np.testing.assert_allclose(np.exp(model.output.bias.value), np.array([61, 21, 1]) / 83, 1e-6)


def test_a_score_counts_every_character_once_and_has_no_dropout():
    model = charlm.Model(charlm.Settings(**TINY, layers=1, cell="rnn", dropout=0.5), Alphabet("abcde"))
    tokens = np.random.default_rng(0).integers(5, size=2602)
    parts = [plain_losses(model, part[:, None]) for part in (tokens[:1302], tokens[1301:])]
    scorer = Scorer(model, tokens, NUMPY)
    assert scorer() == scorer() == pytest.approx(np.concatenate(parts).mean(dtype=float), rel=1e-6)


@pytest.mark.parametrize("cell", ["gru", "rnn", "lnlstm"])
def test_each_cell_learns(tmp_path, cell):
    train(tmp_path / "run", epochs=2, cell=cell)
    assert rows(tmp_path / "run")[-1]["val_loss"] < 1


def test_each_optimizer_takes_its_own_path_and_resumes(tmp_path):
    choices = [{"optimizer": name} for name in gx.optim.BY_NAME]
    choices += [{"optimizer": name, "momentum": 0.5} for name in ("sgd", "momentum", "rmsprop")]
    choices += [{"optimizer": "sgd", "momentum": 0.5, "nesterov": True}, {"weight_decay": 0.1}, {"clip": 0.01}]
    paths = set()
    for i, choice in enumerate(choices):
        train(tmp_path / str(i), steps=2, layers=1, val_fraction=0, **choice)
        charlm.train([], tmp_path / str(i), resume=True, steps=4, engine=NUMPY, quiet=True)
        paths.add(tuple(history(tmp_path / str(i))))
    assert len(paths) == len(choices)


def test_the_rate_decays_after_the_given_epoch(tmp_path):
    rates = []
    for epochs in (2, 3, 4):
        train(tmp_path / "run", TEXT[:100], epochs=epochs, lr_decay=0.5, lr_decay_after=2, resume=epochs > 2)
        rates += np.frombuffer(bits(tmp_path / "run")["optimizer.lr"]).tolist()
    assert rates == [0.03, 0.015, 0.0075]


def test_the_best_checkpoint_outlasts_worse_ones_and_a_resume(tmp_path):
    out, noise = tmp_path / "run", "".join(np.random.default_rng(0).choice(list("abcdef"), 200))
    train(out, noise, epochs=12, val_fraction=0.25)
    train(out, noise, epochs=14, resume=True)
    losses = [row["val_loss"] for row in rows(out) if "val_loss" in row]
    held_out = [write(tmp_path / "end.txt", noise[150:])]
    assert min(losses) < min(losses[-2:])
    assert charlm.evaluate(charlm.load(out), held_out, engine=NUMPY)["loss"] == min(losses)
    assert charlm.evaluate(charlm.load(out, "last"), held_out, engine=NUMPY)["loss"] == losses[-1]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_a_stopped_process_resumes_to_the_same_bits(tmp_path, name):
    out, options = tmp_path / "run", [f"--{key}={value}" for key, value in TINY.items()]
    command = ["charlm", "train", write(tmp_path / "t.txt"), "--out", out, "--steps=100000", "--backend=numpy"]
    with subprocess.Popen([sys.executable, "-m", "graphc", *command, *options], stdout=subprocess.PIPE) as process:
        while process.poll() is None and not (out / run.BEST).exists():
            time.sleep(0.01)
        process.send_signal(getattr(signal, name))
        said = process.communicate()[0].decode()
    step = run.Checkpoint.find(out, "last").facts["step"]
    if name != "SIGKILL":
        assert process.returncode == 130
        assert f"saved at step {step}:" in said
        assert rows(out)[-1]["step"] == step
    with (out / run.METRICS).open("a") as file:
        file.write('{"step": 99999}\n{"ste')
    train(out, resume=True, steps=step + 5)
    train(tmp_path / "whole", steps=step + 5)
    assert history(out) == history(tmp_path / "whole")
    assert bits(out) == bits(tmp_path / "whole")


def test_a_run_is_replaced_only_when_asked_and_only_by_one_that_starts(tmp_path):
    out = tmp_path / "run"
    train(out, steps=3)
    before = {path: path.read_bytes() for path in out.iterdir()}
    for options, message in [
        ({}, "already holds a run"),
        ({"overwrite": True, "engine": charlm.Engine("none")}, "no backend"),
        ({"overwrite": True, "resume": True}, "contradict"),
        ({"resume": True, "hidden": 32}, "--hidden is 32, but the saved run has 16"),
        ({"resume": True, "content": TEXT[::-1]}, "text is not the one"),
    ]:
        with pytest.raises(gx.GraphcError, match=message):
            train(out, steps=5, **options)
    assert {path: path.read_bytes() for path in out.iterdir()} == before
    train(out, steps=2, overwrite=True, val_fraction=0)
    assert len(rows(out)) == 2
    assert not (out / run.BEST).exists()


@pytest.mark.skipif(sys.platform == "win32", reason="needs flock")
def test_two_trainings_cannot_share_a_directory(tmp_path):
    with closing(metrics.Log(tmp_path / "run" / run.METRICS)), pytest.raises(gx.GraphcError, match="another process"):
        train(tmp_path / "run", steps=1)


def test_a_diverging_run_stops_and_keeps_a_checkpoint(tmp_path):
    with pytest.warns(gx.SkippedStepWarning), pytest.raises(gx.DivergedError):
        train(tmp_path / "run", optimizer="sgd", lr=1e39)
    assert rows(tmp_path / "run")[-1]["train_loss"] is None
    assert all(np.isfinite(each.value).all() for each in charlm.load(tmp_path / "run").variables.values())


def test_fine_tuning_keeps_the_weights_and_adds_characters(tmp_path):
    old = train(tmp_path / "old", epochs=3)
    options = {"init_from": tmp_path / "old", "engine": NUMPY, "quiet": True, "steps": 1}
    files = [write(tmp_path / "new.txt", "床前" + TEXT)]
    new = charlm.train(files, tmp_path / "new", lr=1e-30, **options)
    assert new.alphabet.characters == old.alphabet.characters + "床前"
    np.testing.assert_array_equal(new.embedding.weight.value[:-2], old.embedding.weight.value)
    assert rows(tmp_path / "new")[0]["train_loss"] < 1
    charlm.train([], tmp_path / "new", resume=True, steps=2, engine=NUMPY, quiet=True)
    assert len(rows(tmp_path / "new")) == 2
    with pytest.raises(gx.GraphcError, match="--layers is 3"):
        charlm.train(files, tmp_path / "other", layers=3, **options)


def test_a_users_cell_trains_and_only_its_own_file_runs_unasked(tmp_path, backend):
    engine = charlm.Engine(backend)
    out, file = tmp_path / "run", write(tmp_path / "mine.py", OWN_CELL)
    model = train(out, epochs=3, cell=f"{file}:Leaky", engine=engine)
    loaded = charlm.load(out, "last")
    assert rows(out)[-1]["val_loss"] < 1
    assert loaded.cells[1].start.value.any()
    assert charlm.sample(loaded, length=30, engine=NUMPY) == charlm.sample(model, length=30, engine=NUMPY)
    charlm.write_page(loaded, out.with_suffix(".txt"), tmp_path / "cells.html", engine=engine)

    moved = shutil.copy(file, tmp_path / "moved.py")
    write(file, "raise SystemExit('this ran')")
    with pytest.raises(gx.GraphcError, match=r"has changed or moved.*--cell"):
        charlm.load(out)
    train(out, epochs=4, resume=True, cell=f"{moved}:Leaky")
    assert rows(out)[-1]["step"] == 4 * STEPS_PER_EPOCH


def test_a_fault_in_a_users_cell_gives_its_line(tmp_path):
    file = write(tmp_path / "mine.py", OWN_CELL.replace("gx.tanh", "gx.tahn"))
    with pytest.raises(gx.GraphcError, match=r"mine\.py, line 14.*tahn"):
        train(tmp_path / "run", cell=f"{file}:Leaky")


@pytest.mark.parametrize(("metadata", "message"), [({"charlm_format": 2}, "run format 2"), ({}, "not a checkpoint")])
def test_foreign_checkpoints_are_refused(tmp_path, metadata, message):
    gx.save(tmp_path / run.LAST, {}, metadata)
    with pytest.raises(gx.GraphcError, match=message):
        charlm.load(tmp_path)
