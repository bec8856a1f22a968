"""Opens users' files, compressed or not, as lines of text in UTF-8, UTF-16 or Windows-1252."""

import codecs
import io
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import chardet

from stages.core.data.readers.unpacking import COMPRESSIONS, opened
from stages.core.errors import UserError

MAX_ROW_CHARS = 2**24
MAX_ROW_VALUES = 10**6
MAX_DEPTH = 32
_PIECE_CHARS = 2**20
_SAMPLE_BYTES = 2**24
# What people's programs save. With rarer ones, chardet finds too many ties on a few accents.
_CANDIDATES = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "ascii", "mac-roman"),
    *(f"cp{page}" for page in (874, 932, 949, *range(1250, 1258))),
    *("gb18030", "big5hkscs", "euc-jp", "koi8-r"),
)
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
        first_lines: dict[bool, int] = {}
        raw.seek(0)
        file = io.TextIOWrapper(raw, encoding, "zero", newline)
        while line := file.readline(_PIECE_CHARS):
            if "\0" in line:
                raise UserError(
                    f"{path}, line {number}: this is not text in {encoding.upper()}, as it has a "
                    "stray byte or a NUL. Mend that line, or if the file has another encoding, "
                    "save it as UTF-8."
                )
            if encoding == "windows-1252" and not line.isascii():
                # Nearly any bytes are Windows-1252, also those of UTF-8 with one that is stray.
                is_utf_8 = "\0" not in line.encode(encoding).decode("utf-8", "zero")
                first_lines.setdefault(is_utf_8, number)
                if len(first_lines) > 1:
                    raise UserError(
                        f"{path}, line {first_lines[False]}: this is not text in UTF-8, as line "
                        f"{first_lines[True]} is. Mend that line, or save the file as UTF-8."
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
    """Returns what chardet finds, if that is read here. As UTF-8, any other encoding is refused."""
    if chardet.__version__.startswith("6."):  # It takes some UTF-8 for Windows-1252.
        raise UserError(
            "reading files needs chardet 7, and installing lm-eval has put an older one in its "
            "place. Run `pip install --upgrade chardet`. lm-eval works with it, though pip warns."
        )
    sample = raw.read(_SAMPLE_BYTES)
    guess = chardet.detect(sample, max_bytes=_SAMPLE_BYTES, include_encodings=_CANDIDATES)
    name = (guess["encoding"] or "utf-8").lower()
    if name.startswith(("utf-16", "utf-32")):
        return name
    # Code pages share most accents, so one that gives the same text is as good as Windows-1252.
    is_western = sample.decode(name, "replace") == sample.decode("cp1252", "replace")
    return "windows-1252" if is_western and not sample.isascii() else "utf-8"
