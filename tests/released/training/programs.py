"""The programs behind the files here. `python programs.py`, under graphc 0.1.0 (commit d64a7a1), wrote them."""

import json
from pathlib import Path

import numpy as np

import graphc as gx

HERE = Path(__file__).parent
X = np.random.RandomState(0).normal(size=(24, 2)).astype("float32")
Y = X[:, :1] * X[:, 1:]
BATCHES = list(zip(np.split(X, 8), np.split(Y, 8)))
SAVED_AFTER = 4
OPTIMIZERS = {
    "scheduled": lambda: gx.optim.Adam(gx.optim.cosine_decay(0.1, 10), average=0.5),
    "accumulating": lambda: gx.optim.Nadam(0.1, accumulate=3, clip_norm=1.0),
}


def model():
    gx.seed(3)
    layers = gx.nn.Linear(2, 2), gx.nn.BatchNorm(2), gx.tanh, gx.nn.Linear(2, 2), gx.nn.Dropout(0.2), gx.nn.Linear(2, 1)
    return gx.nn.Sequential(*layers)


def training_step(optimizer):
    net, x, y = model(), gx.input("x", ("batch", 2)), gx.input("y", ("batch", 1))
    loss = gx.losses.squared(net(x, training=True), y)
    return net, gx.compile([x, y], loss, optimizer.minimize(loss), backend="numpy")


def fit(path, epochs, **options):
    net = model()

    def objective(x, y, training):
        return gx.losses.squared(net(x, training=training), y)

    options |= {"batch_size": 6, "validation": (X, Y), "checkpoint": path, "backend": "numpy", "progress": False}
    return gx.fit(objective, (X, Y), gx.optim.Adam(0.05), epochs=epochs, **options)


if __name__ == "__main__":
    expected = {}
    for name, make in OPTIMIZERS.items():
        net, step = training_step(make())
        for batch in BATCHES[:SAVED_AFTER]:
            step(*batch)
        gx.save(HERE / f"{name}.safetensors", step.variables)
        expected[name] = [float(step(*batch)) for batch in BATCHES[SAVED_AFTER:]]
    gx.save(HERE / "model.safetensors", net.variables, {"classes": ["no", "yes"]})
    expected["model"] = net(X[:3], training=False).eval().ravel().tolist()
    for name, options in {"fit": {}, "fit_patience": {"patience": 9}}.items():
        (HERE / f"{name}.safetensors").unlink(missing_ok=True)
        fit(HERE / f"{name}.safetensors", 2, **options)
        expected[name] = fit(None, 4, **options).validation["loss"]
    (HERE / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
