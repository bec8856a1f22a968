"""Opens users' files, compressed or not, as lines of text in UTF-8, UTF-16 or Windows-1252."""

import codecs
import io
import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO

from stages.core.errors import UserError
from stages.core.files.unpacking import COMPRESSIONS, opened

MAX_ROW_CHARS = 2**24
MAX_ROW_VALUES = 10**6
MAX_DEPTH = 32
_PIECE_CHARS = 2**20
_BLOCK_BYTES, _SEARCHED_BLOCKS, _SAMPLE_BYTES = 2**20, 256, 2**11
_UTF_8_LETTER = re.compile(rb"[\xc2-\xc5\xd0\xd1][\x80-\xbf]|[\xe2\xe3\xef\xf0][\x80-\xbf]{2}")
_MAC_QUOTE = re.compile(rb"[a-z][\xd3\xd5]")  # In Windows-1252, a capital at the end of a word.
# Bytes that cannot be decoded become a zero, by which their line is found.
codecs.register_error("zero", lambda error: ("\0", error.end))


def suffix(path: Path) -> str:
    """Returns the suffix that tells the format: `.csv` for `rows.CSV.gz`."""
    name = Path(path.name.lower().replace(".zstd", ".zst"))
    return Path(name.stem).suffix if name.suffix in COMPRESSIONS else name.suffix


def too_long(where: str) -> UserError:
    """Returns the error for a row beyond the limit of length."""
    return UserError(
        f"{where}: the row is longer than the limit of {MAX_ROW_CHARS:,} characters. "
        "Look for a quote or bracket that is not closed, or split the row."
    )


def too_many(where: str) -> UserError:
    """Returns the error for a row beyond the limit of values."""
    return UserError(
        f"{where}: the row holds more than the limit of {MAX_ROW_VALUES:,} values. Split it."
    )


def too_deep(where: str) -> UserError:
    """Returns the error for a value beyond the limit of nesting."""
    return UserError(f"{where}: it is nested deeper than the limit of {MAX_DEPTH}. Flatten it.")


def lines(path: Path, newline: str | None = None) -> Iterator[str]:
    """Yields each line with its end, `\\n` unless `newline` is "". A long one comes in pieces."""
    with opened(path) as raw:
        encoding, number = _encoding(raw), 1
        raw.seek(0)
        file = io.TextIOWrapper(raw, encoding, "zero", newline)
        while line := file.readline(_PIECE_CHARS):
            if "\0" in line:
                raise UserError(
                    f"{path}, line {number}: this is not text in {encoding.upper()}. Mend that "
                    "line, or if the file has another encoding, save it as UTF-8."
                )
            yield line.removeprefix("\ufeff")  # Files that were joined have one in each part.
            number += line.endswith(("\n", "\r"))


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


def _encoding(raw: IO[bytes]) -> str:
    """Judges the first block that is not plain ASCII. As UTF-8, another encoding is refused."""
    blocks = itertools.islice(iter(partial(raw.read, _BLOCK_BYTES), b""), _SEARCHED_BLOCKS)
    block = next((block for block in blocks if not block.isascii() or b"\0" in block), b"")
    if block.count(0) <= 1 and not block.startswith((codecs.BOM_LE, codecs.BOM_BE)):
        if block.isascii() or _UTF_8_LETTER.search(block):  # even beside a stray byte
            return "utf-8"
        telling = b"\n".join(line for line in block.splitlines() if not line.isascii())
        first = len(telling) - len(telling.lstrip(bytes(range(128))))
        # With some plain text before them, one or two accents are judged less wildly.
        block = block[:64] + telling[max(0, first - 256) :]
    import chardet  # It takes a while, and few files need it.

    guesses = chardet.detect_all(block[:_SAMPLE_BYTES], True, encoding_era=chardet.EncodingEra.ALL)
    # On a few accents, several encodings are nearly tied.
    likely = [guess for guess in guesses if guess["confidence"] >= 0.8 * guesses[0]["confidence"]]
    for name in (str(guess["encoding"]).lower() for guess in likely):
        if name.startswith(("utf-16", "utf-32")):
            return name
        with suppress(LookupError, UnicodeError):
            if block.decode(name) == block.decode("cp1252") and not _MAC_QUOTE.search(block):
                return "windows-1252"
    return "utf-8"
