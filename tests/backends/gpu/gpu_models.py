"""Small recurrent models whose results are compared between backends."""

import numpy as np

import graphc as gx


class Recurrence:
    """A scan of `step` over (time, batch, width), with its outputs and every gradient as results."""

    def __init__(self, step, initial, width, batch="batch", dtype="float32"):
        self.xs = gx.input("xs", ("time", batch, width), dtype)
        _, ys = gx.scan(step, initial(self.xs.shape[1]), self.xs)
        loss = gx.sin(ys).sum()
        params = [each for each in gx.optim.SGD(0.1).minimize(loss) if each.trainable]
        self.results = [ys, *gx.grad(loss, [self.xs, *params])]

    def compiled(self, backend="cupy", **options):
        return gx.compile([self.xs], self.results, backend=backend, **options)

    def data(self, time, batch):
        return np.random.default_rng(time).normal(size=(time, batch, self.xs.shape[2])).astype(self.xs.dtype)

    def error(self, function, time, batch):
        """The largest difference from the NumPy backend, as a share of the largest value in its array."""
        data = self.data(time, batch)
        pairs = zip(function(data), self.compiled("numpy")(data), strict=True)
        return np.max([np.abs(found - expected).max() / (np.abs(expected).max() or 1) for found, expected in pairs])


def weights(rows, columns, dtype="float32"):
    return gx.param(np.random.default_rng([rows, columns]).normal(0, rows**-0.5, (rows, columns)), dtype=dtype)


def stock(kind, hidden, batch="batch"):
    cell = kind(5, hidden)
    return Recurrence(cell, cell.initial, 5, batch)


def two_products(hidden, dtype="float32"):
    """A minimal gated unit: its second product needs all of the first one's result."""
    forget, mix = weights(hidden, hidden, dtype), weights(hidden, hidden, dtype)

    def step(h, x):
        gate = gx.sigmoid(x + h @ forget)
        h = h + gate * (gx.tanh(x + (gate * h) @ mix) - h)
        return h, h

    return Recurrence(step, lambda batch: gx.zeros((batch, hidden), dtype=dtype), hidden, dtype=dtype)


def attending(hidden):
    """Each row attends to a memory of its own, by products whose right operand differs from row to row."""
    u, memory = weights(hidden, hidden), weights(7, hidden)

    def step(carry, x):
        h, keys = carry
        scores = gx.softmax(h[:, None] @ keys.mT, axis=-1)
        h = gx.tanh(x + h @ u + (scores @ keys)[:, 0])
        return (h, keys * 0.9 + 0.1 * h[:, None]), h

    return Recurrence(
        step, lambda batch: (gx.zeros((batch, hidden)), gx.broadcast_to(memory, (batch, 7, hidden))), hidden
    )


def across_the_batch(hidden):
    """Rows are not independent."""
    u = weights(hidden, hidden)

    def step(h, x):
        h = gx.tanh(x + (h - h.mean(axis=0)) @ u)
        return h, h

    return Recurrence(step, lambda batch: gx.zeros((batch, hidden)), hidden)


def tiers(function):
    return [int(note.split()[1].rstrip(",")) for note in function.executor.notes().values()]
