"""Reads CSV and TSV files as spreadsheets and people write them."""

import csv
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

from stages.core.errors import UserError
from stages.core.files import plain_text

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # A table of one column needs no quotes around commas.
_HEADER_LINES = 20
# Given a row of a table that needs no header, its columns' names. None for any other row.
Unnamed = Callable[[list[str]], list[str] | None]


def rows(
    path: Path, is_header: Callable[[set[str]], bool], expected: str, unnamed: Unnamed | None = None
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yields each row's place, and its cells by their columns' plain names.

    Lines above the header and empty rows are passed over. Every cell is text, also `NA`.
    """
    csv.field_size_limit(plain_text.MAX_ROW_CHARS)
    lines = plain_text.whole_lines(path, newline="")
    top = list(itertools.islice(lines, _HEADER_LINES))
    above, delimiter, names, spaced = _find_header(path, top, is_header, expected, unnamed)
    reader = csv.reader(
        itertools.chain(top[above + 1 :], lines),
        delimiter=delimiter if len(names) > 1 else _NO_DELIMITER,
        skipinitialspace=spaced,
        strict=True,
    )
    blank = None if len(names) > 1 else _DELIMITERS + " "
    while True:
        where = f"{path}, line {above + 2 + reader.line_num}"
        try:
            cells = next(reader, None)
            if cells is None:
                return
            if not "".join(cells).strip(blank) or _names(cells) == names:
                continue
            if "".join(cells[len(names) :]).strip():
                raise csv.Error(f"{len(cells)} cells, where the header has {len(names)}")
        except csv.Error as error:
            if "field limit" in str(error):
                raise plain_text.too_long(where) from error
            raise UserError(
                f"{where}: {error}. Put double quotes around each cell that holds "
                f"{delimiter!r}, a line break or a quote, and double the quotes inside it."
            ) from error
        yield where, dict(itertools.zip_longest(names, cells[: len(names)], fillvalue=""))


def plain_name(name: object) -> str:
    """Returns `system_prompt` for `System Prompt`."""
    return "_".join(str(name).casefold().replace("-", " ").split())


def _names(cells: list[str]) -> list[str]:
    return list(map(plain_name, cells))


def _without_header(lines: list[str], unnamed: Unnamed) -> tuple[str, list[str]] | None:
    """The delimiter under which the first row fits, and most others; and the columns' names."""
    found = []
    for delimiter in _DELIMITERS:
        fits = [unnamed(cells) for cells in csv.reader(lines, delimiter=delimiter)]
        if names := fits[0]:  # A comma loses a tie, since sentences and decimals hold them too.
            found.append((sum(map(bool, fits)), delimiter != ",", delimiter, names))
    return max(found)[2:] if found else None


def _find_header(
    path: Path,
    top: list[str],
    is_header: Callable[[set[str]], bool],
    expected: str,
    unnamed: Unnamed | None,
) -> tuple[int, str, list[str], bool]:
    """How many lines lie above the header, its delimiter, its names, and whether it is spaced."""

    def readings(number: int) -> list[tuple[int, str, list[str]]]:
        split = (csv.reader([top[number]], delimiter=d, skipinitialspace=True) for d in _DELIMITERS)
        found = [(number, d, _names(next(r))) for d, r in zip(_DELIMITERS, split, strict=True)]
        return [one for one in found if is_header(set(one[2]))]

    filled = [number for number, line in enumerate(top) if line.strip(_DELIMITERS + " \r\n")]
    for index, number in enumerate(filled):
        if unnamed and (bare := _without_header(top[number:], unnamed)):
            return number - 1, *bare, False
        if not (found := readings(number)):
            continue
        # A title such as "Prompts" looks like a header of one column.
        if sum(map(bool, found[0][2])) == 1 and index + 1 < len(filled):
            found += readings(filled[index + 1])
        best = max(found, key=lambda one: sum(map(bool, one[2])))
        if twice := [name for name in best[2] if name and best[2].count(name) > 1]:
            raise UserError(
                f"{path}, line {best[0] + 1}: two columns are named {twice[0]!r}. Rename one."
            )
        return *best, f"{best[1]} " in top[best[0]]
    if not filled:
        raise UserError(f"{path} is empty. It needs a header and rows. {expected}")
    raise UserError(
        f"{path}, line {filled[0] + 1}: {top[filled[0]].strip()[:80]!r} is not a header with known "
        f"columns, nor is any of the first {_HEADER_LINES} lines. {expected}"
    )
