"""Graphs that several ranks must compute as one process does, and graphs that they must refuse.

Each takes the inputs and gives a loss, or a tuple of a loss, further outputs and perhaps further updates.
"""

import numpy as np

import graphc as gx
from graphc import losses, nn

EXACT, MIXING = {}, {}


class Inputs:
    def __init__(self):
        self.x = gx.input("x", ("batch", 4))
        self.y = gx.input("y", ("batch",), "int32")  # of 3 classes
        self.some = gx.input("some", ("batch",), "int32")  # as y, but some are ignored
        self.mask = gx.input("mask", ("batch",), "bool")
        self.tokens = gx.input("tokens", ("time", "batch"), "int32")
        self.lengths = gx.input("lengths", ("batch",), "int32")
        self.rate = gx.input("rate", ())
        self.all = list(vars(self).values())
        self.batch, self.time = self.x.shape[0], self.tokens.shape[0]
        self.layer = nn.Linear(4, 3)
        self.h = self.layer(self.x)

    def sequence(self):
        return nn.Embedding(5, 4)(self.tokens)


def arguments(seed, rows):
    """The first row always counts, and the last never does unless it is the first."""
    rng, time = np.random.default_rng(seed), 3 + seed % 2
    x, y, mask = rng.normal(size=(rows, 4)), rng.integers(3, size=rows), rng.random(rows) < 0.6
    mask[-1:], mask[:1] = False, True
    tokens, lengths = rng.integers(5, size=(time, rows)), rng.integers(1, time + 1, size=rows)
    return [x, y, np.where(mask, y, -100), mask, tokens, lengths, 0.25]


def own_part(values, rows):
    return [
        value if np.ndim(value) == 0 else value[:, rows] if i == 4 else value[rows] for i, value in enumerate(values)
    ]


def exact(graph):
    EXACT[graph.__name__] = graph
    return graph


EXACT |= {
    "ignored_labels": lambda d: losses.cross_entropy(d.h, d.some),
    "class_weights": lambda d: losses.cross_entropy(d.h, d.some, weight=[1, 5, 0.2], label_smoothing=0.1),
    "summed_loss": lambda d: losses.cross_entropy(d.h, d.y, reduction="sum"),
    "masked_mean": lambda d: gx.sum(gx.square(d.h).sum(1) * d.mask) / gx.sum(d.mask),
    "two_counts": lambda d: losses.cross_entropy(d.h, d.some) + d.rate * losses.squared(d.h, d.x[:, :3]),
    "penalty": lambda d: losses.cross_entropy(d.h, d.some) + 0.1 * losses.l2(d.layer),
    "root_of_mean": lambda d: gx.sqrt(losses.squared(d.h, d.x[:, 1:])),
    "learned_scale": lambda d: gx.exp(-(s := gx.param(0.3))) * losses.cross_entropy(d.h, d.y) + s,
    "dice": lambda d: 1 - 2 * gx.sum((p := gx.sigmoid(d.h[:, 0])) * d.mask) / (gx.sum(p) + gx.sum(d.mask)),
    "worst_row": lambda d: gx.max(d.h) - gx.min(d.h, 0).sum(),
    "tied_maxima": lambda d: gx.max(gx.param(np.ones(3)) * gx.one_hot(d.y, 3)),
    "variance": lambda d: gx.std(d.h, 0, correction=-1).sum() + gx.norm(d.h),
    "covariance": lambda d: gx.square((c := d.h - d.h.mean(0)).T @ c / d.batch).sum(),
    "softmax_over_rows": lambda d: (gx.sum(gx.softmax(d.h, 0) * d.x[:, :3]), gx.log_softmax(d.h, 0), gx.logsumexp(d.h)),
    "spelled_out_logsumexp": lambda d: gx.log(gx.sum(gx.exp(d.h + 200))),
    "picked_labels": lambda d: -gx.log(gx.softmax(d.h)[gx.arange(d.batch), d.y]).mean(),
    "along_axis": lambda d: gx.take_along_axis(d.h.T, d.y[None], 0).mean() + gx.top_k(d.h, 2)[0].mean(),
    "changed_copies": lambda d: gx.square(
        d.h.at[gx.arange(d.batch), d.y].set(d.x[:, 0]).at[:, 1].add(d.h[:, 2])
    ).mean(),
    "changed_columns": lambda d: gx.sin(
        (d.h[:, None] * d.h[..., None])
        .at[gx.arange(d.batch), 1:, d.y]
        .set(d.x[:, :2])
        .at[:, np.array([2, 0]), 1]
        .add(1)
    ).mean(),
    "row_numbers": lambda d: (gx.mean(d.h[:, 0] * gx.linspace(0, 1, d.batch)), gx.arange(d.batch), gx.argmax(d.h, 0)),
    "size_formulas": lambda d: d.h.sum() / (d.batch * d.batch + d.batch // 2) / gx.sqrt(d.x.size),
    "class_means": lambda d: gx.square(gx.zeros((3, 3)).at[d.y].add(d.h) / (1 + gx.one_hot(d.y, 3).sum(0))).sum(),
    "siamese": lambda d: losses.squared(*gx.split(gx.tanh(d.layer(gx.concat([d.x, d.x * d.x]))), 2)),
    "einsum": lambda d: gx.einsum("bi,tbj,bk->tik", d.h, d.sequence(), d.x).var(),
    "dropout": lambda d: (gx.square(z := nn.dropout(d.sequence(), 0.5, training=True)).mean(), z),
    "noisy_weights": lambda d: gx.square(d.x @ (d.layer.weight + gx.random.normal((4, 3)))).mean(),
    "vmap": lambda d: gx.vmap(lambda h, y: losses.cross_entropy(h + gx.random.normal(3), y))(d.h, d.y).mean(),
    "host_call_on_each_row": lambda d: gx.mean(d.h * gx.vmap(lambda x: gx.host_call(np.sort, x, like=x))(d.x)[:, 1:]),
    "cond": lambda d: gx.cond(d.x.mean() > 0, lambda: gx.square(d.h).mean(), lambda: losses.cross_entropy(d.h, d.some)),
    "while_loop": lambda d: gx.while_loop(lambda h: abs(h).max() > 0.3, lambda h: 0.5 * gx.tanh(h), d.h, 6).sum(),
    "penalty_alone": lambda d: (losses.l2(d.layer), d.h.mean()),
}


@exact
def metrics(d):
    right = gx.argmax(d.h, -1) == d.y
    counts = gx.zeros((3, 3), "int32").at[d.y, gx.argmax(d.h, -1)].add(1)
    found = right.sum(), right.any(), right.all(), d.h.max(0), counts, gx.asarray(d.batch), d.tokens.sum(1) * 2**55
    return losses.cross_entropy(d.h, d.y), [*found, losses.zero_one(d.h, d.some), d.h - d.h.mean(0)]


@exact
def states(d):
    seen, peak, usage = gx.state(0, "seen", "int64"), gx.state(np.zeros(4), "peak"), gx.state(np.zeros(3), "usage")
    updates = {seen: seen + d.batch, peak: gx.maximum(peak, d.x.max(0)), usage: usage.at[d.y].add(1.0)}
    return gx.square(d.h + usage + peak[:3]).mean(), [], updates


@exact
def batch_norm(d):
    first, second = (nn.BatchNorm(4, eps=0.1) for _ in range(2))
    z = second(gx.tanh(first(d.sequence(), training=True) + d.x), training=True)
    return losses.cross_entropy(d.layer(z).mean(0), d.some)


@exact
def batch_norm_in_a_checkpointed_scan(d):
    norm = nn.BatchNorm(4, eps=0.1)

    def step(h, x):
        return gx.tanh(norm(gx.stack([h + x, h * x]), training=True)[0]), None

    return gx.square(gx.checkpoint(d.layer)(gx.scan(step, d.x, d.sequence(), checkpoint_every=2)[0])).mean()


@exact
def recurrent(d):
    cell = nn.Stacked(nn.LSTMCell(4, 4), nn.GRUCell(4, 5), dropout=0.3)
    _, hs = nn.unroll(cell, d.sequence(), lengths=d.lengths, training=True)
    return losses.cross_entropy(hs, d.tokens, mask=nn.sequence_mask(d.lengths, d.time)), hs


@exact
def loss_at_each_step(d):
    def step(carry, tokens):
        h = gx.tanh(carry[0] + d.h)
        return (h, carry[1] + losses.cross_entropy(h, tokens, ignore_index=4, mask=tokens < 3)), h.mean()

    (_, total), means = gx.scan(step, (gx.zeros((d.batch, 3)), 0.0), d.tokens)
    return total + losses.l2(d.layer), means


@exact
def attention(d):
    layer = nn.MultiheadAttention(4, 2, dropout=0.2)
    z = layer(d.sequence() + nn.sinusoidal_positions(d.time, 4), lengths=d.lengths, causal=True, training=True)
    return losses.cross_entropy(d.layer(nn.LayerNorm(4)(z))[d.lengths - 1, gx.arange(d.batch)], d.y)


@exact
def convolution(d):
    image = (d.x[:, :, None] * d.x[:, None])[..., None]
    features = nn.flatten(nn.max_pool2d(nn.Conv2d(1, 2, 3, padding="same")(image), 2))
    return gx.square(features).mean() + gx.square(nn.Conv1d(4, 2, 2, padding="causal")(d.sequence())).mean()


@exact
def merged_axes(d):
    by_time, by_row = d.sequence().reshape(-1, 4), d.sequence().swapaxes(0, 1).reshape(d.batch, -1, 2).reshape(-1, 4)
    by_time = nn.dropout(d.layer(by_time), 0.5, training=True)
    loss = losses.cross_entropy(by_time, d.tokens.flatten() % 3) + gx.vmap(lambda row: row @ row)(by_row).mean()
    return loss, [by_time, by_row, gx.repeat(d.y, 2), gx.tile(d.y, 2)]


@exact
def a_scan_for_each_row(d):
    def read(tokens):
        return gx.scan(lambda h, token: (gx.tanh(h @ d.layer.weight[:3] + token), None), gx.ones(3), tokens)[0]

    return losses.cross_entropy(gx.vmap(read, 1)(d.tokens), d.y)


@exact
def custom_gradients(d):
    @gx.custom_grad
    def clipped(z):
        return z, lambda g: gx.clip(g, -0.05, 0.05)

    @gx.custom_grad
    def energy(h):
        return gx.square(h).mean(), lambda g: g * g * h

    @gx.custom_grad
    def product(x, w):
        return x @ w + d.layer.bias, lambda g: (None, gx.tanh(x.T @ g))

    return 3 * energy(clipped(product(d.x, clipped(d.layer.weight)))) + clipped(d.h.mean())


@exact
def clipped_cotangents(d):
    return losses.cross_entropy(gx.custom_grad(lambda h: (h, lambda g: gx.clip(g, -0.1, 0.1)))(d.h), d.some)


@exact
def gradient_penalty(d):
    loss = gx.sqrt(losses.cross_entropy(d.h - d.h.mean(0), d.some))
    return loss + gx.square(slopes := gx.grad(loss, d.x)).sum(), slopes


@exact
def a_step_within_the_step(d):
    def loss(weight):
        return gx.sqrt(losses.cross_entropy(d.x @ weight, d.some))

    return loss(d.layer.weight - gx.grad(loss(d.layer.weight), d.layer.weight))


@exact
def gradients_of_each_row(d):
    def slope(x, y):
        return gx.grad(losses.cross_entropy(d.layer(x), y), d.layer.weight)

    return gx.square(gx.vmap(slope)(d.x, d.y).mean(0)).sum(), gx.jvp(d.h.var(), d.layer.weight, gx.ones((4, 3)))


# Each is one line, which the refusal must name.
MIXING |= {
    "contrastive": lambda d: losses.cross_entropy(d.h @ d.h.T, gx.arange(d.batch)),
    "distances": lambda d: abs(d.h[:, None] - d.h[None]).mean(),
    "distances_by_vmap": lambda d: gx.vmap(lambda h: abs(d.h - h).min())(d.h).mean(),
    "nested_vmap": lambda d: gx.vmap(lambda a: gx.vmap(lambda b: a @ b)(d.h).max())(d.h).mean(),
    "first_row": lambda d: (d.h - d.h[0]).sum(),
    "last_rows": lambda d: d.h[1:].mean(),
    "every_other_row": lambda d: d.h[::2].mean(),
    "roll": lambda d: (d.h * gx.roll(d.h, 1, 0)).mean(),
    "flip": lambda d: (d.h * d.h[::-1]).mean(),
    "cumsum": lambda d: gx.cumulative_sum(d.h, 0).mean(),
    "product": lambda d: gx.prod(d.h, 0).sum(),
    "hardest_rows": lambda d: gx.top_k(d.h[:, 0], 2)[0].mean(),
    "rows_by_index": lambda d: (d.h * d.h[d.y]).mean(),
    "scatter_to_rows": lambda d: gx.square(d.h.at[d.y].add(d.h)).mean(),
    "rows_into_a_table": lambda d: gx.zeros((3, 3)).at[d.y].set(d.h).mean(),
    "extra_rows": lambda d: gx.concat([d.h, d.layer.weight]).var(),
    "reshape_across_rows": lambda d: (d.h.reshape(3, -1) * d.h.T).mean(),
    "two_orders": lambda d: (d.h.flatten() * d.h.T.flatten()).mean(),
    "pairs_of_rows": lambda d: d.h.reshape(-1, 6).max(1).mean(),
    "a_table_as_long_as_the_batch": lambda d: (d.h * gx.param(np.ones((99, 3)))[: d.batch]).mean(),
    "host_call": lambda d: (d.h * gx.host_call(np.sort, d.x, like=d.x)[:, 1:]).mean(),
    "row_gradient_of_a_mean": lambda d: gx.vmap(lambda h: gx.grad(h @ d.h.var(0), d.layer.weight))(d.h).sum(),
}
