"""Any mix of saving, loading, resuming, copying, accumulating, checkpointing and padding ends as the plain run does."""

import copy
import pickle
import tempfile
from pathlib import Path

import numpy as np
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import graphc as gx
from graphc import nn, optim
from toolkit_support import assert_close, noise

# Shrinking a failure would take minutes, as every rule compiles.
SEEDED = settings(derandomize=True, database=None, deadline=None, phases=[Phase.generate], stateful_step_count=8)
TIME, BATCH, WIDTH = 4, 6, 3
OPTIMIZERS = [
    lambda **options: optim.Adam(0.05, eps=1e-3, clip_norm=0.5, **options),
    lambda **options: optim.SGD(optim.cosine_decay(0.3, 9, 0.1), 0.5, average=0.5, **options),
    lambda **options: optim.Nadam(optim.warm_up(0.05, 3), eps=1e-3, **options),
]


class Model(nn.Layer):
    """Two cells of one shape, declared in either order."""

    def __init__(self, swapped=False):
        self.lower, self.upper = [nn.GRUCell(WIDTH, WIDTH), nn.GRUCell(WIDTH, WIDTH)][:: -1 if swapped else 1]
        self.head = nn.Linear(WIDTH, WIDTH)

    def loss(self, xs, labels, lengths, reduction, recompute=False):
        wrap = gx.checkpoint if recompute else lambda layer: layer
        last, hs = wrap(lambda xs: nn.unroll(nn.Stacked(self.lower, self.upper), xs, lengths=lengths))(xs)
        mask = nn.sequence_mask(lengths, xs.shape[0])
        tagging = gx.losses.cross_entropy(wrap(self.head)(hs), labels, mask=mask, reduction=reduction)
        return tagging + gx.mean(last[-1] ** 2) + 0.01 * gx.losses.l2(self)


def sequences(seed, count=BATCH):
    rng = np.random.default_rng(seed)
    return noise(TIME, count, WIDTH, seed=seed), rng.integers(0, WIDTH, (TIME, count)), rng.integers(0, TIME + 1, count)


def padded(xs, labels, lengths, extra):
    xs, labels = np.pad(xs, [(0, extra), (0, 0), (0, 0)]), np.pad(labels, [(0, extra), (0, 0)])
    past = np.arange(len(xs))[:, None] >= lengths
    xs[past], labels[past] = np.nan, 99
    return xs, labels, lengths


def compiled(model, optimizer, reduction, recompute=False):
    inputs = gx.input("xs", ("t", "batch", WIDTH)), gx.input("labels", ("t", "batch"), "int64")
    inputs = *inputs, gx.input("lengths", ("batch",), "int64")
    return gx.compile(inputs, [], optimizer.minimize(model.loss(*inputs, reduction, recompute)), backend="numpy")


def weights(model):
    return {name: each.value for name, each in model.variables.items()}


class Training(RuleBasedStateMachine):
    @initialize(make=st.sampled_from(OPTIMIZERS), parts=st.integers(1, 3), reduction=st.sampled_from(["mean", "sum"]))
    def start(self, make, parts, reduction):
        gx.seed(0)
        self.folder = tempfile.TemporaryDirectory()
        self.file, self.parts, self.reduction = Path(self.folder.name, "run"), parts, reduction
        self.new_optimizer = lambda: make(accumulate=parts)
        self.plain_model, self.plain_optimizer = Model(), make()
        self.plain_step = compiled(self.plain_model, self.plain_optimizer, reduction)
        self.adopt(copy.deepcopy(self.plain_model), self.new_optimizer())
        self.batch, self.waiting = None, []

    def adopt(self, model, optimizer, recompute=False):
        self.model, self.optimizer = model, optimizer
        self.step = compiled(model, optimizer, self.reduction, recompute)

    @rule(seed=st.integers(0, 99), extra=st.integers(0, 2), calls=st.integers(1, 4))
    def train(self, seed, extra, calls):
        for _ in range(calls):
            if not self.waiting:
                self.batch = sequences(seed)
                cuts = np.random.default_rng(seed).choice(range(1, BATCH), self.parts - 1, replace=False)
                self.waiting = np.split(np.arange(BATCH), np.sort(cuts))
            (xs, labels, lengths), rows = self.batch, self.waiting.pop()
            self.step(*padded(xs[:, rows], labels[:, rows], lengths[rows], extra))
            if not self.waiting:
                self.plain_step(*self.batch)

    @rule(lr=st.sampled_from([0.01, 0.1]))
    def assign_rate(self, lr):
        self.optimizer.lr = self.plain_optimizer.lr = lr

    @rule(swapped=st.booleans(), by_parts=st.booleans())
    def resume(self, swapped, by_parts):
        def variables():
            return self.model.variables | self.optimizer.variables if by_parts else self.step.variables

        self.adopt(self.model, self.optimizer)
        gx.save(self.file, variables())
        self.adopt(Model(swapped), self.new_optimizer())
        gx.load(self.file, variables())

    @rule()
    def roll_back(self):
        gx.save(self.file, self.step.variables)
        for seed in range(self.parts + 1):
            self.step(*sequences(seed))
        gx.load(self.file, self.step.variables)

    @rule(clone=st.sampled_from([copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]), recompute=st.booleans())
    def go_on_with_a_copy(self, clone, recompute):
        original = self.step
        model, optimizer = clone((self.model.freeze(), self.optimizer))
        self.adopt(model.unfreeze(), optimizer, recompute)
        original(*sequences(0))

    @invariant()
    def ends_where_the_plain_run_does(self):
        assert_close(weights(self.model), weights(self.plain_model), 2e-4)

    def teardown(self):
        if hasattr(self, "folder"):
            self.folder.cleanup()


TestTraining = Training.TestCase
TestTraining.settings = settings(SEEDED, max_examples=15)


@settings(SEEDED, max_examples=6)
@given(
    st.sampled_from(OPTIMIZERS), st.integers(1, 3), st.lists(st.tuples(st.integers(1, 11), st.booleans()), max_size=3)
)
def test_fit_in_any_pieces_is_the_unbroken_run(make, accumulate, stops):
    data = padded(*sequences(0, 10), extra=1)

    def run(steps, swapped=False, **options):
        gx.seed(0)
        model = Model(swapped)
        options |= {"batch_size": 3, "batch_axis": (1, 1, 0), "validation": data, "backend": "numpy", "progress": False}
        history = gx.fit(
            lambda *batch: model.loss(*batch, "mean"), data, make(accumulate=accumulate), steps=steps, **options
        )
        return history.train, history.validation, weights(model)

    with tempfile.TemporaryDirectory() as folder:
        for steps, swapped in [(1, False), *sorted(stops), (11, False)]:
            found = run(steps, swapped, checkpoint=Path(folder, "run"), patience=9 if steps == 11 else None)
    assert_close(found, run(11, patience=9), 2e-4)
