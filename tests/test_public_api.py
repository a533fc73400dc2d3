"""What `help`, an editor and `import *` make of the public names."""

import functools
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hatchling.metadata.core import ProjectMetadata
from hatchling.plugin.manager import PluginManager

import graphc as gx

SUBPACKAGES = ["nn", "nn.init", "optim", "losses", "random", "debug", "parallel", "charlm", "backend"]
PACKAGES = [gx, *(importlib.import_module(f"graphc.{name}") for name in SUBPACKAGES)]
each_package = pytest.mark.parametrize("package", PACKAGES, ids=lambda package: package.__name__)


def is_ours(value):
    return (inspect.isroutine(value) or inspect.isclass(value)) and value.__module__.startswith("graphc")


def members(cls):
    """The public methods and properties of a class, inherited ones included, as plain functions."""
    for name in dir(cls):
        member = inspect.getattr_static(cls, name)
        if isinstance(member, property | functools.cached_property):
            member = member.fget if isinstance(member, property) else member.func
        member = getattr(member, "__func__", member)
        if not name.startswith("_") and inspect.isfunction(member) and is_ours(member):
            yield name, member


def faults(name, value, doc):
    if value.__name__ != name or "<" in value.__qualname__:
        yield f"is called {value.__qualname__}"
    if not doc or doc.startswith(f"{name}("):  # a dataclass makes one up from its fields
        yield "has no docstring"
    if inspect.isfunction(value) and {"args", "kwargs"} & set(inspect.signature(value).parameters):
        yield "does not name its parameters"


@each_package
def test_callables_have_a_name_a_signature_and_a_docstring(package):
    found, docs = [], {}
    for name in package.__all__:
        if is_ours(value := getattr(package, name)):
            found += [f"{name} {fault}" for fault in faults(name, value, value.__doc__)]
            if docs.setdefault(value.__doc__, name) != name:
                found.append(f"{name} has the docstring of {docs[value.__doc__]}")
            for key, member in members(value) if inspect.isclass(value) else ():
                doc = member.__doc__ or inspect.getdoc(getattr(value, key))  # an override keeps its base's contract
                found += [f"{name}.{key} {fault}" for fault in faults(key, member, doc)]
    assert found == []
    assert docs


@pytest.mark.parametrize("package", [each for each in PACKAGES if hasattr(each, "__path__")], ids=lambda p: p.__name__)
def test_all_lists_what_a_package_gathers(package):
    gathered = {name for name, value in vars(package).items() if is_ours(value) and not name.startswith("_")}
    assert gathered <= set(package.__all__)
    assert len(set(package.__all__)) == len(package.__all__)


def test_a_star_import_gives_the_api_and_no_internals():
    names = {}
    exec("from graphc import *", names)
    assert {"tanh", "scan", "compile", "Tensor", "float32", "nn", "optim", "fit"} <= set(names)
    modules = {name for name, value in names.items() if inspect.ismodule(value)}
    assert modules == {"debug", "losses", "nn", "optim", "random"}


def test_the_build_and_the_command_give_the_version():
    assert re.fullmatch(r"\d+\.\d+\.\d+(\.dev\d+)?", gx.__version__)
    assert ProjectMetadata(str(Path(__file__).parent.parent), PluginManager()).version == gx.__version__
    printed = subprocess.check_output([sys.executable, "-m", "graphc", "--version"], text=True)
    assert printed == f"graphc {gx.__version__}\n"
