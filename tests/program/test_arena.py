"""The memory plan."""

import itertools

import numpy as np
import pytest

from graphc.graph import sizes
from graphc.graph.dtypes import FLOAT32
from graphc.program import tuning
from graphc.program.arena import Lifetimes
from graphc.program.memory import Buffer


def buffers(*counts):
    return [Buffer("temporary", FLOAT32, count) for count in counts]


@pytest.mark.parametrize("seed", range(10))
def test_buffers_that_are_alive_together_never_overlap(seed):
    rng = np.random.default_rng(seed)
    spans = {buffer: sorted(rng.integers(20, size=2)) for buffer in buffers(*rng.integers(3000, size=40).tolist())}
    offsets, size = Lifetimes([[each for each in spans if stage in spans[each]] for stage in range(20)]).place(int)
    ends = {buffer: offsets[buffer] + 4 * buffer.size for buffer in spans}
    assert max(ends.values()) <= size and all(offset % tuning.ARENA_ALIGNMENT == 0 for offset in offsets.values())
    for a, b in itertools.combinations(spans, 2):
        together = spans[a][0] <= spans[b][1] and spans[b][0] <= spans[a][1]
        assert not together or ends[a] <= offsets[b] or ends[b] <= offsets[a]


def test_a_chain_needs_room_for_two():
    _, size = Lifetimes(list(itertools.pairwise(buffers(*[1000] * 30)))).place(int)
    assert size == 2 * 4096


def test_neighbouring_gaps_are_merged():
    a, b, kept, large = buffers(1000, 1000, 10, 2000)
    offsets, _ = Lifetimes([[a, b, kept], [large, kept]]).place(int)
    assert offsets[large] == 0


def test_sizes_follow_the_binding_unless_they_are_overridden():
    (buffer,) = buffers(64 * sizes.named("rows"))
    lifetimes = Lifetimes([[buffer]])
    assert [lifetimes.place(lambda dim, n=n: sizes.evaluate(dim, {"rows": n}))[1] for n in (1, 100)] == [512, 25856]
    assert lifetimes.place(int, {buffer: 1000})[1] == 1024
