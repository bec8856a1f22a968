"""Opens users' files, compressed or not, as lines of text in UTF-8, UTF-16 or Windows-1252."""

import bz2
import gzip
import io
import itertools
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import charset_normalizer
import pyzstd

from stages.core.errors import UserError, first_line

MAX_ROW_CHARS = 2**24
MAX_DEPTH = 32
_PIECE_CHARS = 2**20
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_SAMPLE_BYTES, _SEARCHED_BLOCKS = 2**20, 256
# By its suffix: how each kind of compressed file begins, and what opens it.
COMPRESSIONS: dict[str, tuple[bytes, Callable[..., Any]]] = {
    ".gz": (rb"\x1f\x8b", gzip.open),
    ".zst": (rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", pyzstd.open),
    ".bz2": (rb"BZh\d1AY&SY", bz2.open),
    ".xz": (rb"\xfd7zXZ\x00", lzma.open),
}


def suffix(path: Path) -> str:
    """Returns the suffix that tells the format: `.csv` for `rows.CSV.gz`."""
    name = Path(path.name.lower().replace(".zstd", ".zst"))
    return Path(name.stem).suffix if name.suffix in COMPRESSIONS else name.suffix


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    """Yields the file's bytes, unzipped. A failure to read them becomes a `UserError`."""
    try:
        with path.open("rb") as file:
            start = file.peek(10)
            fitting = (opener for magic, opener in COMPRESSIONS.values() if re.match(magic, start))
            yield next(fitting, lambda plain: plain)(file)
    except (EOFError, zlib.error, lzma.LZMAError, pyzstd.ZstdError) as error:
        raise damaged(path, error) from error
    except OSError as error:
        if error.errno is None:  # A decoder's way of saying that the content is bad
            raise damaged(path, error) from error
        raise UserError(
            f"cannot read {path} ({error.strerror}). Check that it is there, and its permissions."
        ) from error


def damaged(path: Path, error: Exception) -> UserError:
    """Returns the error for a file that a library could not decode."""
    return UserError(f"{path} is truncated or damaged ({first_line(error)}). Copy it again.")


def too_long(where: str) -> UserError:
    """Returns the error for a row beyond the limit of length."""
    return UserError(
        f"{where}: the row is longer than the limit of {MAX_ROW_CHARS:,} characters. "
        "Look for a quote or bracket that is not closed, or split the row."
    )


def too_deep(where: str) -> UserError:
    """Returns the error for a value beyond the limit of nesting."""
    return UserError(f"{where}: it is nested deeper than the limit of {MAX_DEPTH}. Flatten it.")


def lines(path: Path, newline: str | None = None) -> Iterator[str]:
    """Yields each line with its end, `\\n` unless `newline` is "". A long one comes in pieces."""
    with opened(path) as raw:
        match = charset_normalizer.from_bytes(
            _sample(raw), cp_isolation=_ENCODINGS, threshold=1
        ).best()
        if match is None:
            raise _not_text(path, "it is not UTF-8, UTF-16 or Windows-1252")
        if match.encoding == "cp1252":  # Other 8-bit encodings, and mixtures, look the same.
            print(f"{path} is read as Windows-1252. If it is something else, save it as UTF-8.")
        raw.seek(0)
        file, number = io.TextIOWrapper(raw, match.encoding, newline=newline), 1
        try:
            while line := file.readline(_PIECE_CHARS):
                if "\0" in line:
                    raise _not_text(
                        f"{path}, line {number}", "it holds a zero byte, so this is not text"
                    )
                yield line.removeprefix("\ufeff")  # Files that were joined have one in each part.
                number += line.endswith(("\n", "\r"))
        except UnicodeError as error:
            raise _not_text(
                f"{path}, line {number}", f"what follows is not valid {match.encoding}"
            ) from error


def ended_lines(path: Path) -> Iterator[str]:
    """Yields what `lines` does, with a line end after the last line too."""
    for line, following in itertools.pairwise(itertools.chain(filter(None, lines(path)), [""])):
        yield line if following else line.removesuffix("\n") + "\n"


def whole_lines(path: Path, newline: str | None = None) -> Iterator[str]:
    """Yields lines in one piece each, for files in which a line is a row and so has a limit."""
    line, number = "", 1
    for piece in lines(path, newline):
        line += piece
        if len(line) > MAX_ROW_CHARS:
            raise too_long(f"{path}, line {number}")
        if line.endswith(("\n", "\r")):
            yield line
            line, number = "", number + 1
    if line:
        yield line


def _sample(raw: IO[bytes]) -> bytearray:
    """Returns the first block that is more than plain ASCII, up to the end of a character."""
    blocks = itertools.islice(iter(partial(raw.read, _SAMPLE_BYTES), b""), _SEARCHED_BLOCKS)
    sample = bytearray(next((one for one in blocks if not one.isascii() or b"\0" in one), b""))
    while not sample[-1:].isascii() and (more := raw.read(2)):
        sample += more
    return sample


def _not_text(where: Path | str, cause: str) -> UserError:
    return UserError(f"{where}: {cause}. Save the file as text in UTF-8.")
