"""A quick run of random whole programs. `python tests/fuzz/fuzz.py START STOP` runs more, and shrinks failures."""

from pathlib import Path

import pytest
from random_programs import Writer

import fuzz
import graphc as gx
from graphc.compiler import loop_rules
from graphc.compiler.rewrite import rule
from graphc.primitives.loops import TOTAL


def _run(seeds, check, backend, smooth=False):
    compared = 0
    for seed in seeds:
        lines = Writer(seed, smooth).program()
        try:
            with fuzz.guard_zones():
                compared += check(fuzz.Program(lines, seed), backend)
        except (AssertionError, gx.GraphcError) as error:
            error.add_note("\n".join([f"# seed {seed}", *lines]))
            raise
    assert compared > len(seeds)


def test_optimised_programs_match_the_reference(backend):
    _run(range({"numpy": 200, "numba": 80}.get(backend, 10)), fuzz.check, backend)


def test_programs_that_are_cut_up_for_threads_match_the_reference():
    with fuzz.sharing_everything():
        _run(range(80, 140), fuzz.check, "numba")


def test_a_program_whose_short_concatenations_llvm_would_join_wrongly():
    lines = Path(__file__).with_name("short_concatenations.txt").read_text().splitlines()
    assert fuzz.check(fuzz.Program(lines, 42202), "numba") > 0


def test_gradients_match_central_differences():
    _run(range(60), fuzz.check_differences, "numpy", smooth=True)


def test_a_slightly_wrong_rewrite_is_caught(monkeypatch):
    @rule(TOTAL)
    def slightly_wrong(node):
        product = loop_rules.total_of_products.apply(node)
        return None if product is None else product * 1.001

    monkeypatch.setattr(loop_rules, "RULES", (slightly_wrong, *loop_rules.RULES))
    with pytest.raises(AssertionError, match="±"):
        _run(range(300), fuzz.check, "numpy")
