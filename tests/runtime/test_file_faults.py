"""What other processes, crashes and full disks do to the compile cache and to checkpoints."""

import ast
import os
import shutil
import time

import numpy as np
import pytest

import fault_cases as cases
import graphc as gx


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """A cache that three processes filled at once, and what each of them computed."""
    cache = tmp_path_factory.mktemp("filled") / "cache"
    processes = [cases.start(cases.train, GRAPHC_CACHE_DIR=cache) for _ in range(3)]
    return cache, [cases.finish(process) for process in processes]


@pytest.fixture
def cache(filled, tmp_path):
    return shutil.copytree(filled[0], tmp_path / "cache")


def entries(cache):
    """Each file's identity, which changes when it is written anew."""
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in cache.rglob("*") if path.is_file()}


def test_processes_that_fill_one_cache_agree_and_leave_it_sound(filled, cache):
    reference = cases.training_step("numpy")
    expected = [reference(np.ones((5, 3, 4))) for _ in range(3)]
    np.testing.assert_allclose(ast.literal_eval(filled[1][0]), expected, rtol=1e-5)
    before = entries(cache)
    assert {*filled[1], cases.run(cases.train, GRAPHC_CACHE_DIR=cache)} == {filled[1][0]}
    assert {path.suffix for path in before} == {".bin"}
    assert entries(cache) == before


def _truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def _flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def _swap_in_another(path):
    path.write_bytes(by_size(path.parent)[-1].read_bytes())


def _make_a_pipe(path):
    path.unlink()
    os.mkfifo(path)


def by_size(cache):
    return sorted(entries(cache), key=lambda path: path.stat().st_size)


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(_truncate, id="truncated"),
        pytest.param(lambda path: path.write_bytes(b""), id="empty"),
        pytest.param(lambda path: path.write_bytes(np.random.default_rng(0).bytes(5000)), id="garbage"),
        pytest.param(_flip_a_bit, id="one-bit"),
        pytest.param(_swap_in_another, id="another-entry"),
        pytest.param(_make_a_pipe, id="pipe"),
        pytest.param(lambda path: path.chmod(0o666), id="world-writable"),
    ],
)
def test_a_bad_entry_is_a_miss_and_is_replaced(filled, cache, damage):
    path = by_size(cache)[0]
    sound = path.read_bytes()
    damage(path)
    assert cases.run(cases.train, GRAPHC_CACHE_DIR=cache) == filled[1][0]
    assert path.is_file() and path.read_bytes() == sound
    assert not path.stat().st_mode & 0o077


def test_a_read_only_cache_serves_what_it_has_and_misses_the_rest(filled, cache):
    by_size(cache)[0].unlink()
    before = entries(cache)
    for path in [*before, cache]:
        path.chmod(0o500)
    try:
        assert cases.run(cases.train, GRAPHC_CACHE_DIR=cache) == filled[1][0]
    finally:
        cache.chmod(0o700)
    assert entries(cache).items() >= before.items()  # root can still add to it


def test_a_full_disk_leaves_nothing_in_the_cache(filled, cache):
    by_size(cache)[0].unlink()
    before = entries(cache)
    assert cases.run(cases.train_on_a_full_disk, GRAPHC_CACHE_DIR=cache, PYTHONDONTWRITEBYTECODE=1) == filled[1][0]
    assert entries(cache) == before


def test_a_checkpoint_cut_off_anywhere_is_refused_and_changes_nothing(tmp_path):
    path, variables = tmp_path / "model.safetensors", {"a": gx.param([1.0, 2.0]), "b": gx.state([3, 4])}
    gx.save(path, variables, {"step": 7})
    content = path.read_bytes()
    for each in variables.values():
        each.value = [0, 0]
    for length in range(len(content)):
        path.write_bytes(content[:length])
        with pytest.raises(gx.GraphcError, match="is damaged"):
            gx.load(path, variables)
    assert not any(each.value.any() for each in variables.values())


@pytest.mark.parametrize("delay", [0.002, 0.011, 0.037])
def test_a_kill_while_saving_leaves_a_whole_checkpoint(tmp_path, delay):
    path = tmp_path / "model.safetensors"
    with cases.start(cases.save_for_ever, path) as process:
        first = process.stdout.readline()
        time.sleep(delay)
        process.kill()
    assert first == "saved\n"
    step, counters = cases.counting_step("numpy", 500_000)
    assert gx.load(path, step.variables)["steps"] == cases.steps_taken(counters)
