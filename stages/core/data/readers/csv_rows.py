"""Reads CSV and TSV files as spreadsheets and people write them."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from stages.core.data.readers import headers, plain_text
from stages.core.errors import UserError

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
            if _swallows_rows(cells, len(names), delimiter):
                raise csv.Error("a quote that opens here takes in the following rows")
        except csv.Error as error:
            if "field limit" in str(error):
                raise plain_text.too_long(where) from error
            raise UserError(
                f"{where}: {error}. Put double quotes around each cell that holds "
                f"{delimiter!r}, a line break or a quote, and double the quotes inside it."
            ) from error
        yield where, dict(itertools.zip_longest(names, cells[: len(names)], fillvalue=""))


def _swallows_rows(cells: list[str], columns: int, delimiter: str) -> bool:
    """Whether a row of several lines is rather several rows, with stray quotes in two of them."""
    lines = delimiter.join(cells).splitlines()
    whole = len(lines) > 1 and all(line.count(delimiter) == columns - 1 for line in lines)
    # Text often holds commas, but hardly tabs.
    return whole and columns > 1 and (len(cells) < columns or delimiter == "\t")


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
    if header := headers.find(rows_from, filled, DELIMITERS, is_known, unnamed, f"{path}, line"):
        _refuse_markdown(path, top, header.above)
        return header
    raise UserError(
        f"{path}, line {filled[0] + 1}: {top[filled[0]].strip()[:80]!r} is not a header with known "
        f"columns, nor is any of the first {headers.SEARCHED_ROWS} lines. {expected}"
    )


def _refuse_markdown(path: Path, top: list[str], above: int) -> None:
    """A fence above the header has a twin below the rows, and a rule below it is no row."""
    for index, line in enumerate(top[: above + 1]):
        if re.match(r"\s*(```|~~~)" if index < above else r"[\s|]*:?-+:?\s*\|[\s|:-]*$", line):
            raise UserError(
                f"{path}, line {index + 1}: {line.strip()[:40]!r} is Markdown. Keep only the "
                "header and the rows, with nothing before or after them."
            )
