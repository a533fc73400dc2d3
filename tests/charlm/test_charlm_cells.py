"""The cells page: its probes, its numbers, and what a browser makes of it."""

import base64
import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

from charlm_helpers import NUMPY, write
from graphc import charlm
from graphc.charlm import probes, text
from graphc.charlm.alphabet import Alphabet

MARKUP = 'say "a <b>bold</b> 🙂" & </script><!-- {{data}}\n  <img src=x> "again" &amp;\n'
BROWSER = shutil.which("chromium") or shutil.which("google-chrome")


@pytest.mark.parametrize(
    ("probe", "given", "expected"),
    [
        (probes.inside_quotes, 'a "bc" d', "00111000"),
        (probes.inside_quotes, "it's 'a' Al's", "0000011000000"),
        (probes.inside_quotes, "曰「床前」“a”", "01110110"),
        (probes.inside_quotes, '"a\n\n"b"', "0000110"),
        (probes.line_position, "abc\nde", "123012"),
        (probes.indentation, "a\n  b\n\tc\nd", "0012224440"),
    ],
)
def test_probes(probe, given, expected):
    assert "".join(str(int(value)) for value in probe(given)) == expected


def test_ranking_is_by_the_size_of_the_correlation():
    target, noise = np.random.default_rng(0).normal(size=(2, 200))
    ranked = probes.rank(np.array([np.ones(200), noise + target, -3 * target]), target)
    assert [unit for unit, _ in ranked] == [2, 1, 0]
    assert [r for _, r in ranked] == pytest.approx([-1, np.corrcoef(noise + target, target)[0, 1], 0])
    assert probes.rank(noise[None], np.zeros(200)) == []


def page(tmp_path, **options):
    """Of a model whose unit 2 is set by hand to follow the quotes: an opening one flips it, and so does a closing."""
    alphabet = Alphabet("".join(dict.fromkeys(MARKUP.replace("&", ""))))
    model = charlm.Model(charlm.Settings(cell="gru", layers=1, hidden=3, embed=1), alphabet)
    model.embedding.weight.value = [[float(character == '"')] for character in alphabet.characters]
    (cell,) = model.cells
    W, U, b = (each.value.copy() for each in (cell.W, cell.U, cell.b))
    W[:, 2::3], U[:, 2::3], b[2::3] = [0, -40, 0], 0, [20, 20, 10]
    U[2, 8] = -20
    cell.W.value, cell.U.value, cell.b.value = W, U, b
    with pytest.warns(UserWarning, match="AMPERSAND|--start and --length"):
        charlm.write_page(model, write(tmp_path / "t.txt", MARKUP), tmp_path / "cells.html", engine=NUMPY, **options)
    source = (tmp_path / "cells.html").read_text("utf-8")
    return json.loads(re.search(r'type="application/json">([^<]*)</script>', source)[1])


def test_the_page_holds_every_gate_and_finds_the_quote_unit(tmp_path):
    data = page(tmp_path)
    assert data["text"] == MARKUP
    assert [MARKUP[place] for place in data["unknown"]] == ["&", "&"]
    assert [signal["name"] for signal in data["signals"]] == ["h", "reset", "update", "candidate"]
    top = data["rankings"]["Inside quotes"][0]
    assert (top["signal"], top["unit"]) == (0, 2)
    levels = np.frombuffer(base64.b64decode(data["signals"][0]["levels"]), np.uint8).reshape(3, -1)
    assert np.array_equal(levels[2] == 255, probes.inside_quotes(MARKUP.replace("&", "")))


def test_an_excerpt_spans_the_readers_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "PIECE", 4)
    assert page(tmp_path, start=10, length=21)["text"] == MARKUP[10:31]


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium")
def test_a_browser_shows_the_text_as_text_and_colours_it(tmp_path):
    page(tmp_path)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += f" disable-sync dump-dom {'no-sandbox' if hasattr(os, 'geteuid') and os.geteuid() == 0 else ''}"
    command = [BROWSER, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    dom = subprocess.check_output([*command, (tmp_path / "cells.html").as_uri()], timeout=120).decode()
    spans = re.findall(r"<span([^>]*)>([^<]*)</span>", re.search(r'<pre id="text">(.*?)</pre>', dom, re.DOTALL)[1])
    assert [html.unescape(content) for _, content in spans] == list(MARKUP)
    assert ["rgb(240, 104, 84)" in style for style, _ in spans] == probes.inside_quotes(MARKUP).tolist()
    assert "<img" not in dom
