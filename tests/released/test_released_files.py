"""Files that graphc 0.1.0 wrote load whole, and training goes on as it did there."""

import json
import shutil

import pytest

import graphc as gx
from released.training import programs
from released.training.programs import BATCHES, HERE, SAVED_AFTER, X
from toolkit_support import assert_close

EXPECTED = json.loads((HERE / "expected.json").read_text())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", programs.OPTIMIZERS)
def test_a_step_resumes(name):
    _, step = programs.training_step(programs.OPTIMIZERS[name]())
    gx.load(HERE / f"{name}.safetensors", step.variables)
    assert_close([step(*batch) for batch in BATCHES[SAVED_AFTER:]], EXPECTED[name])


def test_a_model_loads():
    net = programs.model()
    assert gx.load(HERE / "model.safetensors", net.variables) == {"classes": ["no", "yes"]}
    assert_close(net(X[:3], training=False).eval().ravel(), EXPECTED["model"])


@pytest.mark.parametrize("name", ["fit", "fit_patience"])
@pytest.mark.parametrize("options", [{}, {"patience": 9}])
def test_fit_resumes(tmp_path, name, options):
    path = shutil.copy(HERE / f"{name}.safetensors", tmp_path)
    assert programs.fit(path, 3, **options).steps == 12
    history = programs.fit(path, 4, **options)
    assert_close(history.validation["loss"], EXPECTED[name])
    assert history.skipped == [0] * 4


def test_a_schedule_gives_way_to_a_declared_rate():
    optimizer = gx.optim.Adam(0.001, average=0.5)
    gx.load(HERE / "scheduled.safetensors", programs.training_step(optimizer)[1].variables)
    assert optimizer.lr == 0.001


def test_a_rate_that_may_have_been_assigned_comes_back_with_a_word():
    optimizer = gx.optim.Nadam(0.5, accumulate=3)
    with pytest.warns(UserWarning, match="learning rate, 0.1,"):
        gx.load(HERE / "accumulating.safetensors", programs.training_step(optimizer)[1].variables)
    assert optimizer.lr == 0.1


def test_numbered_names_are_not_guessed_at():
    with pytest.raises(gx.GraphcError, match="which is which"):
        gx.load(HERE / "scheduled.safetensors", gx.nn.Linear(2, 2).variables, strict=False)
