"""Reads the sheets of an Excel workbook as tables."""

import datetime
import itertools
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

from stages.core.data.readers import headers, split_names, unpacking
from stages.core.errors import UserError


def rows(
    path: Path,
    is_known: headers.IsKnown,
    expected: str,
    unnamed: headers.Unnamed | None,
    split: str,
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yields what `csv_rows.rows` does, from each visible sheet of `split` that has a header."""
    import openpyxl

    with unpacking.opened(path) as first, unpacking.opened(path) as second:
        try:
            unpacked = sum(member.file_size for member in zipfile.ZipFile(first).infolist())
            unpacking.require_ratio(path, unpacked, path.stat().st_size)
            values = openpyxl.load_workbook(first, read_only=True, data_only=True)
            formulas = openpyxl.load_workbook(second, read_only=True)
            tables = {
                sheet.title: header
                for sheet in values.worksheets
                if sheet.sheet_state == "visible"
                and (header := _header(path, sheet, is_known, unnamed))
            }
            if not tables:
                raise UserError(
                    f"{path}: no visible sheet has a header with known columns in its first "
                    f"{headers.SEARCHED_ROWS} rows. {expected}"
                )
            titles = {title: [title] if len(tables) > 1 else [] for title in tables}
            chosen = split_names.choose(titles, split, str(path))
            if skipped := [title for title in values.sheetnames if title not in chosen]:
                print(
                    f"{path}: skipped, as hidden, without known columns or of another split: "
                    f"the sheets {', '.join(skipped)}"
                )
            for title in chosen:
                origin = f"{path}, sheet {title}"
                yield from _rows(values[title], formulas[title], tables[title], origin)
        except (zipfile.BadZipFile, KeyError, ParseError, ValueError, OSError) as error:
            if getattr(error, "errno", None):  # The disk has failed, not the content.
                raise
            raise UserError(
                f"{path} is truncated or damaged, or has a password. Save it again as .xlsx."
            ) from error


def _header(
    path: Path, sheet: Any, is_known: headers.IsKnown, unnamed: headers.Unnamed | None
) -> headers.Header | None:
    sheet.reset_dimensions()  # Some programs record them wrongly.
    first = itertools.islice(sheet.iter_rows(values_only=True), headers.SEARCHED_ROWS)
    top = [list(map(_text, row)) for row in first]
    filled = [index for index, cells in enumerate(top) if any(cells)]
    place = f"{path}, sheet {sheet.title}, row"
    return headers.find(lambda index, _: top[index:], filled, [""], is_known, unnamed, place)


def _rows(
    values: Any, formulas: Any, header: headers.Header, origin: str
) -> Iterator[tuple[str, dict[str, str]]]:
    above, names, _ = header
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
        if "".join(cells).strip() and list(map(headers.plain_name, cells)) != names:
            named = enumerate(itertools.zip_longest(names, cells, fillvalue=""), 1)
            yield f"{origin}, row {number}", {n or f"column_{i}": cell for i, (n, cell) in named}


def _text(value: Any) -> str:
    from openpyxl.utils.escape import unescape

    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    if isinstance(value, float):
        value = f"{value:.15g}"  # all the digits that a spreadsheet shows
    return "" if value is None else str(unescape(str(value)))
