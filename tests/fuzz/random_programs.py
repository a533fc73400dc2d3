"""Random whole programs, written as Python source so that a failing one can be read, shrunk and rerun."""

import math
import random

import numba
import numpy as np

import graphc as gx
from graphc.graph import sizes, walk


def mirror(a):
    a *= 2  # the argument is the function's own
    return a[::-1], len(a)


def hosted(function):
    """An op with two results, from a host call of `mirror` or of its compiled twin."""

    @gx.custom_grad
    def call(a):
        return gx.host_call(function, a, like=(a, gx.zeros((), "int32"))), lambda g: 2 * gx.flip(g[0])

    return call


NAMESPACE = {
    "gx": gx,
    "np": np,
    "in_python": hosted(mirror),
    "in_numba": hosted(numba.njit(mirror)),
    "clamp": lambda size, _: sizes.clamp(size),
}
LITERAL_SIZES = [1, 2, 2, 3, 3, 4, 5, 8, 17, 33, 70]
NAMED_SIZES = [0, 1, 1, 2, 3, 3, 4, 5, 7, 16, 17, 33, 70]
MAX_ELEMENTS = 12_000
MAX_STEPS = 80  # of all enclosing loops together

SMOOTH = [
    *("gx.tanh({})", "gx.sigmoid({})", "gx.sin({})", "gx.cos({})", "gx.softplus({})", "gx.atan({})", "gx.erf({})"),
    *("-{}", "{} * 0.5", "{} + 1", "1 - {}", "{} * 1", "{} * 0", "gx.tanh({}) ** 2", "gx.exp(gx.sin({}))"),
    *("gx.log(gx.sigmoid({}))", "gx.log(1 + gx.exp({}))", "1 / (1 + gx.exp(-{}))", "gx.asinh({})"),
]
ROUGH = [
    *("gx.relu({})", "abs({})", "gx.exp({})", "gx.log({})", "gx.sqrt({})", "gx.log1p({})", "gx.expm1({})", "1 / {}"),
    *("gx.floor({})", "gx.round({})", "gx.sign({})", "{} ** 3", "abs({}) ** 1.5", "gx.clip({}, -1, 1)", "{} > 0"),
    *("gx.isnan({})", "gx.stop_gradient({})", "gx.where({0} > 0, gx.sqrt({0}), 0)", "{} // 2", "{} % 3"),
    *(f"{{}}.astype('{dtype}')" for dtype in ("bool", "int32", "int64", "float32", "float64")),
    *("~{}", "{} >> 1", "{} & 5", "gx.where(gx.random.bernoulli(0.7, {0}.shape), {0}, 0)"),
]
SMOOTH_PAIRS = ["{} + {}", "{} - {}", "{} * {}", "{} * gx.sigmoid({})", "{} / (2 + gx.sin({}))", "gx.logaddexp({}, {})"]
ROUGH_PAIRS = [
    *("{} / {}", "gx.maximum({}, {})", "gx.minimum({}, {})", "{} < {}", "{} == {}", "{} | {}", "{} ^ {}"),
    *("gx.where({0} > 0, {1}, {0})", "gx.where({1} > 0, {0}, -gx.inf)", "gx.hypot({}, {})"),
]
SMOOTH_REDUCTIONS = ["sum", "sum", "mean", "logsumexp", "var"]
ROUGH_REDUCTIONS = ["max", "min", "any", "norm", "std"]
SLICES = [":", ":", ":", "1:", ":-1", "::-1", "::2", "1::3", ":2", "-2:", "-2::-2", "0", "-1", "None"]


class Writer:
    """Writes one program, declaring each line as it goes so that shapes are known.

    A `smooth` program is differentiable everywhere, so that it can be compared with central differences.
    """

    def __init__(self, seed, smooth=False):
        self.rng, self.smooth = random.Random(seed), smooth
        self.bindings = [{name: self.rng.choice(NAMED_SIZES[smooth:]) for name in "nm"} for _ in range(2)]
        self.dims = [*self.rng.sample(LITERAL_SIZES, 2), *self.rng.choices([gx.size("n"), gx.size("m"), 2, 3], k=2)]
        self.dims += [0] * (not smooth and self.rng.random() < 0.04)
        self.header, self.lines, self.depth, self.steps = [], [], 0, 1
        self.values = {**NAMESPACE, "n": gx.size("n"), "m": gx.size("m")}
        self.visible, self.variables = [], []

    def program(self):
        for _ in range(2):
            self.visible.append(self.leaf(self.shape(), "float32"))
        self.block(self.rng.randint(2, 9))
        outputs = [self.visible[-1], self.pick(), self.pick()]
        for _ in range(self.rng.choice([0, 1, 1, 1, 2])):
            outputs += self.attempt(self.training_gradient) or []
        updates = [] if self.smooth else [self.update(name) for name in list(self.variables) if self.chance(0.5)]
        updates += (self.chance(0.1) and not self.smooth and self.attempt(self.sparse_training)) or []
        return [
            "n, m = gx.size('n'), gx.size('m')",
            f"bindings = {self.bindings}",
            "outputs, updates = [], {}",
            *self.header,
            *self.lines,
            *(f"outputs.append({name})" for name in dict.fromkeys(outputs)),
            *updates,
        ]

    # Choosing

    def chance(self, p):
        return self.rng.random() < p

    def largest(self, dim):
        return max(sizes.evaluate(dim, binding) for binding in self.bindings)

    def shape(self):
        while True:
            shape = tuple(self.rng.choices(self.dims, k=self.rng.choice([0, 1, 2, 2, 2, 3, 3])))
            if self.largest(math.prod(shape)) <= MAX_ELEMENTS // 4:
                return shape

    def pick(self, suits=lambda x: True):
        """A visible tensor, more likely a recent one. An IndexError says that none suits."""
        names = [name for name in self.visible if suits(self.values[name])]
        return names[-1 - int(self.rng.expovariate(0.45)) % max(len(names), 1)]

    def pick_tensor(self, suits=lambda x: True):
        name = self.pick(suits)
        return name, self.values[name]

    def axis(self, x):
        return self.rng.choice(range(x.ndim))

    def either(self, smooth, rough):
        return self.rng.choice(smooth if self.smooth or self.chance(0.6) else rough)

    # Writing

    def new_name(self, prefix="v"):
        name = f"{prefix}{len(self.values)}"
        self.values[name] = None
        return name

    def let(self, expression, count=None):
        """Declare an expression, which gives one tensor or a sequence of `count`."""
        value = eval(expression, self.values)
        tensors = [value] if count is None else list(value)
        if any(self.largest(x.size) * self.steps > 4 * MAX_ELEMENTS or x.ndim > 4 for x in tensors):
            raise IndexError("too large")
        names = [self.new_name() for _ in tensors]
        self.values.update(zip(names, tensors))
        self.lines.append(f"{'    ' * self.depth}{names[0] if count is None else listed(names)} = {expression}")
        self.visible += names
        return names[-1]

    def leaf(self, shape, dtype=None):
        """A new input, variable or constant."""
        if self.largest(math.prod(shape)) > MAX_ELEMENTS:
            raise IndexError("too large")
        dtype = dtype or self.either(["float32"], ["float32", "float32", "float64", "int32", "int64", "bool"])
        name = self.new_name()
        kind = self.rng.choice(["input", "state", "constant"]) if all(type(d) is int for d in shape) else "input"
        data = f"np.random.default_rng({len(self.values)}).normal(size={shape})"
        data += "" if "float" in dtype else f".astype('{dtype}')"
        arguments = f"'{name}', {dims(shape)}" if kind == "input" else data
        self.header.append(f"{name} = gx.{kind}({arguments}, dtype='{dtype}')")
        exec(self.header[-1], self.values)
        self.variables += [name] * (kind == "state")
        return name

    def shaped(self, shape, dtype=None):
        """A tensor of this shape: a visible one if there is one."""
        if self.chance(0.7) and any(self.values[name].shape == shape for name in self.visible):
            return self.pick(lambda x: x.shape == shape)
        return self.leaf(shape, dtype)

    def indices(self, size, shape=None):
        """An expression for indices into an axis, some of them negative."""
        if shape is None and not self.smooth and self.chance(0.4):
            source = self.pick(lambda x: x.ndim <= 2)
            return f"{source}.astype('int32') % {dim(size)}"
        shape = self.shape()[:2] if shape is None else shape
        if any(self.values[name].shape == shape and self.values[name].dtype.kind == "i" for name in self.visible):
            return f"{self.pick(lambda x: x.shape == shape and x.dtype.kind == 'i')} % {dim(size)}"
        return f"{self.leaf(shape, 'int32')} % {dim(size)}"

    def fitted(self, like):
        """An expression with the shape and dtype of the tensor `like`, which uses recent work."""
        target = self.values[like]
        if target.ndim and self.chance(0.2) and (changed := self.attempt(lambda: self.rewritten(like))):
            return changed
        name, x = self.pick_tensor()
        if x.shape != target.shape and x.ndim and x.shape[:-1] == target.shape[:-1] and target.ndim:
            name = f"{name} @ {self.weights(x.shape[-1], target.shape[-1])}"
        elif x.shape != target.shape:
            name = f"{like} * 0.5 + gx.sin({name}).sum() * 0.1"
        return f"{self.rng.choice(['', 'gx.tanh', f'{like} + '])}({name}).astype('{target.dtype}')"

    def weights(self, *shape):
        return f"({self.shaped(shape, 'float32')} * 0.25)" if self.chance(0.7) else self.leaf(shape[::-1]) + ".T"

    def update(self, name):
        x = self.values[name]
        aliases = [other for other in self.variables if self.values[other].shape == x.shape]
        options = [self.rng.choice(aliases), f"gx.flip({name})", f"{name}.T.reshape({x.shape})"]
        value = self.rng.choice(options) if self.chance(0.5) else self.attempt(lambda: self.fitted(name)) or name
        return f"updates[{name}] = ({value}).astype('{x.dtype}')"

    def attempt(self, write):
        """Run `write`, leaving no lines behind if what it chose does not fit."""
        before = len(self.lines), len(self.visible), self.depth, self.steps
        try:
            return write()
        except (gx.GraphcError, IndexError):
            del self.lines[before[0] :], self.visible[before[1] :]
            self.depth, self.steps = before[2:]

    def block(self, count):
        weighted = {
            **{self.unary: 5, self.binary: 6, self.reduction: 3, self.along_axis: 2, self.view: 4, self.joined: 2},
            **{self.product: 3 + 2 * self.depth, self.cell: 1 + 4 * self.depth, self.lookup: 2, self.scatter: 1},
            self.host_call: 1,
            **({self.scan: 4, self.vmap: 0.7, self.cond: 1, self.custom: 0.4} if self.depth < 3 else {}),
            **({self.while_loop: 0.8, self.checkpoint: 0.4, self.gradient: 1.5} if self.depth < 2 else {}),
        }
        for write in self.rng.choices(list(weighted), list(weighted.values()), k=count):
            self.attempt(write)

    def function(self, parameters, result, steps=1):
        """The name of a function whose body is written when it is first called.

        `parameters` is a list of lists of names; `result()` gives the expression to return.
        """
        name = self.new_name("f")

        def body(*arguments):
            outer = len(self.visible)
            self.lines.append(f"{'    ' * self.depth}def {name}({', '.join(f'p{i}' for i in range(len(arguments)))}):")
            self.depth, self.steps = self.depth + 1, self.steps * steps
            for i, (names, tensors) in enumerate(zip(parameters, arguments)):
                self.lines.append(f"{'    ' * self.depth}{listed(names)} = p{i}")
                self.values.update(zip(names, tensors))
                self.visible += names
            self.block(self.rng.randint(1, 5))
            expression = result()
            self.lines.append(f"{'    ' * self.depth}return {expression}")
            self.depth, self.steps = self.depth - 1, self.steps // steps
            del self.visible[outer:]
            return eval(expression, self.values)

        self.values[name] = body
        return name

    # Statements

    def unary(self):
        self.let(self.either(SMOOTH, ROUGH).format(self.pick()))

    def binary(self):
        a, x = self.pick_tensor()
        shape = x.shape if self.chance(0.6) else tuple(self.rng.choice([1, d]) for d in x.shape)[self.chance(0.5) :]
        self.let(self.either(SMOOTH_PAIRS, ROUGH_PAIRS).format(*self.rng.sample([a, self.shaped(shape)], 2)))

    def reduction(self):
        a, x = self.pick_tensor(lambda x: x.ndim)
        axes = tuple(self.rng.sample(range(x.ndim), self.rng.randint(1, x.ndim)))
        name = self.either(SMOOTH_REDUCTIONS, ROUGH_REDUCTIONS)
        self.let(f"gx.{name}({a}, axis={axes}, keepdims={self.chance(0.5)})")

    def along_axis(self):
        a, x = self.pick_tensor(lambda x: x.ndim)
        axis = self.axis(x)
        smooth = ["gx.softmax({}, {})", "gx.log_softmax({}, {})", "gx.log(gx.softmax({}, {}))", "gx.flip({}, {})"]
        smooth += ["{0} - gx.mean({0}, {1}, keepdims=True)", "gx.roll({}, 1, {})", "gx.repeat({}, 2, {})"]
        if self.largest(x.shape[axis]) * self.steps <= MAX_STEPS:
            smooth += ["gx.cumulative_sum({}, {})", "gx.prod(gx.cos({}), {})"]
        self.let(self.either(smooth, ["gx.argmax({}, {})", "gx.top_k({}, 2, {})[0]"]).format(a, axis))

    def view(self):
        a, x = self.pick_tensor(lambda x: x.ndim)
        options = [
            *[f"{a}[{', '.join(self.rng.choices(SLICES, k=self.axis(x) + 1))}]"] * 3,
            *[f"{a}.transpose({self.rng.sample(range(x.ndim), x.ndim)})"] * 2,
            f"{a}.reshape({dims(self.rng.sample(x.shape, x.ndim))})",
            f"{a}.reshape({dims([math.prod(x.shape[:2]), *x.shape[2:]])})",
            f"gx.broadcast_to({a}, {dims([self.rng.choice(self.dims), *x.shape])})",
            f"gx.pad({a}, {[(self.rng.randrange(2), self.rng.randrange(3)) for _ in x.shape]})",
        ]
        self.let(self.rng.choice(options))

    def joined(self):
        a, x = self.pick_tensor(lambda x: x.ndim)
        axis = self.axis(x)
        other = self.shaped((*x.shape[:axis], self.rng.choice([x.shape[axis], *self.dims]), *x.shape[axis + 1 :]))
        parts = self.rng.sample([a, other, self.shaped(x.shape)], self.rng.randint(2, 3))
        if self.chance(0.25):
            self.let(f"gx.stack([{a}, {self.shaped(x.shape)}], {axis})")
        elif self.chance(0.3):
            self.let(f"gx.split({a}, [1, 3], {axis})", 3)
        else:
            self.let(f"gx.concat({listed(parts)}, {axis})")

    def product(self):
        a, x = self.pick_tensor(lambda x: x.ndim)
        width = self.rng.choice(self.dims)
        options = [
            lambda: f"{a} @ {self.weights(x.shape[-1], width)}",
            lambda: f"{self.weights(width, x.shape[-2:][0])} @ {a}",
            lambda: f"{a} @ {self.shaped(x.shape[-1:])}",
            lambda: f"{a} @ {self.shaped((*x.shape[:-2], x.shape[-1], width))}",
            lambda: f"{a}.mT @ {self.shaped(x.shape)}",
            lambda: f"gx.einsum('...i,...i->...', {a}, {self.shaped(x.shape)})",
        ]
        self.let(self.rng.choice(options)())

    def cell(self):
        """The spellings that the rewrites of products look for."""
        a, x = self.pick_tensor(lambda x: x.ndim in (1, 2))
        rows, width = self.rng.choice(self.dims), self.rng.choice(self.dims)
        picks = self.indices(rows, x.shape[:-1])
        options = [
            lambda: self.pick(lambda y: y.ndim == x.ndim and y.shape[:-1] == x.shape[:-1]),
            lambda: self.let(f"gx.one_hot({picks}, {dim(rows)})"),
            lambda: self.let(f"{self.leaf((rows, width))}[{picks}]"),
        ]
        both = self.let(f"gx.concat({listed(self.rng.sample([a, self.rng.choice(options)()], 2))}, -1)")
        first, second = (self.weights(self.values[both].shape[-1], x.shape[-1]) for _ in range(2))
        gates = [f"{both} @ {w}" if self.chance(0.7) else f"({w}.T @ {both}.T).T" for w in (first, second)]
        self.let(f"gx.sigmoid({gates[0]}) * gx.tanh({gates[1]})")

    def lookup(self):
        a, x = self.pick_tensor(lambda x: x.ndim)
        axis = self.axis(x)
        size, others = x.shape[axis], (*x.shape[:axis], self.rng.choice([1, 2]), *x.shape[axis + 1 :])
        options = [
            lambda: f"{a}[{self.indices(x.shape[0])}]",
            lambda: f"gx.take({a}, -1 - {self.indices(size)}, {axis})",
            lambda: f"gx.take_along_axis({a}, {self.indices(size, others)}, {axis})",
            lambda: f"{a}[{self.indices(x.shape[0], (3,))}, ..., {self.indices(x.shape[-1], (3,))}]",
        ]
        self.let(self.rng.choice(options)())

    def scatter(self):
        self.let(self.written(self.pick(lambda x: x.ndim)))

    def written(self, a):
        """An expression for `a` with some elements changed."""
        x = self.values[a]
        axis = self.axis(x)
        keys = [
            lambda: self.indices(x.shape[0]),
            lambda: ":, " * axis + self.indices(x.shape[axis], self.rng.choice([(), (1,), (2,)])),
            lambda: ", ".join(self.indices(size, (2,)) if self.chance(0.6) else ":" for size in x.shape),
            lambda: ", ".join(self.rng.choices(SLICES, k=x.ndim)),
        ]
        key = self.rng.choice(keys)()
        values = self.shaped(eval(f"{a}[{key}]", self.values).shape)
        values = f"({values} + {a}[{key}] * 0.5).astype('{x.dtype}')" if self.chance(0.3) else values
        expression = f"{a}.at[{key}].{self.either(['add', 'set'], ['max', 'min'])}({values})"
        eval(expression, self.values)
        return expression

    def rewritten(self, a):
        """As a buffer is used: written once or twice, perhaps only under a condition, and read in between."""
        b = self.let(self.written(a))
        self.let(f"{self.rng.choice([a, b])}[{self.indices(self.values[a].shape[0], (2,))}]")
        b = self.let(self.written(b)) if self.chance(0.4) else b
        return b if self.chance(0.7) else self.let(f"gx.cond({self.condition()}, lambda: {b}, lambda: {a})")

    def condition(self):
        return f"{self.leaf((), 'int32')} > 0" if self.smooth else f"{self.pick()}.sum() > 0"

    def sparse_training(self):
        """An optimizer's updates for a table that is looked up once or twice."""
        rows, width, name = self.rng.choice([17, 70, 300]), self.rng.choice(LITERAL_SIZES), self.new_name()
        self.header.append(f"{name} = gx.param(np.random.default_rng(0).normal(size=({rows}, {width})))")
        exec(self.header[-1], self.values)
        found = [self.let(f"{name}[{self.indices(rows)}]") for _ in range(self.rng.randint(1, 2))]
        loss = self.let(" + ".join(f"gx.sin({x} * {i + 1}).sum()" for i, x in enumerate(found)))
        rule = self.rng.choice(["SGD(0.5", "AdaGrad(0.5, initial_accumulator_value=1", "Adam(0.5, eps=1, lazy=True"])
        return [f"updates |= gx.optim.{rule}, clip_norm={self.rng.choice([None, 1])}).minimize({loss}, {name})"]

    def gradient(self):
        y, output = self.pick_tensor(lambda x: x.dtype.kind == "f")
        reached = set(walk.nodes([output]))
        sources = [k for k, x in self.values.items() if isinstance(x, gx.Tensor) and x in reached and x is not output]
        declared = {line.partition(" ")[0] for line in self.header}
        sources = [k for k in sources if self.values[k].dtype.kind == "f" and k in {*self.visible, *declared}]
        wrt = list(dict.fromkeys(self.rng.choices(sources[: self.rng.choice([4, 8, 99])], k=3)))
        if self.chance(0.15):
            self.let(f"gx.jvp({y}, {wrt[0]}, {self.shaped(self.values[wrt[0]].shape)})")
        elif self.chance(0.3):
            self.let(f"gx.vjp({y}, {listed(wrt)}, {self.shaped(output.shape)})", len(wrt))
        else:
            self.let(f"gx.grad(gx.sin({y}).sum(), {listed(wrt)})", len(wrt))

    def training_gradient(self):
        """The gradient of a loss made from recent work, with respect to most of the floating leaves."""
        terms = dict.fromkeys([self.visible[-1], *(self.pick() for _ in range(4))])
        loss = self.values[self.let(" + ".join(f"gx.sin({name}).sum()" for name in terms))]
        reached, declared = set(walk.nodes([loss])), [line.partition(" ")[0] for line in self.header]
        wrt = [name for name in declared if self.values[name] in reached and self.values[name].dtype.kind == "f"]
        wrt = self.rng.sample(wrt, min(len(wrt), 6))
        self.let(f"gx.grad({self.visible[-1]}, {listed(wrt)})", len(wrt))
        return self.visible[-len(wrt) :]

    def sequences(self):
        """Some tensors of one length, and that length."""
        first, x = self.pick_tensor(lambda x: x.ndim and self.largest(x.shape[0]) * self.steps <= MAX_STEPS)
        more = [self.shaped((x.shape[0], *self.shape()[:2])) for _ in range(self.rng.randrange(2))]
        return [first, *more], x.shape[0]

    def carried(self, carries):
        """An expression for the next carries: usually new work, but also swapped or unchanged ones."""

        def following(name):
            x = self.values[name]
            alike = [k for k in carries if (self.values[k].shape, self.values[k].dtype) == (x.shape, x.dtype)]
            return self.rng.choice(alike) if self.chance(0.15) else self.fitted(name)

        return listed(map(following, carries))

    def scan(self):
        xs, length = self.sequences()
        xs = xs if self.chance(0.85) else []
        init = [self.pick() if self.chance(0.5) else self.leaf(self.shape()[:2]) for _ in range(self.rng.randint(1, 3))]
        init = [f"{name}[0]" if name in xs else name for name in init]
        if self.chance(0.5):  # as a recurrent layer has them
            batch = self.shape()[:1]
            init.append(self.shaped((*batch, self.rng.choice(self.dims))))
            xs.append(self.shaped((length, *batch, self.rng.choice(self.dims))))
            xs.insert(0, self.leaf((length, *batch), "int32"))
        carries, elements = [self.new_name() for _ in init], [self.new_name() for _ in xs]
        step = self.function(
            [carries, elements],
            lambda: f"{self.carried(carries)}, [{self.pick()}, {self.visible[-1]}]",
            max(self.largest(length), 1),
        )
        options = f"length={dim(length)}, reverse={self.chance(0.3)}"
        options += f", checkpoint_every={self.rng.randint(1, 4)}" if self.chance(0.12) else ""
        self.let(f"sum(gx.scan({step}, {listed(init)}, {listed(xs)}, {options}), [])", len(init) + 2)
        self.visible.append(self.visible[-self.rng.randint(1, len(init) + 2)])

    def vmap(self):
        xs, length = self.sequences()
        function = self.function([[self.new_name() for _ in xs]], self.pick, max(self.largest(length), 1))
        self.let(f"gx.vmap({function})({listed(xs)})")

    def checkpoint(self):
        a = self.pick()
        self.let(f"gx.checkpoint({self.function([[self.new_name()]], self.pick)})([{a}])")

    def cond(self):
        a = self.pick()
        branches = [self.function([], lambda: self.fitted(a)) for _ in range(2)]
        self.let(f"gx.cond({self.condition()}, {', '.join(branches)})")

    def while_loop(self):
        init, carries = [self.pick(), self.leaf((), "int32")], [self.new_name(), self.new_name()]
        body = self.function([carries], lambda: f"[{self.fitted(carries[0])}, {carries[1]} + 1]", 4)
        bound = self.rng.choice(["1", "4", "6", "9", "n % 7"])
        self.let(f"gx.while_loop(lambda c: c[1] < 3, {body}, {listed(init)}, {bound})[0]")

    def host_call(self):
        a = self.pick(lambda x: x.dtype.kind == "f")
        self.let(f"{self.rng.choice(['in_python', 'in_numba'])}({a}.flatten())", 2)

    def custom(self):
        """A custom gradient that is the true one, found by `vjp` in the backward function."""
        argument = self.new_name()

        def result():
            y = self.pick(lambda x: x.dtype.kind == "f")
            return f"{y}, lambda g: gx.vjp({y}, [{argument}], g)"

        a = self.pick(lambda x: x.dtype.kind == "f")
        self.let(f"gx.custom_grad({self.function([[argument]], result)})([{a}])")


def listed(items):
    return f"[{', '.join(items)}]"


def dim(size):
    return f"({sizes.canonical(size)})".replace("max(", "clamp(")


def dims(shape):
    return f"({''.join(f'{dim(size)}, ' for size in shape)})"
