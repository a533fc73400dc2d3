"""No crash, damaged file or divergence costs the char-LM a run, and none passes in silence."""

import itertools
import json
import os
import shutil
import sys

import numpy as np
import pytest

import graphc as gx
from charlm_helpers import NUMPY, TEXT, bits, history, rows, train, write
from graphc import charlm
from graphc.charlm import metrics, run
from graphc.charlm.step import TrainingStep


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("finished") / "run"
    train(out, steps=4, layers=1)
    return out


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def contents(out):
    return {path.name: path.read_bytes() for path in out.iterdir()}


def resume(out, **options):
    return charlm.train([], out, resume=True, engine=NUMPY, quiet=True, **options)


def spoil(path, value=np.nan):
    checkpoint = run.Checkpoint.read(path)
    model = checkpoint.model()
    model.output.weight.value = np.full(model.output.weight.shape, value)
    run.save(path, model, checkpoint.facts, {})


@pytest.mark.parametrize("val_fraction", [0, 0.05])
def test_a_kill_at_any_moment_of_an_overwrite_leaves_one_run(out, tmp_path, monkeypatch, val_fraction):
    """A copy of the directory before and after each change to it is what a kill there would leave."""
    copies = []

    def copying(change):
        def call(*arguments, **options):
            copies.append(shutil.copytree(out, tmp_path / str(len(copies))))
            change(*arguments, **options)
            copies.append(shutil.copytree(out, tmp_path / str(len(copies))))

        return call

    before = contents(out)
    with monkeypatch.context() as patch:
        for owner, name in [(os, "replace"), (os, "rename"), (os, "unlink"), (os, "rmdir"), (metrics.Log, "flush")]:
            patch.setattr(owner, name, copying(getattr(owner, name)))
        train(out, steps=2, layers=1, overwrite=True, seed=1, val_fraction=val_fraction)
    steps = {0: 4, 1: 2}  # by seed
    whole = {0: [json.loads(line) for line in before[run.METRICS].splitlines()], 1: rows(out)}
    seeds = [charlm.load(copy, "last").settings.seed for copy in copies]
    assert seeds == sorted(seeds) and {*seeds} == {0, 1}
    for copy, seed in zip(copies, seeds):
        (in_place,) = {run.Checkpoint.read(path).settings.seed for path in copy.glob("*.safetensors")}
        assert rows(copy) in ([], whole[in_place])
        assert charlm.load(copy).settings.seed == seed
        assert seed or {name: (copy / name).read_bytes() for name in before} == before
        resume(copy)
        assert rows(copy) == whole[seed] and len(whole[seed]) == steps[seed]
        assert contents(copy) == (contents(out) if seed else before)


@pytest.mark.parametrize("fine_tune", [False, True])
def test_an_overwrite_that_fails_before_its_first_checkpoint_changes_nothing(out, monkeypatch, fine_tune):
    before, call = contents(out), TrainingStep.__call__
    monkeypatch.setattr(TrainingStep, "__call__", lambda step, done: call(step, done) if done < 3 else 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(out, steps=9, layers=1, overwrite=True, init_from=out if fine_tune else None)
    assert contents(out) == before


def test_a_run_can_be_fine_tuned_in_its_own_directory(out, finished, tmp_path):
    train(tmp_path / "apart", steps=2, layers=1, init_from=finished)
    train(out, steps=2, layers=1, init_from=out, overwrite=True)
    assert bits(out) == bits(tmp_path / "apart") and history(out) == history(tmp_path / "apart")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("steps", [1, 3, 100])
def test_a_diverging_run_replaces_no_checkpoint(out, tmp_path, steps):
    options = {"optimizer": "sgd", "lr": 1e39, "steps": steps, "checkpoint_every": 1, "val_fraction": 0, "layers": 1}
    before = contents(out)
    with pytest.raises(gx.DivergedError, match="keeps its earlier run"):
        train(out, overwrite=True, **options)
    assert contents(out) == before
    with pytest.raises(gx.DivergedError, match="keeps the checkpoint of step 0"):
        train(tmp_path / "new", **options)
    assert charlm.load(tmp_path / "new").is_finite()


DAMAGES = {
    "empty": lambda path: path.write_bytes(b""),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-10]),
    "foreign": lambda path: gx.save(path, {}),
    "nan": spoil,
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_best_checkpoint_does_not_block_a_resume(out, tmp_path, damage):
    DAMAGES[damage](out / run.BEST)
    with pytest.raises(gx.GraphcError, match=r"best\.safetensors.*last\.safetensors is intact.*--checkpoint last"):
        charlm.load(out)
    with pytest.warns(UserWarning, match=r"best\.safetensors.*resumes without it"):
        resume(out, steps=6)
    train(tmp_path / "whole", steps=6, layers=1)
    assert bits(out) == bits(tmp_path / "whole")
    assert run.Checkpoint.find(out, "best").facts["step"] == 6


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_last_checkpoint_points_to_the_best(out, damage):
    DAMAGES[damage](out / run.LAST)
    with pytest.raises(gx.GraphcError, match=r"last\.safetensors.*best\.safetensors is intact.*--init-from"):
        resume(out)
    DAMAGES[damage](out / run.BEST)
    with pytest.raises(gx.GraphcError, match="no other usable checkpoint"):
        resume(out)


def test_a_copy_of_the_best_checkpoint_cannot_be_resumed(out):
    shutil.copy(out / run.BEST, out / run.LAST)
    with pytest.raises(gx.GraphcError, match="not the state of a run: --init-from"):
        resume(out)


@pytest.mark.filterwarnings("ignore:.*is damaged")
@pytest.mark.parametrize(
    ("damage", "kept"),
    [
        (lambda lines: [], []),
        (lambda lines: [*lines[:2], lines[2][:9]], [1, 2]),
        (lambda lines: [lines[0], b"\xff\0\0\n[]\n", b'{"step": 2, "train_loss": "x"}\n', *lines[2:]], [1, 3, 4]),
        (lambda lines: [*lines[1:], b'{"step": 5}\n'], [2, 3, 4]),
        (lambda lines: [line.replace(b"\n", b"\r\n") for line in lines], [1, 2, 3, 4]),
    ],
)
def test_damaged_metrics_lose_only_their_damaged_lines(out, damage, kept):
    path = out / run.METRICS
    path.write_bytes(b"".join(damage(path.read_bytes().splitlines(keepends=True))))
    resume(out, steps=6)
    assert [row["step"] for row in rows(out)] == [*kept, 5, 6]


def test_a_plot_skips_damaged_lines_and_says_so(out):
    write(out / run.METRICS, "rubbish\n" + (out / run.METRICS).read_text())
    with pytest.warns(UserWarning, match="skipped 1 of its lines, the first of which is line 1"):
        assert charlm.plot(out).exists()


def uses(model, folder, engine):
    """A call for each way to run a model."""
    file = write(folder / "text.txt", TEXT[:40])
    yield lambda: charlm.evaluate(model, [file], engine=engine)
    yield lambda: charlm.write_page(model, file, folder / "page.html", engine=engine)
    for temperature, top_k in itertools.product([0, 0.8], [None, 1, 3]):
        yield lambda options=(temperature, top_k): charlm.sample(model, "the", 5, *options, engine=engine)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_weights_that_are_not_finite_are_an_error(out, value):
    model = charlm.load(out)
    weights = model.embedding.weight.value.copy()
    weights[-1, 0] = value
    model.embedding.weight.value = weights
    for use in uses(model, out, NUMPY):
        with pytest.raises(gx.GraphcError, match="weights hold NaN or inf"):
            use()


@pytest.mark.parametrize("name", ["numpy", "numba"])
def test_finite_weights_that_predict_nan_are_an_error(out, monkeypatch, name):
    model = charlm.load(out)
    monkeypatch.setattr(gx.nn.LSTMCell, "_exposed", lambda self, c: gx.log(-1 - c * c))
    for use in itertools.islice(uses(model, out, charlm.Engine(name)), 2 if name == "numba" else 0, 6):
        with pytest.raises(gx.GraphcError, match=r"NaN.*diverged"):
            use()


def test_a_bias_of_minus_inf_rules_a_character_out(out):
    model = charlm.load(out)
    model.output.bias.value = np.where(np.arange(len(model.alphabet)) == 1, 0, -np.inf)
    assert charlm.sample(model, length=4, engine=NUMPY) == "hhhh"


def test_the_callers_random_state_is_left_alone(out, tmp_path):
    def draws(between):
        gx.seed(3)
        earlier = gx.compile([], gx.random.uniform(), backend="numpy")
        first = earlier()
        between()
        return [first, earlier(), gx.random.generator().random(), gx.random.uniform().eval()]

    def everything():
        for use in uses(charlm.load(out), out, NUMPY):
            use()
        train(tmp_path / "tuned", steps=1, layers=1, init_from=out, dropout=0.5)
        resume(tmp_path / "tuned", steps=2)

    assert draws(everything) == draws(lambda: None)


@pytest.mark.parametrize(
    ("package", "compress"), [("mpi4py", None), ("threadpoolctl", None), ("ml_dtypes", "bfloat16")]
)
def test_parallel_training_names_the_package_that_it_lacks(tmp_path, monkeypatch, package, compress):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(gx.GraphcError, match=rf"{package}.*`mpi` extra"):
        train(tmp_path / "run", parallel=gx.parallel.Exchange(compress=compress))
