"""Runs that an earlier release stored still give what that release gave."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest

from charlm_helpers import NUMPY
from graphc import charlm

FOLDER = Path(__file__).parents[1] / "released" / "charlm"
MAKE = runpy.run_path(str(FOLDER / "make.py"))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", MAKE["RUNS"])
def test_a_stored_run_samples_scores_fine_tunes_and_resumes(tmp_path, name):
    found = MAKE["use"](FOLDER / name, FOLDER / "text.txt", tmp_path)
    expected = json.loads((FOLDER / f"{name}.json").read_text())
    assert found.pop("samples") == expected.pop("samples")
    for key, values in expected.items():
        np.testing.assert_allclose(found[key], values, rtol=1e-5, err_msg=key)


@pytest.mark.parametrize(("name", "settings"), MAKE["RUNS"].items())
def test_a_seed_gives_the_run_that_it_gave(tmp_path, name, settings):
    charlm.train([FOLDER / "text.txt"], tmp_path, engine=NUMPY, quiet=True, **settings)
    np.testing.assert_allclose(MAKE["losses"](tmp_path), MAKE["losses"](FOLDER / name), rtol=1e-5)
