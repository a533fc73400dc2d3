"""The real compiler accepts the kernels, for cards that are not there."""

import re

import numpy as np
import pytest
from gpu_models import attending, stock, two_products

import graphc as gx
from graphc.graph.primitive import PRIMITIVES
from graphc_backends.cupy.code import Code
from graphc_kernels.cuda.target import Target

pytest.importorskip("cuda.bindings")
from graphc_backends.cupy import nvrtc

CARDS = {"T4": Target(75, 40, 64 * 1024), "A100": Target(80, 108, 163 * 1024), "H100": Target(90, 132, 227 * 1024)}


def every_op():
    outputs, inputs = [], [gx.input(dtype, ("n", 5), dtype) for dtype in ("float32", "float64", "int32", "int64")]
    for x in inputs:
        y = x[::-1]
        outputs += [x // y, x % y, abs(-x), gx.maximum(x, y), (x < y) ^ (x == y), x.sum(0), x.max(1), x.sum(1)]
        outputs += [x.astype(other.dtype) for other in inputs] + [x.at[inputs[2][:, 0]].add(y)]
        if x.dtype.kind == "f":
            names = [
                "floor",
                "round",
                *(name for name, op in PRIMITIVES.items() if op.public and op.public.operands == 1),
            ]
            outputs += [getattr(gx, name)(x) for name in sorted(names)] + [gx.atan2(x, y), x**y, gx.ceil(x)]
            outputs += [gx.where(x > 0, gx.trunc(x), -np.inf), gx.softmax(x + gx.random.normal(x.shape), axis=-1)]
        else:
            outputs += [x << y, x >> y, x & y | -(2**31)]
    return gx.compile(inputs, outputs, backend="numpy")


def training_step():
    model = stock(gx.nn.LSTMCell, 128)
    loss = model.results[0].mean()
    return gx.compile([model.xs], loss, gx.optim.Adam(clip_norm=1.0).minimize(loss), backend="numpy")


PROGRAMS = {
    "every op": (every_op, "float32"),
    "lstm 128 with Adam": (training_step, "float32"),
    "lstm 512 in tf32": (lambda: stock(gx.nn.LSTMCell, 512).compiled("numpy"), "tf32"),
    "layer norm in bfloat16": (lambda: stock(gx.nn.LayerNormLSTMCell, 256).compiled("numpy"), "bfloat16"),
    "float64": (lambda: two_products(200, "float64").compiled("numpy"), "float32"),
    "attention": (lambda: attending(64).compiled("numpy"), "float32"),
}


def code_for(name, target):
    make, precision = PROGRAMS[name]
    return Code(make().step.program, target, precision)


@pytest.mark.parametrize("card", ["A100", "H100"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_kernels_compile_and_keep_their_weights_in_registers(name, card):
    code = code_for(name, CARDS[card])
    image, log = nvrtc.compile_module(code.text, CARDS[card].architecture, "--ptxas-options=-v")
    assert image.startswith(b"\x7fELF")
    assert "warning" not in log
    found = re.findall(r"Function properties for (kernel\d+)\n\D*(\d+) bytes stack frame, (\d+) bytes spill", log)
    uses = {name: (int(stack), int(spilled)) for name, stack, spilled in found}
    assert set(uses) == {routine.name for routine in code.routines}
    for stack, spilled in (uses[repeat.routine.name] for repeat in code.repeats):
        assert spilled == 0
        assert stack <= 40  # CUDA's cosine keeps a small array there; weights would take hundreds of bytes


def test_a_card_without_tensor_cores_gets_plain_arithmetic():
    code = code_for("layer norm in bfloat16", CARDS["T4"])
    assert "Staged<Exact<float>" in code.text
    assert nvrtc.compile_module(code.text, 75).image.startswith(b"\x7fELF")


def test_a_card_newer_than_the_compiler_gets_ptx_and_an_older_one_an_error():
    text = code_for("lstm 512 in tf32", CARDS["H100"]).text
    assert b"mma.sync.aligned.m16n8k8" in nvrtc.compile_module(text, 990).image
    with pytest.raises(gx.GraphcError, match=r"compute capability 3\.5"):
        nvrtc.compile_module(text, 35)
