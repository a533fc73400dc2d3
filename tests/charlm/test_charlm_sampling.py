"""Samples follow the model's distribution."""

import numpy as np
import pytest

from charlm_helpers import NUMPY
from graphc import charlm
from graphc.charlm.alphabet import Alphabet

ODDS = np.array([1, 4, 2, 3])


@pytest.fixture
def model():
    """Whatever it has read, it predicts ODDS."""
    model = charlm.Model(charlm.Settings(cell="rnn", layers=1, hidden=2, embed=2), Alphabet("abcd"))
    model.output.weight.value = np.zeros((2, 4))
    model.output.bias.value = np.log(ODDS)
    return model


@pytest.mark.parametrize(
    ("temperature", "top_k", "odds"),
    [(1, None, ODDS), (0.5, 99, ODDS**2), (1, 2, [0, 4, 0, 3]), (0, None, [0, 1, 0, 0]), (1e-300, 3, [0, 1, 0, 0])],
)
def test_temperature_and_top_k_shape_the_frequencies(model, temperature, top_k, odds):
    written = charlm.sample(model, length=1500, temperature=temperature, top_k=top_k, engine=NUMPY)
    shares = np.array([written.count(character) for character in "abcd"]) / 1500
    np.testing.assert_allclose(shares, np.divide(odds, np.sum(odds)), atol=0.04)
    assert np.array_equal(shares > 0, np.array(odds) > 0)


def test_the_seed_alone_decides_the_text(model, backend):
    texts = [charlm.sample(model, "a", 40, top_k=3, seed=seed, engine=charlm.Engine(backend)) for seed in (1, 2)]
    assert texts[0] == charlm.sample(model, "a", 40, top_k=3, seed=1, engine=NUMPY) != texts[1]


def test_an_unknown_prompt_and_no_length(model):
    with pytest.warns(UserWarning, match="U\\+5E8A"):
        assert len(charlm.sample(model, "床", 5, engine=NUMPY)) == 5
    assert charlm.sample(model, "a", 0, engine=NUMPY) == ""
