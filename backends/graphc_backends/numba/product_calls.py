"""The arguments of the calls that pack and multiply, for one binding of the named sizes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from graphc.graph import sizes
from graphc.graph.sizes import Dim
from graphc.program.arguments import Address, Argument
from graphc.program.program import Product
from graphc_backends.numba import costs
from graphc_backends.numba.phases import Pack
from graphc_kernels.cpu import tuning
from graphc_kernels.cpu.products import Method, Operands

if TYPE_CHECKING:
    from graphc_backends.numba.code import Code

Invocation = tuple[int, Sequence[Argument], int]  # a function, its arguments and its units of work


class ProductCalls:
    def __init__(self, code: Code, value: Callable[[Dim], int], threads: int) -> None:
        self.code, self.value, self.threads = code, value, threads

    def is_packed(self, pack: Pack) -> bool:
        rows = sum(self.value(product.out.shape[0]) for product in pack.users)
        return pack.repeated or rows > tuning.FEW_ROWS * self.threads

    def pack(self, pack: Pack) -> Invocation:
        """The call that packs B. A unit of work is one panel."""
        source, dtype = pack.source, pack.packed.dtype
        depth, columns = map(self.value, source.shape)
        nr = self.code.tiling(dtype).nr_for(columns)
        steps = [stride * dtype.itemsize for stride in source.strides]
        arguments: list[Argument] = [Address(pack.packed), Address.of(source), *steps, depth, columns, nr]
        return self.code.products(dtype).address("pack"), arguments, math.ceil(columns / nr)

    def multiply(self, product: Product, threads: int | None) -> Invocation:
        """The call that multiplies. A unit of work is one row or, if `threads` is given, one block."""
        a, b, dtype = product.a, product.b, product.out.buffer.dtype
        *batch, rows, columns = map(self.value, product.out.shape)
        elements, (method, right) = math.prod(batch), self.right_operand(product)
        height, width, units = 0, 0, rows
        nr = self.code.tiling(dtype).nr_for(columns)
        if not rows * columns * elements:
            units = 0
        elif batch or threads:
            blocks = math.ceil((threads or 1) / elements)
            height, width = costs.product_blocks(rows, columns, nr, blocks) if blocks > 1 else (rows, columns)
            units = elements * math.ceil(rows / height) * math.ceil(columns / width)
        addresses = Address.of(a), right, Address.of(product.out)
        a_strides, b_strides = ([stride * dtype.itemsize for stride in view.strides] for view in (a, b))
        (rs_a, cs_a), (rs_b, cs_b) = a_strides[-2:], b_strides[-2:]
        sized = rows, a.shape[-1], columns, nr, int(method), height, width, len(batch)
        arguments: list[Argument] = [*Operands[Argument](*addresses, rs_a, cs_a, rs_b, cs_b, *sized)]
        arguments += [number for axis in reversed(list(zip(batch, a_strides, b_strides))) for number in axis]
        return self.code.products(dtype).address("multiply"), arguments, units

    def right_operand(self, product: Product) -> tuple[Method, Address]:
        """How and where B is read. The one-row methods round differently, so they never depend on the thread count."""
        pack, method = self.code.phases.pack_of.get(product), self.unpacked_method(product)
        if pack is not None and (pack.repeated or (self.is_packed(pack) and method is Method.from_unpacked)):
            return Method.from_packed, Address(pack.packed)
        return method, Address.of(product.b)

    def unpacked_method(self, product: Product) -> Method:
        a, b, tiling = product.a, product.b, self.code.tiling(product.out.buffer.dtype)
        if self.value(a.shape[-2]) != 1 or tiling.paired:
            return Method.from_unpacked
        if b.strides[-1] == 1 and self.value(b.shape[-1]) > tiling.nr:  # or else a tile reads it in order
            return Method.by_rows
        return Method.by_columns if b.strides[-2] == a.strides[-1] == 1 else Method.from_unpacked

    def weight_bytes(self, product: Product) -> int:
        return self.value(sizes.product(product.b.shape)) * product.b.buffer.dtype.itemsize
