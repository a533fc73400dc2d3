"""Each example runs for a few steps, as a script, on made-up data."""

import math
import re
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"
FILES = {
    "sentiment": "".join(f"Thing {i} is {'very ' * (i % 3)}{['bad', 'good'][i % 2]}.\t{i % 2}\n" for i in range(200)),
    "translation": "".join(f"I have {i} cats{' here' * (i % 2)}.\t我有{i}只猫。\tcredit\n" for i in range(40)),
    "transformer": "To be, or not to be.\n" * 40,
}


@pytest.fixture
def example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(name, content=None, steps=2, backend="numba"):
        if content is not None:
            Path("data.txt").write_bytes(content.encode() if isinstance(content, str) else content)
        files = [] if content is None else ["data.txt"]
        monkeypatch.setattr(sys, "argv", [name, *files, "--steps", str(steps), "--backend", backend])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def scores(output):
    """Each score with its baseline."""
    found = re.findall(r" ([^\s%]+)(?:%| nats a character)? \(baseline, .*: ([^\s%]+)%?\)", output)
    return [(float(score), float(baseline)) for score, baseline in found]


@pytest.mark.parametrize("name", sorted({path.stem for path in EXAMPLES.glob("*.py")} - {"common"}))
def test_an_example_prints_scores_beside_baselines(example, name, backend):
    output = example(name, FILES.get(name), backend=backend)
    assert scores(output) and all(math.isfinite(score + baseline) for score, baseline in scores(output))
    if name in ("valley", "gradient_flow"):
        assert Path(f"{name}.png").read_bytes().startswith(b"\x89PNG")


def test_the_classifier_learns_an_easy_task(example, backend):
    [(accuracy, baseline)] = scores(example("sentiment", FILES["sentiment"], 40, backend))
    assert accuracy == 100 > baseline


def test_the_translator_learns_an_easy_task(example):
    animals = {"cats": "猫", "dogs": "狗", "birds": "鸟", "fish": "鱼"}
    lines = [f"I like {animal} number{i}\t我很喜欢{name}。\n" for i in range(25) for animal, name in animals.items()]
    (greedy, baseline), (beam, _) = scores(example("translation", "".join(lines), 20))
    assert greedy == beam == 100 > baseline


def test_bleu_counts_clipped_matches_and_penalises_brevity(example):
    bleu = runpy.run_path(str(EXAMPLES / "translation.py"))["bleu"]
    assert bleu(["abcde"], [["xy", "abcdf"]]) == pytest.approx(100 * (4 / 5 * 3 / 4 * 2 / 3 * 1 / 2) ** 0.25)
    assert bleu(["aaaaa"], [["aaaa"]]) == bleu(["abcde"], [["abcdf"]])
    assert bleu(["abcd"], [["abcdefgh"]]) == pytest.approx(100 / math.e)


def test_files_from_windows_give_the_same_result(example):
    read_pairs = runpy.run_path(str(EXAMPLES / "common.py"))["read_pairs"]
    Path("data.txt").write_bytes('\ufeff"Cafe\u0301\x85 ok \t1\r\n\r\n"A ""no"""\t"0"\r\n'.encode())
    assert read_pairs(Path("data.txt"), "a label") == [('"Café ok', "1"), ('A "no"', "0")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("sentiment", "Fine.\t1\nBad.,0\n", r"data\.txt, line 2"),
        ("sentiment", "Fine.\tyes\n", "0 or 1"),
        ("sentiment", "Café\t1\n".encode("latin-1"), "not UTF-8"),
        ("translation", "", "too few"),
        ("transformer", "short", "650 are needed"),
    ],
)
def test_bad_data_is_explained(example, name, content, message):
    with pytest.raises(SystemExit, match=message):
        example(name, content)
