"""Checks that every rank of a job runs: `mpiexec -n 2 python mpi_cases.py [NAME...]`.

A check's name starts with the numbers of ranks that it is for. One job serves them all, since starting one is slow.
"""

import functools
import itertools
import os
import sys
import time
import warnings
from unittest import mock

import numpy as np
import pytest
from mpi4py import MPI
from mpi_jobs import case_names

import graphc as gx
from graphc.optim.params import reaching
from graphc.parallel import compression
from graphc.parallel.world import world
from graphc.runtime import cores

COMM = MPI.COMM_WORLD
RANK, SIZE = COMM.rank, COMM.size


def parallel(*arguments, backend="numpy", **options):
    return gx.parallel.compile(*arguments, backend=backend, **options)


def alone(*arguments):
    return gx.compile(*arguments, backend="numpy")


def data(step, rows=7):
    x = np.random.default_rng(step).normal(size=(rows, 3)).astype(np.float32)
    return x, (x[:, 0] > x[:, 1]).astype(np.int32)


def classifier(optimizer=None, seed=0, hidden=5, activation=gx.tanh):
    gx.seed(seed)
    x, y = gx.input("x", ("batch", 3)), gx.input("y", ("batch",), "int32")
    logits = gx.nn.Linear(hidden, 2)(activation(gx.nn.Linear(3, hidden)(x)))
    loss, optimizer = gx.losses.cross_entropy(logits, y), optimizer or gx.optim.Adam(0.05, clip_norm=0.1)
    updates = optimizer.minimize(loss)
    return [x, y], {"loss": loss, "norm": optimizer.grad_norm}, updates


def values(function):
    return {name: each.value for name, each in function.variables.items()}


def assert_close(function, reference):
    assert list(function.variables) == list(reference.variables)
    for name, value in values(function).items():
        np.testing.assert_allclose(value, reference.variables[name].value, 1e-4, 1e-6, err_msg=name)


def identical(*arrays):
    return len(set(COMM.allgather(b"".join(np.asarray(each).tobytes() for each in arrays)))) == 1


def assert_follows(step, reference, batches):
    for batch in batches:
        np.testing.assert_allclose(*([*f(*batch).values()] for f in (step, reference)), 1e-4, 1e-6)
        assert identical(*values(step).values())
        assert_close(step, reference)


def on_1_2_3_unequal_and_empty_shards_match_one_process():
    step = parallel(*classifier(seed=RANK))  # rank 0's initial values win
    assert identical(*values(step).values())
    assert_follows(step, alone(*classifier()), [data(i, rows) for i, rows in enumerate([7, 8, 1, 5])])


def on_2_a_recurrent_net_on_numba_matches_one_process():
    def build():
        gx.seed(0)
        tokens, cell = gx.input("tokens", ("time", "batch"), "int32"), gx.nn.LSTMCell(4, 8)
        _, hs = gx.scan(cell, cell.initial(tokens.shape[1]), gx.nn.Embedding(6, 4)(tokens[:-1]))
        loss = gx.losses.cross_entropy(gx.nn.Linear(8, 6)(hs), tokens[1:])
        return [tokens], {"loss": loss}, gx.optim.Adam(0.01, clip_norm=0.05).minimize(loss)

    batches = np.random.default_rng(0).integers(6, size=(5, 1, 9, 5))
    assert_follows(parallel(*build(), backend="numba"), alone(*build()), batches)


def on_2_every_optimizer_matches_one_process():
    kinds = [*((kind, {}) for kind in gx.optim.BY_NAME.values()), (gx.optim.Adam, {"accumulate": 2, "average": 0.9})]
    for kind, options in kinds:
        step, reference = (f(*classifier(kind(gx.optim.warm_up(0.05, 2), **options))) for f in (parallel, alone))
        assert_follows(step, reference, map(data, range(3)))


def on_2_handwritten_updates_with_a_fed_rate_a_mask_and_two_dtypes():
    x, mask, rate = gx.input("x", ("n", 3)), gx.input("mask", ("n",), "bool"), gx.input("rate", ())

    def build():
        w, b = gx.param(np.ones(3)), gx.param(0.5, dtype="float64")
        loss = gx.sum(gx.where(mask, gx.square(x @ w + b), 0)) / gx.sum(mask)
        return (
            [x, mask, rate],
            {"loss": loss},
            {p: p - (rate * g).astype(p.dtype) for p, g in zip((w, b), gx.grad(loss, (w, b)))},
        )

    batches = [(data(0, 4)[0], np.array(kept, bool), 0.1) for kept in ([1, 1, 0, 1], [0, 0, 1, 1])]
    assert_follows(parallel(*build(), batch="n", weight=gx.sum(mask)), alone(*build()), batches)


def on_2_the_order_of_the_updates_does_not_matter():
    inputs, outputs, updates = classifier()
    step = parallel(inputs, outputs, dict([*updates.items()][:: 1 - 2 * RANK]))
    assert_follows(step, alone(*classifier()), [data(0)])


def on_1_explain_shows_both_halves():
    text = (step := parallel(*classifier())).explain()
    assert len(step.halves) == 2 and all(half.explain() in text for half in step.halves)


def on_2_a_gradient_penalty_stays_with_its_rank():
    def build():
        (x, y), outputs, _ = classifier()
        penalty = gx.mean(gx.square(gx.grad(outputs["loss"] * x.shape[0], x)))
        return [x, y], {"penalty": penalty}, gx.optim.SGD(0.1).minimize(outputs["loss"] + penalty)

    assert_follows(parallel(*build()), alone(*build()), map(data, range(2)))


def on_2_ranks_may_feed_their_own_shards():
    step, reference = parallel(*classifier(), split=False), alone(*classifier())
    x, y = data(0)
    rows = [slice(0, 1), slice(1, 7)][RANK]
    np.testing.assert_allclose(step(y=y[rows], x=x[rows])["loss"], reference(x, y)["loss"], 1e-5)
    assert_close(step, reference)
    assert COMM.allgather(gx.parallel.share(7)) == [slice(0, 4), slice(4, 7)]


def on_2_outputs_with_a_batch_axis_come_back_whole():
    x, w = gx.input("x", ("batch", 3)), gx.param(np.ones(3))
    g = gx.grad(gx.mean(x @ w), w)
    step = parallel([x], [(2 * x).T, g], {w: w - g})
    doubled, gradient = step(batch := data(0)[0])
    np.testing.assert_array_equal(doubled, 2 * batch.T)
    np.testing.assert_allclose(gradient, batch.mean(0), 1e-5)


def on_2_per_shard_dropout_differs_by_rank_and_call_but_noise_in_the_update_does_not():
    x, w = gx.input("x", ("batch", 64)), gx.param(np.ones(64))
    kept = gx.nn.dropout(x, 0.5, training=True)
    updates = gx.optim.SGD(0.1).apply({w: gx.grad(gx.mean(kept @ w), w) + gx.random.normal((64,))})
    step = parallel([x], kept, updates, per_shard=True)
    rows = np.concatenate([step(np.ones((2, 64))) for _ in range(2)])
    assert len({row.tobytes() for row in rows}) == 4
    assert identical(w.value) and step.variables["random.calls"].value == 2


def stateful(per_shard=True, **options):
    x, norm, w = gx.input("x", ("batch", 3)), gx.nn.BatchNorm(3, momentum=0.5), gx.param(np.ones(3))
    carry, optimizer = gx.state(np.zeros(3), "carry"), gx.optim.SGD(0.1)
    loss = gx.mean(gx.square(norm(x, training=True) @ w + x @ w))
    updates = optimizer.minimize(loss) | {carry: carry + (x[0] if per_shard else x.sum(0))}
    return parallel([x], loss, updates, per_shard=per_shard, **options), norm, carry, optimizer


def on_2_per_shard_statistics_are_averaged_and_a_carry_is_not():
    (step, norm, carry, _), x = stateful(), data(0)[0]
    step(x)
    np.testing.assert_allclose(norm.running_mean.value, x.mean(0) / 2, 1e-5)
    variance = (4 * x[:4].var(0, ddof=1) + 3 * x[4:].var(0, ddof=1)) / 7
    np.testing.assert_allclose(norm.running_var.value, (1 + variance) / 2, 1e-5)
    np.testing.assert_array_equal(carry.value, x[4 * RANK])
    assert list(step.own) == ["carry"] and identical(norm.running_mean.value, norm.running_var.value)


def on_2_one_ranks_nan_skips_the_step_everywhere():
    for per_shard, compress in itertools.product((False, True), (None, *compression.NAMES)):
        (step, *_, optimizer), x = stateful(per_shard, compress=compress), data(0)[0]
        before, bad = values(step), x.copy()
        bad[-1, 0] = np.nan
        with pytest.warns(gx.SkippedStepWarning):
            step(bad)
        changed = [name for name, value in values(step).items() if not np.array_equal(value, before[name])]
        assert changed == ["optimizer.skipped"]
        step(x)
        assert optimizer.steps.value == 1


def on_2_one_ranks_bad_label_raises_everywhere_and_training_can_go_on():
    step, reference = parallel(*classifier()), alone(*classifier())
    x, y = data(0)
    with pytest.raises(gx.GraphcError, match="rank 1 failed with OutOfRangeError" if RANK == 0 else "label"):
        step(x, [*y[:-1], 9])
    with pytest.raises(gx.ShapeError, match="'y'"):
        step(x, y[:-1])
    assert_follows(step, reference, [(x, y)])


def normalised(optimizer=None, reduction="mean", penalty=0):
    gx.seed(0)
    x, y, layer = gx.input("x", ("batch", 3)), gx.input("y", ("batch",), "int32"), gx.nn.Linear(3, 2)
    logits = gx.nn.BatchNorm(2, eps=0.1)(gx.tanh(layer(x)), training=True)
    loss = gx.losses.cross_entropy(logits, y, reduction=reduction)
    loss = loss + penalty * gx.losses.l2(layer) if penalty else loss
    return [x, y], {"loss": loss}, (optimizer or gx.optim.SGD(0.1)).minimize(loss)


def ignoring(step, rows=7):
    """A batch whose last labels are ignored, so that the ranks' counts are not in proportion to their rows."""
    x, y = data(step, rows)
    return x, np.where(np.arange(rows) < rows - 1 - step % 3, y, -100)


def on_2_3_an_error_between_exchanges_raises_everywhere_and_training_can_go_on():
    for backend in ("numpy", "numba")[: 4 - SIZE]:
        step, reference, (x, y) = parallel(*normalised(), backend=backend), alone(*normalised()), data(0)
        for rows in (7, 2):  # with 2, one of 3 ranks has none
            with pytest.raises(gx.GraphcError, match="label"):
                step(x[:rows], [*y[: rows - 1], 9])
        with pytest.raises(gx.GraphcError, match="'y'"):
            step(x, y[: 7 - RANK])
        with pytest.raises(gx.ShapeError, match=r"batch norm needs at least 2 values.*batch = 1"):
            step(x[:1], y[:1])
        assert_close(step, reference)
        assert_follows(step, reference, [(x, y), (x[:2], y[:2])])


def on_2_3_accumulating_matches_one_process():
    for options in ({}, {"reduction": "sum"}, {"reduction": "sum", "penalty": 0.1}, {"penalty": 0.1}):
        step, reference = (f(*normalised(gx.optim.Adam(0.1, accumulate=2), **options)) for f in (parallel, alone))
        assert_follows(step, reference, [ignoring(i, rows) for i, rows in enumerate([7, 4, 9, 2])])


def meetings(step, *batch):
    """How often the ranks wait for each other in a call."""
    step(*batch)
    with mock.patch.object(world(), "compare", wraps=world().compare) as compare:
        step(*batch)
    return compare.call_count


def on_2_ranks_wait_for_each_other_only_where_they_must():
    (x, y), outputs, _ = classifier()
    loss, noisy = outputs["loss"], gx.nn.dropout(x, 0.5, training=True) @ gx.param(np.ones(3))
    penalised = loss + gx.losses.l2(reaching(loss))
    for total, optimizer, options, expected in [
        (loss, gx.optim.Adam(), {"compress": "top-k"}, 1),
        (gx.sqrt(penalised), gx.optim.Adam(), {"split": False}, 1),
        (penalised, gx.optim.Adam(accumulate=2), {}, 1),
        (noisy.mean(), gx.optim.Adam(), {}, 1),
        (loss + gx.losses.squared(noisy, x[:, 0], mask=y), gx.optim.Adam(), {}, 2),  # both counts in one round
    ]:
        step = parallel([x, y], [total, y.sum(), x.max()], optimizer.minimize(total), **options)
        assert meetings(step, *data(0)) == expected


def on_2_a_batch_in_which_nothing_counts_moves_nothing():
    x, w = gx.input("x", ("batch", 3)), gx.param(np.ones(3))
    loss = gx.where(x[:, 0] > 0, gx.square(x @ w), 0).sum() / (x[:, 0] > 0).sum()
    for split in (True, False):
        step = parallel([x], loss, {w: w - gx.grad(loss, w)}, split=split)
        assert np.isnan([step(-np.ones((rows, 3))) for rows in (4, 0)]).all()
        np.testing.assert_array_equal(w.value, 1)


def on_2_sizes_that_must_equal_the_batch_are_divided_with_it():
    def build():
        x, y, w = gx.input("x", ("batch", 3)), gx.input("y", ("n",), "int32"), gx.param(np.ones(3))
        loss = gx.square(x @ w - y).sum() / y.shape[0]
        return [x, y], {"loss": loss}, gx.optim.SGD(0.1).minimize(loss)

    assert_follows(step := parallel(*build()), alone(*build()), map(data, range(2)))
    with pytest.raises(gx.ShapeError, match="must be equal"):
        step(np.ones((4, 3)), np.ones(5, int))


def on_2_ranks_that_feed_themselves_may_pad_to_their_own_lengths():
    x, w = gx.input("x", ("time", "batch")), gx.param(1.0)
    step = parallel([x], loss := gx.mean(w * x), {w: w - gx.grad(loss, w)}, split=False)
    np.testing.assert_allclose(step([np.ones((2, 1)), np.full((3, 2), 5)][RANK]), 4)
    np.testing.assert_allclose(w.value, -3)


def on_2_calls_that_no_single_process_could_make_are_refused():
    x, rate, w = gx.input("x", ("time", "batch")), gx.input("rate", ()), gx.param(1.0)
    _, ys = gx.scan(lambda h, row: (z := h - gx.mean(w * h * row), z), x[0], x)
    step = parallel([x, rate], ys.sum(), {w: w - rate * gx.grad(ys.sum(), w)}, split=False)
    for arguments, cause in [((np.ones((2, 2)), RANK), "differ in more"), ((np.ones((2 + RANK, 2)), 1), "line up")]:
        with pytest.raises(gx.GraphcError, match=f"{cause}.*per_shard=True"):
            step(*arguments)
    assert w.value == 1
    step = parallel([x], [], {w: w - gx.grad(gx.mean(w * x), w) + gx.random.normal()})
    step(np.ones((2, 2))), gx.seed(RANK + 1)
    with pytest.raises(gx.GraphcError, match="seed"):
        step(np.ones((2, 2)))
    shifted = x[0][(gx.arange("batch") + 1) % x.shape[1]]
    with pytest.raises(gx.GraphcError, match=r"mixes the rows.*per_shard=True \(at mpi_cases"):
        parallel([x], shifted, {w: w - gx.grad(gx.mean(w * x), w)})(np.ones((2, 4)))


def carrying(rows, finish=gx.losses.cross_entropy, batch="batch", accumulate=1):
    """A model with a carry of `rows` rows in a state, which fixes the size of the batch."""
    gx.seed(0)
    x, y = gx.input("x", (batch, 3)), gx.input("y", (batch,), "int32")
    carry = gx.state(np.zeros((rows, 2)), "carry")
    loss = finish(h := gx.tanh(gx.nn.Linear(3, 2)(x) + carry), y)
    return [x, y], {"loss": loss}, gx.optim.SGD(0.5, accumulate=accumulate).minimize(loss) | {carry: h}


def on_2_a_carry_that_is_declared_for_a_shard_stays_with_its_rank():
    own, literal = gx.parallel.share(8), carrying(4, batch=4, accumulate=2)
    for step, reference, fed in [
        (parallel(*carrying(4)), alone(*carrying(8)), ...),
        (
            parallel(*literal, split=False, weight=gx.sum(literal[0][1] >= 0)),
            alone(*carrying(8, batch=8, accumulate=2)),
            own,
        ),
    ]:
        for x, y in (ignoring(i, 8) for i in range(4)):
            np.testing.assert_allclose(step(x[fed], y[fed])["loss"], reference(x, y)["loss"], 1e-5)
        for name, value in values(step).items():
            expected = reference.variables[name].value[own if name in step.own else ...]
            np.testing.assert_allclose(value, expected, 1e-4, 1e-6, err_msg=name)


def on_2_a_graph_for_a_shard_is_refused_if_averaging_would_be_wrong():
    def summed(h, y):
        return gx.losses.cross_entropy(h, y, reduction="sum")

    def normed(h, y):
        return gx.losses.cross_entropy(gx.nn.BatchNorm(2)(h, training=True), y)

    literal = {"split": False, "weight": 4}
    for graph, options, cause in [
        (carrying(4, summed), {}, "not a single mean"),
        (carrying(4, normed), {}, "statistic"),
        (carrying(4, normed, batch=4), literal, "statistic"),
    ]:
        with pytest.raises(gx.GraphcError, match=f"mpi_cases.py:.*{cause}.*per_shard=True"):
            parallel(*graph, **options)
        parallel(*graph, **options, per_shard=True)
    with pytest.raises(gx.ShapeError, match=r"mpi_cases.py:\d+ fixes the size 'batch' at 8"):
        parallel(*carrying(8))(*data(0, 8))


def on_2_a_count_that_each_rank_is_fed_weights_its_shard():
    x, count, w = gx.input("x", ("batch",)), gx.input("count", ()), gx.param(1.0)
    loss = gx.sum(w * x) / count
    step = parallel([x, count], loss, {w: w - gx.grad(loss, w)}, split=False, weight=count)
    np.testing.assert_allclose(step(*[([4, 0], 1), ([8, 8, 8], 3)][RANK]), 7)


def on_2_averaged_shards_count_as_much_as_their_losses_do():
    def build():
        return classifier(gx.optim.SGD(0.5))

    for options in ({"per_shard": True}, {"every": 2}):
        step, reference = parallel(*build(), **options), alone(*build())
        step(*ignoring(1)), step.synchronize(), reference(*ignoring(1))
        assert_close(step, reference)


def on_2_values_loaded_on_rank_0_reach_all_ranks():
    step, reference = parallel(*classifier()), alone(*classifier(seed=5))
    for name, value in values(reference).items() if RANK == 0 else ():
        step.variables[name].value = value
    assert_follows(step, reference, [data(0)])


def on_2_different_models_are_refused():
    for graph, options, cause in [
        (classifier(hidden=5 + RANK), {}, r"float32\[6, 2\] where rank 0 has .*float32\[5, 2\]"),
        (classifier(activation=[gx.tanh, gx.sin][RANK]), {}, "of the op"),
        (classifier(gx.optim.SGD(0.1, clip_norm=1 + RANK)), {}, "constant 2.0"),
        (classifier(), {"every": 1 + RANK}, "every=2"),
    ]:
        with pytest.raises(gx.GraphcError, match=f"different models: rank 1 has .*{cause}"):
            parallel(*graph, **options)


def on_2_what_cannot_work_is_refused():
    (x, y), outputs, updates = classifier()
    w = next(each for each in updates if each.trainable)
    for changes, cause in [
        ({"updates": {}}, "no gradient"),
        ({"inputs": [x]}, "not among the function's inputs"),
        ({"batch": "rows"}, "no input has a size named 'rows'"),
        ({"outputs": gx.sum(y), "per_shard": True}, "cannot be combined"),
        ({"outputs": x[1:]}, "mixes the rows"),
        ({"outputs": x[1:], "per_shard": True}, "needs one axis"),
        ({"per_shard": 1}, "per_shard"),
        ({"outputs": x, "mode": "async"}, "only floating scalars"),
        (
            {"updates": {w: w - gx.grad(outputs["loss"], w) * gx.mean(x, 0)[:2]}, "every": 2},
            "differs from rank to rank",
        ),
        ({"weight": x}, "must be a scalar"),
        ({"mode": "fast"}, "sync or async"),
        ({"compress": "zip"}, "bfloat16 or top-k"),
        ({"density": 2}, "density"),
        ({"every": 0}, "every"),
        ({"staleness": 1}, "for the async mode"),
        ({"cuda_aware": True}, "needs the backend 'cupy'"),
        ({"cuda_aware": True, "every": 2}, "work on the host"),
        ({"threads": RANK}, "threads"),
        ({"backend": "abacus"}, "no backend"),
    ]:
        with pytest.raises(gx.GraphcError, match=cause):
            parallel(**{"inputs": [x, y], "outputs": outputs, "updates": updates} | changes)


def on_2_3_ranks_divide_the_cores():
    import threadpoolctl

    parallel(*classifier())
    bound_apart = len(set(COMM.allgather(frozenset(os.sched_getaffinity(0))))) > 1
    assert gx.parallel.threads() == max(1, cores.count() // (1 if bound_apart else SIZE))
    assert {pool["num_threads"] for pool in threadpoolctl.threadpool_info()} == {gx.parallel.threads()}


def on_2_each_rank_takes_its_own_card_and_matches_one_process():
    """The real executor and kernels on the emulator, with a stand-in for CuPy."""
    from emulator import DeviceArray, Emulator
    from graphc_backends.cupy import discovery

    cupy = mock.Mock(zeros=lambda *given: np.zeros(*given).view(DeviceArray), asnumpy=np.asarray)
    cupy.cuda.runtime.getDeviceCount.return_value = 8
    with mock.patch.dict(sys.modules, cupy=cupy), mock.patch.object(discovery, "device", return_value=Emulator()):
        for aware in (False, True):
            step = parallel(*classifier(), backend="cupy", cuda_aware=aware)
            assert_follows(step, alone(*classifier()), map(data, range(2)))
            assert cupy.cuda.Device().synchronize.call_count == 2 * aware
            assert type(step(*data(0))["loss"]) is np.ndarray
        assert_follows(parallel(*normalised(), backend="cupy"), alone(*normalised()), [ignoring(0)])
    assert cupy.cuda.Device.mock_calls[:2] == [mock.call(RANK), mock.call().use()]


def linear(**options):
    """SGD at rate 1 on a loss whose gradient is the mean row, so `-w` is the sum of all that was applied."""
    x, w = gx.input("x", ("batch", 101)), gx.param(np.zeros(101))
    return parallel([x], loss := gx.mean(x @ w), gx.optim.SGD(1.0).minimize(loss), **options), w


WIDE = np.random.default_rng(0).normal(size=(6, 101)).astype(np.float32)


def on_2_3_bfloat16_halves_the_traffic_and_keeps_two_digits():
    (exact, w), (rounded, v) = linear(), linear(compress="bfloat16")
    exact(WIDE), rounded(WIDE)
    assert identical(v.value) and 0 < np.abs(v.value - w.value).max() < 2**-7 * np.abs(WIDE).max()
    assert 0.5 < rounded.bytes_sent / exact.bytes_sent < 0.53


def on_2_3_top_k_sends_the_largest_first_and_the_rest_later():
    step, w = linear(compress="top-k", density=0.1)
    step(WIDE)
    largest = [np.argsort(-np.abs(shard.sum(0)))[:11] for shard in np.split(WIDE, SIZE)]
    assert set(np.flatnonzero(w.value)) == set(np.concatenate(largest))
    for _ in range(9):
        step(0 * WIDE)
        assert identical(w.value)
    np.testing.assert_allclose(-w.value, WIDE.mean(0), 1e-4, 1e-6)


def on_2_local_steps_average_what_each_rank_learned():
    def build():
        return classifier(gx.optim.SGD(0.5))

    step, mine = parallel(*build(), every=3), alone(*build())
    params = {name: each for name, each in mine.variables.items() if each.trainable}
    for number in step.steps(4):
        step(*data(number)), mine(*(each[gx.parallel.share(7)] for each in data(number)))
        assert identical(*values(step).values()) == (number == 2)
        assert bool(step.bytes_sent) == (number >= 2)
        for each in params.values() if number >= 2 else ():
            each.value = np.average(COMM.allgather(each.value), 0, [4, 3])
    assert identical(*values(step).values())
    assert_close(step, mine)


def on_2_local_steps_average_statistics_too():
    (step, norm, *_), x = stateful(every=2), data(0)[0]
    step(x), step(x)
    np.testing.assert_allclose(norm.running_mean.value, x.mean(0) * 0.75, 1e-5)


def on_2_a_server_with_one_worker_is_one_process():
    step, reference = parallel(*classifier(seed=RANK), mode="async", backend="numba"), alone(*classifier())
    for batch in map(data, range(4)):
        np.testing.assert_allclose(*([*f(*batch).values()] for f in (step, reference)), 1e-4)
    if RANK == 0:
        assert_close(step, reference)


def on_2_a_server_accumulates_by_the_counts_of_its_worker():
    step, reference = (
        f(*classifier(gx.optim.SGD(0.5, accumulate=2))) for f in (functools.partial(parallel, mode="async"), alone)
    )
    for batch in map(ignoring, range(4), [7, 4, 9, 3]):
        step(*batch), reference(*batch)
    if RANK == 0:
        assert_close(step, reference)


def on_2_the_server_gets_statistics_and_skips_bad_pushes():
    (step, norm, carry, optimizer), x = stateful(mode="async"), data(0)[0]
    step(x)
    with pytest.warns(gx.SkippedStepWarning):
        step(x * np.nan)
    step(x)
    np.testing.assert_array_equal(carry.value, 2 * RANK * x[0])
    if RANK == 0:
        np.testing.assert_allclose(norm.running_mean.value, x.mean(0) * 0.75, 1e-5)
        assert (optimizer.steps.value, optimizer.skipped.value) == (2, 1)


def on_3_the_server_applies_every_shard_once():
    for options, calls, tolerance in [
        ({}, 1, 1e-5),
        ({"compress": "bfloat16"}, 1, 0.02),
        ({"compress": "top-k"}, 10, 1e-5),
    ]:
        step, w = linear(mode="async", **options)
        for number in range(calls):
            step(WIDE * (number == 0))
        if RANK == 0:
            np.testing.assert_allclose(-w.value, 2 * WIDE.mean(0), atol=tolerance)
            assert step.pushes == {1: calls, 2: calls}


def on_3_workers_push_their_mean_gradient_every_few_calls():
    step, w = linear(mode="async", every=3)
    for scale in (1, 2, 3, 7):
        step(scale * WIDE)
    if RANK == 0:
        np.testing.assert_allclose(-w.value, 2 * (1 + 4) * WIDE.mean(0), atol=1e-4)
        assert step.pushes == {1: 2, 2: 2}


def on_3_an_empty_shard_makes_no_update():
    step = parallel(*classifier(), mode="async")
    with warnings.catch_warnings(action="ignore", category=gx.SkippedStepWarning):
        loss = step(*data(0, 1))["loss"]
    if RANK == 0:
        assert step.variables["optimizer.steps"].value == 1
        np.testing.assert_allclose(loss, alone(*classifier())(*data(0, 1))["loss"], 1e-5)


def on_3_a_fast_worker_runs_ahead_as_far_as_the_limit_lets_it():
    for limit in (0, 3, 1000):
        step = parallel(*classifier(), mode="async", staleness=limit)
        for number in step.steps(10):
            time.sleep(0.2 if RANK == 2 and (limit or number == 0) else 0)
            step(*data(number))
        if RANK == 0:
            assert step.pushes.total() == step.variables["optimizer.steps"].value == 20
            assert step.stalest <= limit
            assert step.pushes[1] > step.pushes[2] or not limit


def on_3_the_server_may_break_off_and_start_again():
    step, losses = parallel(*classifier(), mode="async"), []
    for _ in range(2):
        for number in step.steps(1000):
            losses.append(step(*data(number, 32))["loss"])
            if RANK == 0 and number == 14:
                break
    if RANK == 0:
        assert len(losses) == 30 and losses[-1] < losses[0] / 2


if __name__ == "__main__":
    for name in sys.argv[1:] or case_names(SIZE):
        globals()[name]()
        COMM.Barrier()
        if RANK == 0:
            print("passed", name, flush=True)
