"""The char-LM's input: files to tokens, and tokens to windows."""

import re
import tracemalloc
import unicodedata

import numpy as np
import pytest

import graphc as gx
from graphc.charlm import text
from graphc.charlm.alphabet import Alphabet
from graphc.charlm.corpus import Corpus

TEXT = "Café déjà vu,\nViệt 한글 床前 🙂\n\nend é"


def read(tmp_path, data, encoding=None):
    path = tmp_path / "in.txt"
    path.write_bytes(data)
    return "".join(text.read([path], encoding))


@pytest.mark.parametrize("piece", [1, 3, text.PIECE])
@pytest.mark.parametrize("form", ["NFC", "NFD"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("bom", ["", "\ufeff"])
def test_every_spelling_reads_alike(tmp_path, monkeypatch, piece, form, line_end, bom):
    monkeypatch.setattr(text, "PIECE", piece)
    spelled = unicodedata.normalize(form, TEXT).replace("\n", line_end)
    assert read(tmp_path, (bom + spelled).encode()) == text.normalised(spelled) == TEXT


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "gb18030"])
def test_other_encodings_need_the_option(tmp_path, encoding):
    assert read(tmp_path, TEXT.encode(encoding), encoding) == TEXT
    with pytest.raises(gx.GraphcError, match=r"in\.txt.*--encoding"):
        read(tmp_path, TEXT.encode(encoding))


def test_a_bad_byte_is_placed_far_into_a_file(tmp_path):
    with pytest.raises(gx.GraphcError, match=r"0xe9 on line 100001 \(offset 800003\)"):
        read(tmp_path, "café!\r\n".encode() * 100_000 + "café!".encode("cp1252"))


@pytest.mark.parametrize(
    ("data", "encoding", "message"),
    [
        (b"", None, "is empty"),
        (b"\xef\xbb\xbf", None, "is empty"),
        ("plain".encode("utf-16-le"), None, "NUL.*--encoding"),
        (b"plain!", "utf-16", "cannot be read as utf-16"),
        (rb"\ud800", "unicode_escape", "surrogates"),
        (b"plain", "klingon", "--encoding klingon"),
    ],
)
def test_unreadable_files(tmp_path, data, encoding, message):
    with pytest.raises(gx.GraphcError, match=message):
        read(tmp_path, data, encoding)


def test_the_default_text_is_about_a_megabyte():
    assert 900_000 < sum(map(len, text.read(text.default_files()))) < 1_400_000


def test_an_alphabet_has_any_size_and_does_not_depend_on_the_pieces():
    long = "ba" + "".join(map(chr, range(0x10000, 0x10000 + 70_000))) + "ab"
    whole, pieced = Alphabet(), Alphabet()
    tokens = pieced.learn([long[:2], long[2:300], long[300:]])
    assert np.array_equal(tokens, whole.learn([long]))
    assert len(pieced) == 70_002
    assert pieced.decode(tokens) == long


def test_unknown_characters_are_named_and_skipped():
    with pytest.warns(UserWarning, match=r"'é' \(U\+00E9 LATIN SMALL LETTER E WITH ACUTE\)"):
        tokens, unknown = Alphabet("ab").encode(["béaé"], "it")
    assert (tokens.tolist(), unknown) == ([1, 0], {"é": 2})


def test_memory_stays_in_proportion_to_the_file(tmp_path):
    path = tmp_path / "wide.txt"  # one emoji makes a string four bytes a character, and 300 letters a token two
    path.write_bytes(("".join(map(chr, range(0x4E00, 0x4F2C))) + "🙂" + "plain text\r\n" * 10_000).encode() * 100)
    alphabet = Alphabet()
    tracemalloc.start()
    Corpus(alphabet.learn(text.read([path])), 50, 50, 0.05).frequencies(len(alphabet))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * path.stat().st_size


@pytest.mark.parametrize(("size", "batch"), [(1000, 4), (1013, 4), (35, 3), (13, 1)])
def test_an_epoch_covers_the_training_text_in_unbroken_streams(size, batch):
    corpus = Corpus(np.arange(size), 4, 10, 0.1)
    windows = np.array([corpus.window(step) for step in range(corpus.steps_per_epoch)])
    assert windows.shape[1:] == (11, batch)
    assert (np.diff(windows, axis=1) == 1).all()
    assert np.array_equal(windows[1:, 0], windows[:-1, -1])
    assert np.array_equal(np.concatenate([np.unique(windows), corpus.validation]), np.arange(size))
    assert len(corpus.validation) == max(2, round(size / 10))
    assert np.array_equal(corpus.window(corpus.steps_per_epoch), windows[0])


@pytest.mark.parametrize("batch", [1, 2, 3, 50])
@pytest.mark.parametrize("length", [1, 2, 7])
def test_an_epoch_of_a_text_of_any_size_predicts_every_character(batch, length):
    for size in range(length + 1, 60):
        corpus = Corpus(np.arange(size), batch, length, 0)
        targets = np.concatenate([corpus.window(step)[1:] for step in range(corpus.steps_per_epoch)])
        assert (np.diff(targets, axis=0) == 1).all()
        assert np.array_equal(np.unique(targets), np.arange(1, size))


@pytest.mark.parametrize("fraction", [0, 0.001, 0.05, 0.5, 0.99])
def test_a_short_text_is_told_exactly_how_much_is_needed(fraction):
    with pytest.raises(gx.GraphcError, match="has 5 characters") as caught:
        Corpus(np.arange(5), 50, 50, fraction)
    needed = int(re.search(r"at least ([\d,]+)", str(caught.value))[1].replace(",", ""))
    assert Corpus(np.arange(needed), 50, 50, fraction).batch == 1
    with pytest.raises(gx.GraphcError):
        Corpus(np.arange(needed - 1), 50, 50, fraction)
