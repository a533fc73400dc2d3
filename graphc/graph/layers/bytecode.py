"""Which names a Python function reads, and which of their attributes."""

import dis
import functools
from types import CodeType
from typing import NamedTuple

_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME")
_LOCAL = ("LOAD_FAST", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")  # parts of opcode names
_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR")


class Read(NamedTuple):
    """`self.encoder.weight` is the name "self" with the attributes ("encoder", "weight")."""

    name: str
    is_global: bool
    attributes: tuple[str, ...] = ()


@functools.lru_cache(maxsize=4096)
def reads(code: CodeType) -> tuple[Read, ...]:
    """Each read once, with those that nested functions make of the names that they share with `code`."""
    found: list[Read] = []
    chained = False  # whether the top of the stack is found[-1]
    for each in dis.get_instructions(code):
        if chained and each.opname in _ATTRIBUTE:
            found[-1] = found[-1]._replace(attributes=(*found[-1].attributes, each.argval))
            chained = each.opname != "STORE_ATTR"
        elif each.opname in _GLOBAL or any(part in each.opname for part in _LOCAL):
            names = each.argval if isinstance(each.argval, tuple) else [each.argval]  # Python 3.13 fuses two loads
            found += [Read(name, each.opname in _GLOBAL) for name in names]
            chained = True
        elif each.opname != "EXTENDED_ARG":
            chained = False
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            found += [read for read in reads(inner) if read.is_global or read.name in inner.co_freevars]
    return tuple(dict.fromkeys(found))
