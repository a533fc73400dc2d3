import json
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

import graphc as gx
from toolkit_support import noise


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def test_values_and_metadata_come_back(tmp_path):
    values = {"w": noise(2, 3), "steps": np.int64(2**40), "flags": np.array([True, False]), "none": np.zeros((0, 2))}
    metadata = {"text": "床前", "digits": "12", "nested": {"sizes": [1, 2]}, "graphc.format": "mine"}
    path = tmp_path / "new" / "model.safetensors"
    gx.save(path, {name: gx.state(value) for name, value in values.items()}, metadata | {"loss": np.float32(0.5)})
    variables = {name: gx.state(np.zeros_like(value)) for name, value in values.items()}
    assert gx.load(path, variables) == gx.load(path, {}, strict=False) == metadata | {"loss": 0.5}
    for name, value in values.items():
        assert np.array_equal(variables[name].value, value)
    assert np.array_equal(safetensors.numpy.load_file(path)["w"], values["w"])
    assert list(path.parent.iterdir()) == [path]


def test_a_resumed_run_equals_an_unbroken_one(backend, path):
    def build():
        gx.seed(1)
        model, x = gx.nn.Sequential(gx.nn.Linear(3, 4), gx.nn.BatchNorm(4), gx.nn.Dropout()), gx.input("x", (8, 3))
        loss = gx.mean((model(x, training=True) - 1) ** 2)
        return gx.compile([x], loss, gx.optim.Adam(gx.optim.cosine_decay(0.1, 9)).minimize(loss), backend=backend)

    batches, unbroken, resumed = noise(6, 8, 3), build(), build()
    for x in batches[:3]:
        unbroken(x)
    gx.save(path, unbroken.variables)
    gx.load(path, resumed.variables)
    assert [resumed(x) for x in batches[3:]] == [unbroken(x) for x in batches[3:]]


@pytest.mark.parametrize(
    ("others", "strict", "message"),
    [
        ({}, True, "also has 'b'"),
        ({"b": [0.0, 0.0], "c": 0.0}, True, "lacks 'c'"),
        ({"b": [0.0]}, False, r"'b'.*shape \(2,\).*\(1,\)"),
        ({"b": [0, 0]}, False, "'b'.*float32"),
    ],
)
def test_a_mismatch_changes_nothing(path, others, strict, message):
    gx.save(path, {"a": gx.param(1.0), "b": gx.param([2.0, 3.0])})
    a = gx.param(0.0)
    with pytest.raises(gx.GraphcError, match=message):
        gx.load(path, {"a": a} | {name: gx.state(value) for name, value in others.items()}, strict)
    assert a.value == 0


def test_a_lenient_load_takes_what_matches_but_needs_something(path):
    safetensors.numpy.save_file({"a": np.ones(1, "float16"), "b": np.ones(1)}, path, {"format": "pt"})
    a, c = gx.param([0.0]), gx.param([0.0])
    assert gx.load(path, {"a": a, "c": c}, strict=False) == {"format": "pt"}
    assert (a.value, c.value) == (1, 0)
    with pytest.raises(gx.GraphcError, match="does not match"):
        gx.load(path, {"c": c}, strict=False)


def test_bad_files_are_named(path):
    variables = {"a": gx.param([1.0, 2.0])}
    for place, cause in ((path, "No such file"), (path.parent, "cannot load")):
        with pytest.raises(gx.GraphcError, match=cause):
            gx.load(place, variables)
    gx.save(path, variables)
    header = json.dumps({"a": {"dtype": "F8_E4M3", "shape": [2], "data_offsets": [0, 2]}}).encode()
    exotic = len(header).to_bytes(8, "little") + header + bytes(2)
    for content in (b"", path.read_bytes()[:-1], pickle.dumps({"a": [1, 2]}), exotic):
        path.write_bytes(content)
        with pytest.raises(gx.GraphcError, match=r"model\.safetensors is damaged"):
            gx.load(path, variables)
    safetensors.numpy.save_file({"a": np.ones(2)}, path, {"graphc.format": "2"})
    with pytest.raises(gx.GraphcError, match="version 2"):
        gx.load(path, variables)


def test_bad_arguments_leave_no_file(path):
    for variables, metadata in ((gx.nn.Linear(1, 1), None), ({"a": np.ones(2)}, None), ({}, {"a": object()})):
        with pytest.raises(gx.GraphcError):
            gx.save(path, variables, metadata)
    assert not any(path.parent.iterdir())


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX limits")
@pytest.mark.parametrize("killed", [False, True])
def test_a_write_that_stops_halfway_keeps_the_old_file(path, killed):
    gx.save(path, {"a": gx.param(1.0)})
    before = path.read_bytes()
    script = f"""
import resource, signal, sys, numpy, graphc as gx
signal.signal(signal.SIGXFSZ, signal.{"SIG_DFL" if killed else "SIG_IGN"})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
gx.save(sys.argv[1], {{"a": gx.param(numpy.ones(100_000))}})
"""
    result = subprocess.run([sys.executable, "-B", "-c", script, path], capture_output=True, text=True)
    assert path.read_bytes() == before
    if killed:
        assert result.returncode < 0
    else:
        assert "GraphcError: cannot save" in result.stderr and list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX links and modes")
def test_saving_keeps_links_and_permissions(path):
    path.touch(0o600)
    (link := path.with_name("latest")).symlink_to(path)
    gx.save(link, {"a": gx.param(1.0)})
    assert link.is_symlink() and path.stat().st_size and path.stat().st_mode & 0o777 == 0o600


def test_a_save_clears_away_what_old_killed_saves_left(tmp_path):
    old, recent, other = (tmp_path / f".{name}.partial" for name in ("w[1].0123abcd", "w[1].89abcdef", "w1.0123abcd"))
    for leftover in (old, recent, other):
        leftover.touch()
    for leftover in (old, other):
        os.utime(leftover, (0, 0))
    gx.save(tmp_path / "w[1]", {"w": gx.param(1.0)})
    assert set(tmp_path.iterdir()) == {tmp_path / "w[1]", recent, other}
