"""Every Python block in the manual runs, and every link in it leads somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        lines_before = "\n" * text.count("\n", 0, block.start(1))
        exec(compile(lines_before + block[1], str(page), "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_architecture_shows_what_the_compiler_prints():
    text, namespace = (ROOT / "docs/architecture.md").read_text(), {}
    exec(compile(BLOCK.search(text)[1], "lstm.py", "exec"), namespace)
    step, (graph, program, plan) = namespace["step"], re.findall(r"^```text\n(.*?)^```", text, re.MULTILINE | re.DOTALL)

    def missing(excerpt, whole):
        lines = iter(whole.splitlines())
        return [line for line in excerpt.splitlines() if line.strip() != "..." and line not in lines]

    assert missing(graph, step.stage("optimize forward")) == missing(program, step.explain()) == []
    unshared = re.compile(r"^ +|^(phase|barrier).*\n", re.MULTILINE)  # the phases depend on the processor
    assert missing(unshared.sub("", plan), unshared.sub("", step.executor.plan(time=50, batch=32))) == []


def test_prose_names_no_file_that_has_moved():
    """In the manual, and in the comments and docstrings of the source."""
    sources = [path for top in ("graphc", "kernels", "backends") for path in (ROOT / top).rglob("*.py")]
    others = [path for top in ("tests", "benchmarks", "examples") for path in (ROOT / top).rglob("*.py")]
    known = "\n".join(f"/{path.relative_to(ROOT).as_posix()}" for path in sources + others) + "\n"
    mentions = {
        (path.name, name) for path in PAGES + sources for name in re.findall(r"\b\w+(?:/\w+)+\.py\b", path.read_text())
    }
    assert len(mentions) > 5
    assert sorted((page, name) for page, name in mentions if f"/{name}\n" not in known) == []
