import itertools
import os
import sys

import pytest

import graphc as gx
from graphc.cli.bench import harness, table
from graphc.cli.bench.harness import Ratio, Result, Settings, compare, speedup
from graphc.cli.bench.process import Engine

BRIEF = Settings(rounds=3, burst=1e-3)
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and CPU affinity")


def descent(name, caches=False, **options):
    return Engine(name, "bench_engines:descent", {"name": name, **options}, caches)


def timed(*bursts):
    return Result([], 0, bursts=list(bursts))


@pytest.fixture(scope="module")
def race(tmp_path_factory):
    log = tmp_path_factory.mktemp("race") / "log"
    engines = [descent("a", caches=True, log=log, period=2), descent("b", log=log, period=2, megabytes=80)]
    return compare(engines, BRIEF), [line.split() for line in log.read_text().splitlines()]


def test_engines_take_turns_in_alternating_order(race):
    results, log = race
    turns = "".join(name for name, _ in itertools.groupby(line[0] for line in log))
    assert turns == "ababab"  # starts: a b, a again; rounds: a b, b a, a b
    assert [len(each.bursts) for each in results.values()] == [3, 3]
    assert results["b"].outputs == pytest.approx([1, 0.64, 0.64**2, 0.64**3])


def test_bursts_cover_each_shape_of_batch_equally_often(race):
    steps = [int(line[2]) for line in race[1] if line[:2] == ["b", "step"]]
    assert steps[:4] == [0, 1, 0, 0]
    assert steps[4:] == list(range(len(steps) - 4))
    assert len(steps) % 2 == 0


def test_each_start_is_a_new_process_and_only_a_restart_finds_the_cache(race):
    results, log = race
    starts = [line for line in log if line[1] == "start"]
    assert [(name, cache) for name, _, cache, _ in starts] == [("a", "cold"), ("b", "cold"), ("a", "warm")]
    assert len({int(line[3]) for line in starts} - {os.getpid()}) == 3
    assert results["a"].warm is not None and results["b"].warm is None


@linux_only
def test_no_process_is_left(race):
    assert not any(os.path.exists(f"/proc/{line[3]}") for line in race[1] if line[1] == "start")


@linux_only
def test_memory_is_the_peak_above_the_imports(race):
    assert race[0]["a"].memory < 10e6
    assert 75e6 < race[0]["b"].memory < 95e6


@linux_only
def test_threads_limits_the_cores():
    results = compare([Engine("a", "bench_engines:cores")], Settings(rounds=1, burst=1e-3, threads=1))
    assert results["a"].outputs[0] == 1


@pytest.mark.parametrize(
    ("engine", "message"),
    [
        (descent("b", rate=0.101), "b and a disagree at step 2"),
        (descent("b", rate=float("nan")), "b gives a result that is not finite at step 2"),
        (Engine("b", "bench_engines:dying"), "b died, with exit status 3"),
        (Engine("b", "bench_engines:raising"), "(?s)b failed: .*ZeroDivisionError"),
        (Engine("b", "not_installed:job"), "b failed: No module named 'not_installed'"),
    ],
)
def test_a_wrong_or_broken_engine_is_named(engine, message):
    with pytest.raises(gx.GraphcError, match=message):
        compare([descent("a"), engine], BRIEF)


def test_ratios_are_taken_within_a_round():
    assert speedup(timed(1, 10, 2), over=timed(4, 20, 6)) == Ratio(3, 2, 4)


def test_a_rival_is_dropped_only_if_far_behind_in_every_heat():
    best, close, unlucky, slow = field = [timed(1, 1), timed(1.2, 1.2), timed(3, 1.1), timed(1.5, 2)]
    assert [harness.outpaced(each, field) for each in (best, close, unlucky, slow)] == [False, False, False, True]


def test_markdown():
    rows = [{"name": "a", "ms": table.number(0.012345)}, {"name": "b", "ms": table.number(1234.5), "x": "1"}]
    assert table.markdown(rows).splitlines() == [
        "| name | ms     | x |",
        "| ---- | ------ | - |",
        "| a    | 0.0123 | – |",
        "| b    | 1,234  | 1 |",
    ]
