"""How sizes print."""

import random

import pytest

import graphc as gx
from graphc.graph import sizes

n, m = gx.size("n"), gx.size("m")
long = sizes.reaches(n * m, 100)
TEXTS = {
    "2*m*n + n - 1": n * (2 * m + 1) - 1,
    "5 - n": 5 - n,
    "min(m*n, 65)": sizes.smaller(n * m, 65),
    "min(n, 65)": sizes.smaller(65, n),
    "min(n, m)": sizes.smaller(n, m),
    "max(n, 3)": sizes.larger(n, 3),
    "max(n - 1, 0)": sizes.clamp(n - 1),
    "max(4 - n, 0)": sizes.clamp(4 - n),
    "8*m*min(n, 2)": 8 * m * sizes.smaller(n, 2),
    "n//2": n // 2,
    "m*(n//2)": n // 2 * m,
    "n % 4": n % 4,
    "(n + 1) % m": (n + 1) % m,
    "(-n) % 4": -n % 4,
    "(n + 3)//4": (n + 3) // 4,
    "(n + 7)//8": -(-n // 8),
    "(m + n - 1)//m": (n + m - 1) // m,
    "(m + n - 1)//n": -(-m // n),
    "n if m*n < 100 else 0": n - long * n,
    "0 if m*n < 100 else n": long * n,
}


@pytest.mark.parametrize("text", TEXTS)
def test_sizes_print_as_a_person_writes_them(text):
    assert repr(TEXTS[text]) == text


def test_printing_leaves_the_identity_alone():
    assert sizes.canonical(sizes.smaller(n, 65) // 2 + 1).count("max(n - 65, 0)") == 2


def random_size(rng, depth):
    if not depth:
        return rng.choice([n, m, n, m, 1, 3, 8])
    a, b = random_size(rng, depth - 1), random_size(rng, rng.randrange(depth))
    positive = rng.choice([2, 4, m + 1, sizes.larger(b, 1)])
    switch = sizes.reaches(sizes.clamp(b), 6)
    return rng.choice(
        [a + b, a - b, a * b, a // positive, a % positive, sizes.smaller(a, b), sizes.larger(a, b), a * switch]
    )


def test_the_text_is_a_python_expression_for_the_size():
    rng = random.Random(0)
    for size in [random_size(rng, 3) for _ in range(300)]:
        for values in [{"n": rng.randrange(12), "m": rng.randrange(12)} for _ in range(8)]:
            assert eval(repr(size), {}, values) == sizes.evaluate(size, values), (size, values)
