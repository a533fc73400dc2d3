"""The names that the manual of graphc 0.1.0 shows still exist. Only its plug-in example imported modules that moved."""

import dataclasses
import pkgutil
from pathlib import Path

import pytest

LINES = Path(__file__).with_name("names.txt").read_text().splitlines()[1:]


@pytest.mark.parametrize("line", LINES, ids=lambda line: line.partition(":")[0])
def test_documented_names_exist(line):
    path, names = line.split(":")
    owner = pkgutil.resolve_name(path.replace("gx", "graphc", 1))
    fields = [field.name for field in dataclasses.fields(owner)] if dataclasses.is_dataclass(owner) else []
    declared = {*fields, *getattr(owner, "__annotations__", ())} if isinstance(owner, type) else ()
    assert [name for name in names.split() if not hasattr(owner, name) and name not in declared] == []
