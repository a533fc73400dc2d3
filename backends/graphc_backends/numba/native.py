"""From LLVM IR to callable machine code, through the cache."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from graphc.errors import GraphcError
from graphc_backends import cache
from graphc_kernels.cpu.target import host


def _machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = host()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, codemodel="jitdefault", jit=True
    )


def _object_code(text: str) -> bytes:
    machine, module = _machine(), llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = host().triple, str(machine.target_data)
    # The code is vectorised and tiled already, so a few passes do all that the full pipeline would.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2)))
    module.verify()  # of the passes too: emitting bad IR would end the process
    _require_symbols(module)
    code: bytes = machine.emit_object(module)
    return code


def _require_symbols(module: Any) -> None:
    """LLVM would link a call of an unknown function to address 0."""
    for function in module.functions:
        name = function.name
        if function.is_declaration and not name.startswith("llvm.") and not llvm.address_of_symbol(name):
            raise GraphcError(f"a kernel calls the function {name}, which this machine's C library does not have")


class Library:
    """Loaded code. It is freed with this object.

    `source` is whatever decides the IR that `write` gives. There, exported names start with "$.", which
    becomes the content's hash, so that no two libraries share a symbol. Code that serves every model is
    `shared`, which its cache entry's name says.
    """

    def __init__(self, source: str, write: Callable[[], str], shared: bool = False) -> None:
        key = cache.key_of(source, host(), llvmlite.__version__, Path(__file__).read_bytes())
        self._prefix = f"graphc_{key}_"
        name = f"shared-{key}" if shared else key
        # The engine comes first, since making one is what shows the process's symbols to LLVM.
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
        code = cache.cached(name, lambda: _object_code(write().replace("@$.", f"@{self._prefix}")))
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self.address = functools.cache(functools.partial(_address, self._engine, self._prefix))

    @staticmethod
    def of(text: str, shared: bool = False) -> "Library":
        return Library(text, lambda: text, shared)


def _address(engine: Any, prefix: str, name: str) -> int:
    address: int = engine.get_function_address(prefix + name)
    assert address, f"{name} is not in the library"
    return address
