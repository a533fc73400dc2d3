"""Generated code takes its stack once for each call, however long its loops run."""

import subprocess
import sys

import llvmlite.binding as llvm
import pytest

import graphc as gx
from graphc import nn
from graphc_backends.numba import scheduler
from graphc_kernels.cpu import products

LONG_SCAN = """
import threading
import graphc as gx

def run():
    count = gx.scan(lambda x, _: (gx.host_call(lambda a: a + 1, x, like=x), None), gx.zeros(()), length=30_000)[0]
    print(gx.compile([], count)())

threading.stack_size(512 * 1024)  # 32 bytes a step would overflow it
threading.Thread(target=run).start()
"""


def kernel_modules():
    x = gx.input("x", ("time", "batch", 8))
    cell = nn.LSTMCell(8, 16)
    loss = gx.log_softmax(gx.scan(cell, cell.initial(x.shape[1]), x)[1]).cumsum().mean()
    code = gx.compile([x], gx.grad(loss, x)).executor.code
    return [code.text, products.module(code.tiling(x.dtype))]


@pytest.mark.parametrize("modules", [lambda: [scheduler.module()], kernel_modules], ids=["scheduler", "kernels"])
def test_every_alloca_is_in_an_entry_block(modules):
    for text in modules():
        with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
            blocks = [(i, block) for function in module.functions for i, block in enumerate(function.blocks)]
            positions = {i for i, block in blocks for line in block.instructions if line.opcode == "alloca"}
        assert positions == {0}


def test_a_host_call_in_a_long_scan():
    done = subprocess.run([sys.executable, "-c", LONG_SCAN], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (0, "30000.0\n"), done.stderr
