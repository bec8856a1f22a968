"""Reads CSV and TSV files as spreadsheets and people write them."""

import csv
import itertools
from collections.abc import Iterator
from pathlib import Path

from stages.core.errors import UserError
from stages.core.files import headers, plain_text

DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # A table of one column needs no quotes around commas.


def rows(
    path: Path, is_known: headers.IsKnown, expected: str, unnamed: headers.Unnamed | None = None
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yields each row's place, and its cells by their columns' plain names.

    Lines above the header and empty rows are passed over. Every cell is text, also `NA`.
    """
    csv.field_size_limit(plain_text.MAX_ROW_CHARS)
    lines = plain_text.whole_lines(path, newline="")
    top = list(itertools.islice(lines, headers.SEARCHED_ROWS))
    above, names, delimiter = _header(path, top, is_known, expected, unnamed)
    reader = csv.reader(
        itertools.chain(top[above:], lines),
        delimiter=delimiter if len(names) > 1 else _NO_DELIMITER,
        skipinitialspace=above > 0 and f"{delimiter} " in top[above - 1],
        strict=True,
    )
    blank = None if len(names) > 1 else DELIMITERS + " "
    while True:
        where = f"{path}, line {above + 1 + reader.line_num}"
        try:
            if (cells := next(reader, None)) is None:
                return
            if not "".join(cells).strip(blank) or list(map(headers.plain_name, cells)) == names:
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


def _header(
    path: Path,
    top: list[str],
    is_known: headers.IsKnown,
    expected: str,
    unnamed: headers.Unnamed | None,
) -> headers.Header:
    def rows_from(index: int, delimiter: str) -> Iterator[list[str]]:
        lines = top[index:] if unnamed else top[index : index + 1]
        return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)

    filled = [index for index, line in enumerate(top) if line.strip(DELIMITERS + " \r\n")]
    if not filled:
        raise UserError(f"{path} is empty. It needs a header and rows. {expected}")
    if found := headers.find(rows_from, filled, DELIMITERS, is_known, unnamed, f"{path}, line"):
        return found
    raise UserError(
        f"{path}, line {filled[0] + 1}: {top[filled[0]].strip()[:80]!r} is not a header with known "
        f"columns, nor is any of the first {headers.SEARCHED_ROWS} lines. {expected}"
    )
