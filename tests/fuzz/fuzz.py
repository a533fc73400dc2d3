"""Compare random programs, optimised, with their unoptimised float64 reference.

    python tests/fuzz/fuzz.py 0 2000 --backend numba       seeds 0 to 1999; failures are shrunk and printed
    python tests/fuzz/fuzz.py 0 500 --differences          gradients against central differences instead
    python tests/fuzz/fuzz.py 0 500 --backend numba --share   with even the smallest work cut up for threads

No fixed tolerance suits a random program: some are ill-conditioned, and some sit on a threshold. So the
tolerance is measured. The unoptimised program is run again with a few ulp of random error in each op that
rounds, and a result may be as far from the reference as a small multiple of the farthest such run.
"""

import argparse
import contextlib
import gc
import math
import multiprocessing
import re
import signal
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
from random_programs import NAMESPACE, Writer

import graphc as gx
import graphc_backends.numpy
from graphc.compiler import evaluate
from graphc.compiler.precision import in_float64
from graphc.graph import sizes
from graphc.graph.variable import aligned_empty

ULP = 4
MARGIN = 4
GUARD_BYTES = 4096
UNDERFLOW = 2.0**-102  # below this, a subnormal that is flushed to zero can be more than an ulp
TIME_LIMIT = 120  # seconds
MAX_NOISY_RUNS = 60
EXACT = {"max", "min", "maximum", "minimum", "where", "take", "at", "negative", "abs", "relu", "floor", "round"}
CANCELLING = {"add", "subtract", "sum", "matmul", "scatter"}  # their error scales with the terms, not the result
SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, 100.0, -100.0, 1e-20, 1e20]


class NoisyEvaluation(evaluate.Evaluation):
    rng = np.random.default_rng(0)

    def __init__(self, values, bound):
        super().__init__(values, bound)
        self.flushes = self.rng.random() < 0.5

    def run_node(self, node):
        arrays = [self.values[x] for x in node.inputs]
        if node.op.name in CANCELLING:
            arrays = [self.disturbed(array) for array in arrays]
        value = evaluate.apply(node, arrays, self.bound)
        if node.op.name == "scatter" and node.attrs["combine"] == "add":
            # As the manual says, a short scatter adds up in its own type. Only the reference is always wider.
            value = np.zeros_like(value)
            np.add.at(value, arrays[1], arrays[0])
        exact = node.op.name in EXACT or node.op.kind in ("leaf", "view", "tuple")
        self.values[node] = value if exact else self.disturbed(value)

    def disturbed(self, array):
        if array.dtype.kind != "f":
            return array
        info = np.finfo(array.dtype)
        if self.flushes:
            array = np.where(np.abs(array) < info.tiny, array * 0, array)
        return np.asarray(array * (1 + ULP * info.eps * self.rng.uniform(-1, 1, array.shape)), array.dtype)


@contextlib.contextmanager
def guard_zones():
    """Surround each arena and variable that is made inside with bytes that nothing may change."""
    zones = []

    def guarded_empty(shape, dtype):
        size = math.prod(shape) * dtype.itemsize
        whole = aligned_empty((size + 2 * GUARD_BYTES,), np.dtype(np.uint8))
        whole[:] = 0xFF  # a NaN, or -1: reading it by mistake shows too
        zones.extend([whole[:GUARD_BYTES], whole[-GUARD_BYTES:]])
        return whole[GUARD_BYTES : GUARD_BYTES + size].view(dtype).reshape(shape)

    with (
        mock.patch("graphc.graph.variable.aligned_empty", guarded_empty),
        mock.patch("graphc_backends.numba.context._pages", lambda size: guarded_empty((size,), np.dtype(np.uint8))),
    ):
        yield
    assert all((zone == 0xFF).all() for zone in zones), "memory beside a buffer was written to"


class Program:
    def __init__(self, lines, seed):
        gx.seed(0)
        self.text, self.seed = "\n".join(lines), seed
        self.space = dict(NAMESPACE)
        exec(self.text, self.space)
        self.tensors = [x for x in self.space.values() if isinstance(x, gx.Tensor) and x.op.name == "input"]
        self.tensors = list(dict.fromkeys(self.tensors))
        self.sizes = [self.space["n"], self.space["m"]]
        self.outputs, self.updates = self.space["outputs"], self.space["updates"]

    def arguments(self, binding, special):
        def data(x):
            rng = np.random.default_rng([self.seed, int(x.name[1:])])
            values = rng.normal(size=[sizes.evaluate(dim, binding) for dim in x.shape])
            if x.dtype.kind != "f":
                return np.asarray(values > 0 if x.dtype.kind == "b" else values * 3).astype(x.dtype)
            if special and rng.random() < 0.5:
                values = np.where(rng.random(values.shape) < 0.15, rng.choice(SPECIAL, values.shape), values)
            return np.array(values, x.dtype, order=rng.choice(["C", "F"]))

        return [*map(data, self.tensors), binding["n"], binding["m"]]


@contextlib.contextmanager
def sharing_everything():
    """Random programs are small, so the numba backend would otherwise run them all on one thread."""
    with (
        mock.patch("graphc.runtime.cores.count", lambda: 3),
        mock.patch.multiple("graphc_kernels.cpu.tuning", MIN_TASK_CYCLES=5, TASK_CYCLES=200, FEW_ROWS=3),
        mock.patch("graphc_kernels.cpu.tuning.SPLIT_FROM_TERMS", 1),
        mock.patch("graphc_kernels.cpu.tuning.COPIED_BYTES", 64),
    ):
        yield


@contextlib.contextmanager
def taking_every_branch():
    """Small programs would otherwise select in place of branching, and sweep whole tables."""
    with (
        mock.patch("graphc.compiler.branches._WORTH_A_BRANCH", 0),
        mock.patch("graphc.primitives.lookups._LARGE_TABLE", 0),
    ):
        yield


def check(program, backend):
    """Raise an AssertionError if the optimised program is wrong. Returns how many numbers were compared."""
    inputs, results = [*program.tensors, *program.sizes], [*program.outputs, *program.updates.values()]
    with taking_every_branch() if program.seed % 4 else contextlib.nullcontext():
        function = gx.compile(inputs, program.outputs, program.updates, backend=backend)
    plain = gx.compile(inputs, results, backend="numpy", optimize=False)
    variables = list(dict.fromkeys([*function.variables.values(), *plain.variables.values()]))
    wide = iter(in_float64([*program.tensors, *variables, *results]))
    wide_inputs, wide_variables = [next(wide) for _ in program.tensors], [next(wide) for _ in variables]
    reference = gx.compile([*wide_inputs, *program.sizes], list(wide), backend="numpy", optimize=False)
    start = [np.array(variable.value) for variable in variables]

    def restart():
        for variable, value in zip([*variables, *wide_variables], start * 2):
            variable.value = value

    def rough_runs(arguments):
        for evaluation in [evaluate.Evaluation] + [NoisyEvaluation] * MAX_NOISY_RUNS:
            restart()
            with mock.patch.object(graphc_backends.numpy, "Evaluation", evaluation):
                run = plain(*arguments)
            yield run

    # A one-hot product becomes a lookup, and a mask may travel further, so NaN and inf may rightly go away.
    special = program.seed % 2 and "one_hot" not in program.text
    lenient = re.search("one_hot|grad|vjp|jvp", program.text) is not None
    compared = 0
    for i, binding in enumerate(program.space["bindings"]):
        arguments = program.arguments(binding, special and i)
        restart()
        try:
            expected = reference(*arguments)
        except gx.GraphcError as error:
            with contextlib.suppress(type(error)):
                function(*arguments)
                assert isinstance(error, gx.OutOfRangeError), f"no error: {error}"  # an unused lookup may be dropped
            continue
        found = [*function(*arguments), *(variable.value for variable in program.updates)]
        for given, again in zip(arguments, program.arguments(binding, special and i)):
            np.testing.assert_array_equal(given, again, "an input was changed")
        assert [(x.shape, x.dtype) for x in found] == [(y.shape, x.dtype) for x, y in zip(results, expected)]
        compared += _compare(found, expected, rough_runs(arguments), lenient, binding)
        if not i:
            with contextlib.suppress(gx.OutOfRangeError):  # from an index that the first call has updated
                check_calls(lambda arguments=arguments: function(*arguments), variables, restart, program.seed)
    return compared


def check_calls(call, variables, restart, seed):
    """Two calls at once leave what two in turn do. One that Ctrl-C may stop commits all its updates, or none."""

    def values():
        return _bits(variable.value for variable in variables)

    restart()
    before, first, once, second, twice = values(), _bits(call()), values(), _bits(call()), values()
    restart()
    with ThreadPoolExecutor(2) as pool:
        results = sorted(pool.map(lambda _: _bits(call()), range(2)))
    assert results == sorted([first, second]) and values() == twice, "calls from two threads differ from calls in turn"
    restart()
    handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, 2e-6 * 1.5 ** (seed % 13))
        call()
        time.sleep(0.01)
    signal.signal(signal.SIGALRM, handler)
    assert values() in (before, once), "an interrupted call committed part of its updates"
    restart()
    assert _bits(call()) == first, "an interrupted call spoiled the next"


def _bits(arrays):
    return [np.asarray(array).tobytes() for array in arrays]


def _distance(a, b):
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    with np.errstate(all="ignore"):
        same = (a == b) | (np.isnan(a) & np.isnan(b))
        return np.where(same, 0, np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf))


def _compare(found, expected, rough_runs, lenient, binding):
    errors = [_distance(a, b) for a, b in zip(found, expected)]
    errors = [np.where(lenient & ~np.isfinite(b), 0, error) for error, b in zip(errors, expected)]
    allowed = [np.full(error.shape, UNDERFLOW) for error in errors]
    for run in rough_runs:
        allowed = [np.maximum(old, MARGIN * _distance(a, b)) for old, a, b in zip(allowed, run, expected)]
        wrong = [i for i, error in enumerate(errors) if (error > allowed[i]).any()]
        if not wrong:
            return sum(int((np.isfinite(b) & np.isfinite(limit)).sum()) for b, limit in zip(expected, allowed))
    i = wrong[0]
    place = tuple(np.argwhere(errors[i] > allowed[i])[0].tolist())
    raise AssertionError(
        f"with {binding}, result {i} at {place} is {found[i][place]}, "
        f"not {expected[i][place]} ± {allowed[i][place]:.3g}"
    )


def check_differences(program, backend):
    """Raise unless the gradient of a smooth program agrees with central differences."""
    outputs = [y for y in program.outputs if y.dtype.kind == "f"]
    leaves = [x for x in program.space.values() if isinstance(x, gx.Tensor) and x.op.name in ("input", "variable")]
    feed = dict(zip([*program.tensors, *program.sizes], program.arguments(program.space["bindings"][0], False)))
    wrt = [x for x in dict.fromkeys(leaves) if x.dtype.kind == "f"][:4]
    try:
        values = gx.compile(list(feed), outputs, backend="numpy")(*feed.values())
    except (gx.ShapeError, gx.OutOfRangeError):
        return 0  # the sizes do not suit this program
    if not wrt or not outputs or not all((np.abs(value) < 1e4).all() for value in values):
        return 0
    try:
        gx.check_grad(outputs, wrt, feed, backend=backend)
    except gx.GraphcError:  # a program with steep parts needs a shorter step
        gx.check_grad(outputs, wrt, feed, backend=backend, eps=1e-8, rtol=1e-3, atol=1e-5)
    return len(wrt)


def trial(lines, seed, run):
    """Run a program in a child process, so that a crash is just a failure.

    Returns (None, the number of comparisons), or (the kind of failure, its text).
    """
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def work():
        stage = "declaring"
        try:
            with guard_zones():
                program = Program(lines, seed)
                stage = "running"
                count = run(program)
            sender.send((None, count))
        except Exception as error:
            sender.send((f"{type(error).__name__} while {stage}", traceback.format_exc(limit=-2, chain=False)))
        gc.collect()  # freeing a buffer that was overrun is likely to crash

    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(TIME_LIMIT)
    child.kill()
    return receiver.recv() if child.exitcode == 0 else ("crash", f"exit code {child.exitcode} (None is a hang)")


def shrink(lines, seed, run, kind):
    """A smaller program that fails in the same way."""
    shrunk = True
    while shrunk:
        shrunk = False
        for i in reversed(range(3, len(lines))):
            for candidate in _simpler(lines, i) if i < len(lines) else ():
                if trial(candidate, seed, run)[0] == kind:
                    lines, shrunk = candidate, True
                    break
    return lines


def _simpler(lines, i):
    """The program without line `i` and its block, or with the line's expression cut down to an operand."""
    indent = len(lines[i]) - len(lines[i].lstrip())
    end = next((j for j in range(i + 1, len(lines)) if not lines[j].startswith(" " * (indent + 1))), len(lines))
    yield lines[:i] + lines[end:]
    for item in re.finditer(r"(?<=[\[ ])(?:v\d+, |gx.sin\(v\d+\).sum\(\) \+ )", lines[i]):  # a term of a loss, say
        yield [*lines[:i], lines[i][: item.start()] + lines[i][item.end() :], *lines[i + 1 :]]
    target, _, expression = lines[i].partition(" = ")
    for operand in dict.fromkeys(re.findall(r"(?<!')\bv\d+", expression)):
        if operand != expression and "[" not in target:
            yield [*lines[:i], f"{target} = {operand}", *lines[i + 1 :]]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("start", type=int)
    parser.add_argument("stop", type=int)
    parser.add_argument("--backend", default="numpy")
    parser.add_argument("--differences", action="store_true")
    parser.add_argument("--no-shrink", action="store_true")
    parser.add_argument("--share", action="store_true")
    options = parser.parse_args()

    def run(program):
        with sharing_everything() if options.share else contextlib.nullcontext():
            return (check_differences if options.differences else check)(program, options.backend)

    x = gx.input("x", (2, 2))
    gx.compile([x], x @ x, backend=options.backend)(np.eye(2))  # the children inherit the loaded backend
    gc.freeze()
    failed, counts = [], []
    for seed in range(options.start, options.stop):
        lines = Writer(seed, smooth=options.differences).program()
        kind, result = trial(lines, seed, run)
        if kind is None:
            counts.append(result)
            continue
        failed.append(seed)
        print(f"\n# seed {seed}: {result.splitlines()[-1]:.300}", flush=True)
        if not options.no_shrink:
            lines = shrink(lines, seed, run, kind)
            print(*lines, trial(lines, seed, run)[1], sep="\n")
    print(f"{len(counts)} passed ({sum(counts):,} comparisons; {counts.count(0)} had none); failed: {failed}")
    raise SystemExit(bool(failed))


if __name__ == "__main__":
    main()
