"""The backend of docs/backends.md, built and installed as a package of its own."""

import re
import subprocess
import sys

import numpy as np
import pytest

import graphc as gx


@pytest.fixture(scope="module")
def installed(request, tmp_path_factory):
    page = (request.config.rootpath / "docs" / "backends.md").read_text(encoding="utf-8")
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL))
    project, target = tmp_path_factory.mktemp("project"), tmp_path_factory.mktemp("site")
    (project / "graphc_wide.py").write_text(blocks["python"])
    (project / "pyproject.toml").write_text(blocks["toml"])
    options = "--no-index --no-deps --no-build-isolation --no-cache-dir --disable-pip-version-check --target"
    subprocess.run([sys.executable, "-m", "pip", "install", *options.split(), target, project], check=True)
    return target


@pytest.fixture(autouse=True)
def on_the_path(installed, monkeypatch):
    monkeypatch.syspath_prepend(installed)
    yield
    sys.modules.pop("graphc_wide", None)


def test_it_is_listed_and_loaded_only_when_asked_for():
    x = gx.input("x", (1, 2))
    with pytest.raises(gx.GraphcError, match=r"no backend 'wider'.*numpy, wide"):
        gx.compile([x], x, backend="wider")
    assert "graphc_wide" not in sys.modules
    product = x @ gx.constant([[4097.0], [-4096.0]])  # 4097² - 4096 × 4098, and float32 cannot hold 4097²
    assert gx.compile([x], product, backend="wide")([[4097, 4098]]) == 1
    assert "graphc_wide" in sys.modules
    with pytest.raises(gx.GraphcError, match="the wide backend has no precision"):
        gx.compile([x], x, backend="wide", precision="bfloat16")


def test_it_takes_turns_with_a_built_in_backend_in_training(backend):
    def train(*names):
        gx.seed(0)
        xs, cell = gx.input("xs", ("time", "batch", 3)), gx.nn.GRUCell(3, 4)
        loss = gx.square(gx.scan(cell, cell.initial(xs.shape[1]), xs)[0] - 0.5).mean()
        updates = gx.optim.Adam(0.05).minimize(loss)
        steps = [gx.compile([xs], loss, updates, backend=name) for name in names]
        return [steps[time % len(steps)](np.ones((time + 1, 2, 3))) for time in range(8)]

    np.testing.assert_allclose(train("wide", backend), train("numpy"), rtol=1e-4)


def test_it_swaps_variables_and_commits_nothing_on_an_error():
    a, b, i = gx.state([1.0]), gx.state([2.0]), gx.input("i", (), "int32")
    step = gx.compile([i], a[i], {a: b, b: a}, backend="wide")
    assert (step(0), a.value, b.value) == (1, 2, 1)
    with pytest.raises(gx.OutOfRangeError):
        step(1)
    assert (a.value, b.value) == (2, 1)
