"""Reads the sheets of an Excel workbook as tables."""

import datetime
import itertools
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

from stages.core.errors import UserError
from stages.core.files import csv_rows, plain_text, split_names

_HEADER_ROWS = 20
IsHeader = Callable[[set[str]], bool]


def rows(
    path: Path, is_header: IsHeader, expected: str, unnamed: csv_rows.Unnamed | None, split: str
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yields what `csv_rows.rows` does, from each visible sheet of `split` that has a header."""
    import openpyxl

    with plain_text.opened(path) as first, plain_text.opened(path) as second:
        try:
            values = openpyxl.load_workbook(first, read_only=True, data_only=True)
            formulas = openpyxl.load_workbook(second, read_only=True)
            headers = {
                sheet.title: header
                for sheet in values.worksheets
                if sheet.sheet_state == "visible" and (header := _header(sheet, is_header, unnamed))
            }
            if not headers:
                raise UserError(
                    f"{path}: no visible sheet has a header with known columns in its first "
                    f"{_HEADER_ROWS} rows. {expected}"
                )
            titles = {title: [title] if len(headers) > 1 else [] for title in headers}
            chosen = split_names.choose(titles, split, str(path))
            if skipped := [title for title in values.sheetnames if title not in chosen]:
                print(
                    f"{path}: skipped, as hidden, without known columns or of another split: "
                    f"the sheets {', '.join(skipped)}"
                )
            for title in chosen:
                origin = f"{path}, sheet {title}"
                yield from _rows(values[title], formulas[title], *headers[title], origin)
        except (zipfile.BadZipFile, KeyError, ParseError, ValueError, OSError) as error:
            if getattr(error, "errno", None):  # The disk has failed, not the content.
                raise
            raise UserError(
                f"{path} is truncated or damaged, or has a password. Save it again as .xlsx."
            ) from error


def _header(
    sheet: Any, is_header: IsHeader, unnamed: csv_rows.Unnamed | None
) -> tuple[int, list[str]] | None:
    """Returns the number of the last row above the data, and the columns' plain names."""
    sheet.reset_dimensions()  # Some programs record them wrongly.
    top = enumerate(itertools.islice(sheet.iter_rows(values_only=True), _HEADER_ROWS), 1)
    filled = [(n, cells) for n, row in top if any(cells := [_text(one) for one in row])]
    for index, (number, cells) in enumerate(filled):
        if unnamed and (names := unnamed(cells)):
            return number - 1, names
        # A title such as "Prompts" looks like a header of one column.
        near = filled[index : index + (2 if sum(map(bool, cells)) == 1 else 1)]
        found = [(n, list(map(csv_rows.plain_name, row))) for n, row in near]
        if is_header(set(found[0][1])):
            known = (one for one in reversed(found) if is_header(set(one[1])))
            return max(known, key=lambda one: sum(map(bool, one[1])))
    return None


def _rows(
    values: Any, formulas: Any, above: int, names: list[str], origin: str
) -> Iterator[tuple[str, dict[str, str]]]:
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise UserError(f"{origin}, row {above}: two columns are named {twice[0]!r}. Rename one.")
    formulas.reset_dimensions()
    pairs = zip(
        values.iter_rows(min_row=above + 1), formulas.iter_rows(min_row=above + 1), strict=True
    )
    for number, (row, written) in enumerate(pairs, above + 1):
        for cell, formula in zip(row, written, strict=True):
            uncomputed = formula.data_type == "f" and cell.value is None and cell.data_type == "n"
            if uncomputed or cell.data_type == "e":
                raise UserError(
                    f"{origin}, cell {cell.coordinate}: the formula has no result. "
                    "Mend it in a spreadsheet program and save the file, or store the cell as text."
                )
        cells = [_text(cell.value) for cell in row]
        if "".join(cells).strip() and list(map(csv_rows.plain_name, cells)) != names:
            named = enumerate(itertools.zip_longest(names, cells, fillvalue=""), 1)
            yield f"{origin}, row {number}", {n or f"column_{i}": one for i, (n, one) in named}


def _text(value: Any) -> str:
    from openpyxl.utils.escape import unescape

    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    if isinstance(value, float):
        value = f"{value:.15g}"  # all the digits that a spreadsheet shows
    return "" if value is None else str(unescape(str(value)))
