"""Reading text, a piece at a time, so that a large file is never in memory as one string."""

import sysconfig
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO

from graphc.errors import GraphcError

PIECE = 1 << 18
_DEFAULT_BYTES = 1_000_000
_ADVICE = "name its encoding with --encoding, such as cp1252, utf-16 or gb18030"


def read(paths: Sequence[Path], encoding: str | None = None) -> Iterator[str]:
    """The files' text in order: without a BOM, with "\\n" for every line end, and with composed accents."""
    for path in paths:
        empty = True
        for piece in _composed(_decoded(path, encoding or "utf-8")):
            if "\0" in piece:
                raise GraphcError(f"{path} holds NUL characters: if it is text, {_ADVICE}")
            empty = empty and not piece
            yield piece
        if empty:
            raise GraphcError(f"{path} is empty")


def _decoded(path: Path, encoding: str) -> Iterator[str]:
    try:
        file: TextIO = path.open(encoding=encoding)
    except (LookupError, UnicodeError):
        raise GraphcError(f"--encoding {encoding} is not a text encoding that Python knows") from None
    with file:
        try:
            mark = "\ufeff"
            while piece := file.read(PIECE):
                piece.encode()  # refuses the lone surrogates that a few codecs let through
                yield piece.removeprefix(mark)
                mark = ""
        except UnicodeDecodeError as error:
            place = f"the byte {error.object[error.start]:#04x}"
            if file.seekable():  # a pipe has no position to report
                offset = file.buffer.tell() - len(error.object) + error.start
                place += f" on line {len(path.read_bytes()[: offset + 1].splitlines())} (offset {offset})"
            raise GraphcError(f"{path} cannot be read as {encoding}, because of {place}: {_ADVICE}") from None
        except UnicodeError as error:
            raise GraphcError(f"{path} cannot be read as {encoding}: {error}") from None


def _composed(pieces: Iterator[str]) -> Iterator[str]:
    """Each piece's last letter is held back, since its accents may open the next piece."""
    held = ""
    for piece in pieces:
        text = unicodedata.normalize("NFC", held + piece)
        split = next((i for i in reversed(range(len(text))) if not unicodedata.combining(text[i])), 0)
        yield text[:split]
        held = text[split:]
    yield held


def normalised(text: str) -> str:
    """A string as `read` would give it."""
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


def default_files() -> list[Path]:
    """About a megabyte of text that every Python has: the first modules of its standard library."""
    files, size = [], 0
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        if size < _DEFAULT_BYTES and path.stat().st_size:
            files.append(path)
            size += path.stat().st_size
    if not files:
        raise GraphcError("this Python comes without its library's source: name a FILE to train on")
    return files
