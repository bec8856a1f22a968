"""Opens users' files, gzipped or not, as lines of text in UTF-8, UTF-16 or Windows-1252."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from stages.core.errors import UserError, first_line

MAX_ROW_CHARS = 2**24
MAX_DEPTH = 32
_PIECE_CHARS = 2**20
_UNDECODED = re.compile("[\udc80-\udcff]")
# Western text never has eight such bytes in a row, unless as a rule of dashes or dots.
_OTHER_SCRIPT = re.compile(r"(?:([\udc80-\udcff])(?!\1)){8}")


def suffix(path: Path) -> str:
    """The one that tells the format: `.csv` for `rows.CSV.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as file:
            gzipped = file.peek(2).startswith(b"\x1f\x8b")
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if gzipped else file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise damaged(path, error) from error
    except OSError as error:
        if error.errno is None:  # Arrow's way of saying that the content is bad
            raise damaged(path, error) from error
        raise UserError(
            f"cannot read {path} ({error.strerror}). Check that it is there, and its permissions."
        ) from error


def damaged(path: Path, error: Exception) -> UserError:
    return UserError(f"{path} is truncated or damaged ({first_line(error)}). Copy it again.")


def too_long(where: str) -> UserError:
    return UserError(
        f"{where}: the row is longer than the limit of {MAX_ROW_CHARS:,} characters. "
        "Look for a quote or bracket that is not closed, or split the row."
    )


def too_deep(where: str) -> UserError:
    return UserError(f"{where}: it is nested deeper than the limit of {MAX_DEPTH}. Flatten it.")


def lines(path: Path, newline: str | None = None) -> Iterator[str]:
    """Each with its line end, `\\n` unless `newline` is "". A very long line comes in pieces."""
    with opened(path) as raw:
        encoding = json.detect_encoding(raw.read(4))  # by the BOM, or by where the zeros are
        raw.seek(0)
        eight_bit = encoding.startswith("utf-8")
        file = io.TextIOWrapper(
            raw, encoding, "surrogateescape" if eight_bit else "strict", newline
        )
        number, first_of = 1, {"UTF-8": 1} if encoding == "utf-8-sig" else {}
        try:
            while line := file.readline(_PIECE_CHARS):
                if "\0" in line:
                    raise _not_text(path, number, "it holds a zero byte, so this is not text")
                if eight_bit and not line.isascii():
                    line = _decoded(line, path, number, first_of)
                yield line.removeprefix("\ufeff")  # Files that were joined have one in each part.
                number += line.endswith(("\n", "\r"))
        except UnicodeError as error:
            raise _not_text(path, number, f"what follows is not valid {encoding}") from error


def whole_lines(path: Path, newline: str | None = None) -> Iterator[str]:
    """For files in which a line is a row, and so has a limit."""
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


def _decoded(line: str, path: Path, number: int, first_of: dict[str, int]) -> str:
    """`line` was read as UTF-8. `first_of` has the first line seen in each encoding."""
    if undecoded := len(_UNDECODED.findall(line)):
        raw = line.encode("utf-8", "surrogateescape")
        high = raw.decode("ascii", "surrogateescape")
        decoded = raw.decode("cp1252", "replace")
        if "\ufffd" in decoded or _OTHER_SCRIPT.search(high):
            raise _not_text(path, number, "it is not UTF-8, UTF-16 or Windows-1252")
        first_of.setdefault("Windows-1252", number)
        if undecoded < len(_UNDECODED.findall(high)) / 2:
            first_of.setdefault("UTF-8", number)
        line = decoded
    else:
        first_of.setdefault("UTF-8", number)
    if len(first_of) > 1:
        mixed = ", and ".join(f"{name} on line {first}" for name, first in first_of.items())
        raise _not_text(path, number, f"the file mixes encodings: {mixed}")
    return line


def _not_text(path: Path, number: int, cause: str) -> UserError:
    return UserError(f"{path}, line {number}: {cause}. Save the file as text in UTF-8.")
