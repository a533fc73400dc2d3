"""Calling a `numba.njit` function from the middle of a plan, without Python.

An adapter, written in LLVM IR with Numba's own code generator, has the kernels' calling convention. It wraps the
inputs as arrays, calls the function's machine code, and copies the results out. It takes the GIL only to hand
Python an exception, or a result that it cannot accept, so that errors are those of any other host call.

This module imports Numba, so it is imported only for a Program that has such a function.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, imputils, types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.core.types.containers import BaseTuple, List
from numba.cpython.listobj import ListInstance
from numba.np.arrayobj import populate_array

from graphc.graph import tree
from graphc.program.memory import View
from graphc.program.program import HostCall
from graphc_backends.numba import opcodes

_WORD = ir.IntType(64)
_POINTER = ir.IntType(8).as_pointer()
_KERNEL = ir.FunctionType(ir.VoidType(), [_WORD.as_pointer(), _WORD, _WORD, _WORD])


class _Target(NamedTuple):
    """A compiled function, and how one call meets it."""

    address: int
    signature: Any
    environment: Any  # the Python objects that its code refers to
    arguments: tuple[Any, ...]  # the type of each, as it is passed
    lengths: tuple[int, ...]  # of the lists among them, which their types do not tell
    inputs: tuple[Any, ...]  # array types, the conditions first
    conditions: int
    outputs: tuple[Any, ...]
    structure: Any  # of the results: nested tuples, with a position in `outputs` for each leaf


def adapter_for(call: HostCall) -> int | None:
    """The adapter's address; None if the function has to be called from Python.

    The adapter's arguments are the address and the shape of each input and output, and then the Python object
    `finish(address of the arguments, result, exception)`.
    """
    host = call.function
    dispatcher: Any = host.function
    if dispatcher.targetoptions.get("parallel"):  # without the GIL, two callers could abort Numba's thread pool
        return None
    inputs, outputs = ([_example(view) for view in views] for views in (call.inputs, call.outputs))
    with global_compiler_lock:
        try:
            given = tuple(map(numba.typeof, tree.refill(host.arguments, inputs[host.conditions :])))
            signature = dispatcher.typingctx.resolve_function_type(numba.typeof(dispatcher), given, {})
            compiled, arguments = dispatcher.overloads[signature.args], dispatcher.fold_argument_types(given, {})[1]
        except Exception:  # such as a typing error: Python's call will raise it, if the call is ever made
            return None
        if compiled.objectmode:
            return None
        target = _Target(
            compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name),
            compiled.signature,
            compiled.environment,
            tuple(arguments),
            tuple(_list_lengths(host.arguments)),
            tuple(map(numba.typeof, inputs)),
            host.conditions,
            tuple(map(numba.typeof, outputs)),
            _as_tuples(tree.refill(host.results, range(len(outputs)))),
        )
        return _adapter(target)


def _example(view: View) -> Any:
    return np.empty((0,) * len(view.shape), view.buffer.dtype)


def _list_lengths(structure: Any) -> Iterator[int]:
    if isinstance(structure, list):
        yield len(structure)
    for part in structure if isinstance(structure, tuple | list) else ():
        yield from _list_lengths(part)


def _as_tuples(structure: Any) -> Any:
    """Numba has no plain dict, so that becomes a mark that no result matches."""
    if isinstance(structure, tuple | list):
        return tuple(map(_as_tuples, structure))
    return dict if isinstance(structure, dict) else structure


@functools.cache  # Numba never frees machine code
def _adapter(target: _Target) -> int:
    context = cpu_target.target_context.subtarget(enable_nrt=True)
    library = context.codegen().create_library("host_call")
    module = library.create_ir_module("host_call")
    function = ir.Function(module, _KERNEL, f"graphc_host_call_{_adapter.cache_info().misses}")
    with context.push_code_library(library):
        _Writer(context, function, target).write()
    library.add_ir_module(module)
    library.add_linking_library(rtsys.library)
    address: int = library.get_pointer_to_function(function.name)
    return address


class _Place(NamedTuple):
    """A contiguous array in the plan's memory."""

    type: Any
    data: Any
    shape: list[Any]


class _Writer:
    def __init__(self, context: Any, function: Any, target: _Target) -> None:
        self.context, self.function, self.target = context, function, target
        self.builder = ir.IRBuilder(function.append_basic_block("entry"))
        self.refused = function.append_basic_block("refused")
        self.words, self.positions = function.args[0], itertools.count()
        self.inputs, self.outputs = [*map(self.place, target.inputs)], [*map(self.place, target.outputs)]
        self.finish = self.word()

    def word(self) -> Any:
        return self.builder.load(cgutils.gep(self.builder, self.words, next(self.positions)))

    def place(self, type_: Any) -> _Place:
        data = self.builder.inttoptr(self.word(), self.context.get_data_type(type_.dtype).as_pointer())
        return _Place(type_, data, [self.word() for _ in range(type_.ndim)])

    def write(self) -> None:
        builder, returns = self.builder, self.target.signature.return_type
        for condition in self.inputs[: self.target.conditions]:
            self.skip_unless(condition)
        status, result = self.call()
        with builder.if_then(status.is_error, likely=False):
            self.hand_over(status, None)
        self.store_tree(self.target.structure, returns, result)
        self.context.nrt.decref(builder, returns, result)
        builder.ret_void()
        builder.position_at_end(self.refused)
        self.hand_over(None, result)

    def skip_unless(self, condition: _Place) -> None:
        """In a branch that is not taken, give zeros."""
        with self.builder.if_then(cgutils.is_null(self.builder, self.builder.load(condition.data))):
            for place in self.outputs:
                cgutils.memset(self.builder, place.data, self.strides(place)[0], 0)
            self.builder.ret_void()

    def strides(self, place: _Place) -> list[Any]:
        """In bytes: the size of the whole array, and then the stride of each axis."""
        strides = [_WORD(self.context.get_abi_sizeof(place.data.type.pointee))]
        for size in reversed(place.shape):
            strides.insert(0, self.builder.mul(size, strides[0]))
        return strides

    def call(self) -> tuple[Any, Any]:
        context, builder, signature = self.context, self.builder, self.target.signature
        places, lengths = iter(self.inputs[self.target.conditions :]), iter(self.target.lengths)
        given = [(type_, self.argument(type_, places, lengths)) for type_ in self.target.arguments]
        values = [context.cast(builder, value, type_, wanted) for (type_, value), wanted in zip(given, signature.args)]
        callee_type = context.call_conv.get_function_type(signature.return_type, signature.args)
        callee = builder.inttoptr(_WORD(self.target.address), callee_type.as_pointer())
        status, result = context.call_conv.call_function(builder, callee, signature.return_type, signature.args, values)
        for type_, value in given:
            context.nrt.decref(builder, type_, value)
        return status, imputils.fix_returning_optional(context, builder, signature, status, result)

    def argument(self, type_: Any, places: Iterator[_Place], lengths: Iterator[int]) -> Any:
        """Arrays are not copied: the Program has made a copy of each input for this call alone."""
        context, builder = self.context, self.builder
        if isinstance(type_, BaseTuple):
            return context.make_tuple(builder, type_, [self.argument(part, places, lengths) for part in type_])
        if isinstance(type_, List):
            items = ListInstance.allocate_ex(context, builder, type_, count := next(lengths))[1]
            items.size = _WORD(count)
            for i in range(count):
                items.inititem(_WORD(i), self.argument(type_.dtype, places, lengths), incref=False)
            return items.value
        if not isinstance(type_, types.Array):  # None, or a default
            return context.get_constant_null(type_)
        place, array = next(places), context.make_array(type_)(context, builder)
        strides = self.strides(place)
        populate_array(array, place.data, place.shape, strides[1:], strides[-1], meminfo=None)
        return array._getvalue()

    def require(self, condition: Any) -> None:
        """Go on if `condition` holds, and otherwise leave the result to Python."""
        accepted = self.function.append_basic_block("accepted")
        self.builder.cbranch(condition, accepted, self.refused)
        self.builder.position_at_end(accepted)

    def items(self, type_: Any, value: Any, count: int) -> Sequence[tuple[Any, Any]]:
        """The type and value of each item of a tuple or list, which must have `count` of them."""
        if isinstance(type_, List):
            items = ListInstance(self.context, self.builder, type_, value)
            self.require(self.builder.icmp_signed("==", items.size, _WORD(count)))
            return [(type_.dtype, items.getitem(_WORD(i))) for i in range(count)]
        if isinstance(type_, BaseTuple) and len(type_) == count:
            return list(zip(type_, cgutils.unpack_tuple(self.builder, value, count)))
        self.require(cgutils.false_bit)
        return []

    def store_tree(self, structure: Any, type_: Any, value: Any) -> None:
        if isinstance(structure, tuple):
            for part, item in zip(structure, self.items(type_, value, len(structure))):
                self.store_tree(part, *item)
        elif isinstance(structure, int):
            self.store(self.outputs[structure], type_, value)
        elif structure is not None or type_ != types.none:
            self.require(cgutils.false_bit)

    def store(self, place: _Place, type_: Any, value: Any) -> None:
        context, builder = self.context, self.builder
        if not isinstance(type_, types.Array) or type_.ndim != place.type.ndim:
            self.require(cgutils.false_bit if place.shape else cgutils.true_bit)
            self.store_element(place, place.data, type_, value)
            return
        array = context.make_array(type_)(context, builder, value)
        for size, wanted in zip(cgutils.unpack_tuple(builder, array.shape), place.shape):
            self.require(builder.icmp_signed("==", size, wanted))
        with cgutils.loop_nest(builder, place.shape, _WORD) as index:
            source = cgutils.get_item_pointer(context, builder, type_, array, index)
            element = context.unpack_value(builder, type_.dtype, source, None if type_.aligned else 1)
            destination = cgutils.get_item_pointer2(context, builder, place.data, place.shape, [], "C", index)
            self.store_element(place, destination, type_.dtype, element)

    def store_element(self, place: _Place, destination: Any, type_: Any, value: Any) -> None:
        """As `dtypes.convert`, it refuses any conversion that does more than round."""
        context, builder, wanted = self.context, self.builder, place.type.dtype
        kinds = (types.Boolean, types.Integer, *[types.Float] * isinstance(wanted, types.Float))
        if not isinstance(type_, kinds):
            self.require(cgutils.false_bit)
            return
        converted = context.cast(builder, value, type_, wanted)
        if (type_, wanted) == (types.float64, types.float32):
            self.require(builder.icmp_unsigned("==", self.is_infinite(value), self.is_infinite(converted)))
        elif isinstance(type_, types.Integer) and type_ != wanted and not isinstance(wanted, types.Float):
            self.require(builder.icmp_unsigned("==", context.cast(builder, converted, wanted, type_), value))
            if not type_.signed and isinstance(wanted, types.Integer):
                self.require(builder.not_(cgutils.is_neg_int(builder, converted)))
        context.pack_value(builder, wanted, converted, destination)

    def is_infinite(self, value: Any) -> Any:
        return self.builder.or_(*(self.builder.fcmp_ordered("==", value, value.type(x)) for x in (np.inf, -np.inf)))

    def hand_over(self, status: Any, result: Any) -> None:
        """Give Python the `result` or, with a `status`, the exception; and return."""
        context, builder = self.context, self.builder
        python = context.get_python_api(builder)
        gil = python.gil_ensure()
        if status is None:
            boxed = self.boxed(python, result)  # null, with an exception set, if it cannot be made
        else:
            context.call_conv.raise_error(builder, python, status)
            boxed = python.get_null_object()
        error = [cgutils.alloca_once_value(builder, python.get_null_object()) for _ in ("type", "value", "traceback")]
        python.err_fetch(*error)
        normalize = ir.FunctionType(ir.VoidType(), [slot.type for slot in error])
        builder.call(cgutils.get_or_insert_function(builder.module, normalize, "PyErr_NormalizeException"), error)
        error_type, exception, traceback = map(builder.load, error)
        address = python.long_from_ssize_t(builder.ptrtoint(self.words, _WORD))
        outcome = [builder.select(cgutils.is_null(builder, x), python.borrow_none(), x) for x in (boxed, exception)]
        returned = python.call_function_objargs(builder.inttoptr(self.finish, _POINTER), [address, *outcome])
        with builder.if_then(cgutils.is_null(builder, returned)):
            self.fail(python)
        for each in (returned, address, boxed, error_type, exception, traceback):
            python.decref(each)  # Py_DecRef, which allows null
        python.gil_release(gil)
        builder.ret_void()

    def fail(self, python: Any) -> None:
        """Move Python's exception to the running call's workspace, as the scheduler does after a Python function."""

        def slot(position: int) -> Any:
            return cgutils.gep(self.builder, self.words, position - opcodes.CALL_WORDS)

        python.err_fetch(*(self.builder.bitcast(slot(opcodes.EXCEPTION + i), _POINTER.as_pointer()) for i in range(3)))
        self.builder.store(_WORD(opcodes.RAISED), slot(opcodes.STATUS))

    def boxed(self, python: Any, result: Any) -> Any:
        environment = self.target.environment
        pointer = self.builder.inttoptr(_WORD(id(environment)), _POINTER)
        manager = python.get_env_manager(environment, self.context.get_env_body(self.builder, pointer), pointer)
        return python.from_native_value(self.target.signature.return_type, result, manager)
