"""Sizes as a person would write them.

The canonical form has only `max(p, 0)` and `p // q`. Printing tries each identity that brings back `min`, `max`, `%`,
ceiling division or a conditional, and keeps it if the result is simpler. The text is a Python expression.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

from graphc.graph import sizes
from graphc.graph.sizes import Atom, Dim, Monomial, Size


@functools.lru_cache(maxsize=4096)  # ops word their error messages before they know of an error
def show(dim: Dim) -> str:
    while pending := [atom for monomial in sizes.terms(dim) for atom in monomial if atom.args]:
        outermost = max(pending, key=lambda atom: (sizes.threshold(atom) is not None, len(atom.text), atom.text))
        dim = min(_equivalents(dim, outermost), key=_complexity)
    return _polynomial(dim)


def _complexity(dim: Dim) -> tuple[int, int, int]:
    factors = sizes.terms(dim).values()
    return len(factors), sum(factor < 0 for factor in factors), len(_polynomial(dim))


def _equivalents(dim: Dim, atom: Atom) -> Iterator[Dim]:
    """Ways to write `dim` with printed pieces in place of `atom`."""
    if atom.kind == "clamp":
        yield from (sizes.replace(dim, atom, form) for form in _forms_of_clamp(*atom.args))
    elif (least := sizes.threshold(atom)) is not None:
        count, below, above = _tight(atom.args[0]), sizes.replace(dim, atom, 0), sizes.replace(dim, atom, 1)
        whole = _piece(f"{_tight(below)} if {count} < {least} else {_tight(above)}", "conditional")
        extra = _piece(f"{_tight(above - below)} if {count} >= {least} else 0", "conditional")
        yield min(whole, below + extra, key=lambda form: len(show(form)))
    else:
        yield from _forms_of_division(dim, atom)


def _forms_of_clamp(p: Dim) -> Iterator[Dim]:
    """With p = a - b, max(p, 0) = max(-p, 0) + p = a - min(a, b) = max(a, b) - b."""
    a = sizes.from_terms(term for term in sizes.terms(p).items() if term[1] > 0)
    b = a - p
    pair = ", ".join(map(show, sorted((a, b), key=lambda side: isinstance(side, int))))
    yield _piece(f"max({show(p)}, 0)")
    yield _piece(f"max({show(-p)}, 0)") + p
    yield a - _piece(f"min({pair})")
    yield _piece(f"max({pair})") - b


def _forms_of_division(dim: Dim, atom: Atom) -> Iterator[Dim]:
    a, b = atom.args
    quotient = _piece(f"{_operand(a)}//{_operand(b)}", "infix")

    def ceiling(top: Dim) -> Dim:
        return _piece(f"{_operand(top + b - 1)}//{_operand(b)}", "infix")

    # The canonical form has no negative factor above an int: it holds -n // 4 as 3*n // 4 - n.
    shifts = [0, sizes.from_terms((monomial, 1) for monomial in sizes.terms(a))] if isinstance(b, int) else [0]
    forms = [quotient]
    if sizes.is_nonnegative(b):
        forms += [ceiling(a + 1) - 1, *(shift - ceiling(shift * b - a) for shift in shifts)]
    yield from (sizes.replace(dim, atom, form) for form in forms)

    times, rest = sizes.split_multiples(sizes.replace(dim, atom, quotient), quotient * b)
    for shift in shifts if times != 0 else ():  # b * (a // b) = a - a % b
        yield rest + times * (a - _piece(f"{_operand(a - shift * b)} % {_operand(b)}", "infix"))


def _piece(text: str, kind: str = "call") -> Dim:
    """Finished text as an atom, so that polynomial arithmetic cancels terms around it."""
    return Size({(Atom(text, kind),): 1})


def grouped(dim: Dim) -> str:
    """The text, in parentheses if it has an operator with spaces outside any of its own."""
    text = show(dim)
    loose = any(c == " " and text.count("(", 0, i) == text.count(")", 0, i) for i, c in enumerate(text))
    return f"({text})" if loose else text


def _operand(dim: Dim) -> str:
    text = show(dim)
    return f"({text})" if any(operator in text for operator in "*/-") else grouped(dim)


def _tight(dim: Dim) -> str:
    text = show(dim)
    return grouped(dim) if " if " in text else text


def _polynomial(dim: Dim) -> str:
    terms = sorted(sizes.terms(dim).items(), key=lambda term: (term[1] < 0, not term[0], -len(term[0]), term[0]))
    text = ""
    for monomial, factor in terms:
        sign = (" - " if text else "-") if factor < 0 else " + " if text else ""
        bare = () if sign == "-" else ("infix", "conditional") if len(terms) == 1 else ("infix",)
        text += sign + _term(monomial, abs(factor), bare)
    return text or "0"


def _term(monomial: Monomial, factor: int, bare: tuple[str, ...]) -> str:
    """An atom that is the whole term needs no parentheses if its kind is in `bare`."""
    if factor == 1 and len(monomial) == 1 and monomial[0].kind in bare:
        return monomial[0].text
    texts = [f"({atom.text})" if atom.kind in ("infix", "conditional") else atom.text for atom in monomial]
    return "*".join(texts if factor == 1 and texts else [str(factor), *texts])
