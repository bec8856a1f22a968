"""Reads the rows of a CSV, JSON, Excel, Parquet or Arrow file, each with its place in the file."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from stages.core.data.readers import csv_rows, json_rows, plain_text, sheet_rows, unpacking
from stages.core.data.readers.headers import IsKnown, Unnamed, plain_name
from stages.core.errors import UserError

_TABLES = (".csv", ".tsv", ".tab")
_JSON = (".json", ".jsonl", ".ndjson")
_WORKBOOKS = (".xlsx", ".xlsm")
_COLUMNAR = (".parquet", ".arrow", ".feather")
STRUCTURED = (*_TABLES, *_JSON, *_WORKBOOKS, *_COLUMNAR)


def read(
    path: Path,
    is_known: IsKnown,
    expected: str,
    unnamed: Unnamed | None = None,
    split: str = "train",
) -> Iterator[tuple[str, Any]]:
    """Yields each row of a structured file after its place. `is_known` judges a row's names.

    `split` chooses among a workbook's sheets.
    """
    if plain_text.suffix(path) in _TABLES:
        yield from csv_rows.rows(path, is_known, expected, unnamed)
    elif plain_text.suffix(path) in _JSON:
        for where, value in json_rows.rows(path):
            lists = []
            if isinstance(value, dict) and not is_known(set(fields(value, where))):
                lists = [cell for cell in value.values() if isinstance(cell, list) and cell]
            if len(lists) == 1 and _holds_known_rows(lists[0], is_known):  # {"data": [...]}
                yield from ((f"{where}, item {n}", row) for n, row in enumerate(lists[0], 1))
            else:
                yield where, value
    elif plain_text.suffix(path) in _WORKBOOKS:
        yield from sheet_rows.rows(path, is_known, expected, unnamed, split)
    elif plain_text.suffix(path) in _COLUMNAR:
        yield from _columnar_rows(path)
    else:
        raise UserError(
            f"{path} has no columns: its name ends in none of {', '.join(STRUCTURED)}. {expected}"
        )


def _holds_known_rows(items: list[Any], is_known: IsKnown) -> bool:
    return isinstance(items[0], dict) and is_known(set(map(plain_name, items[0])))


def require_plain(path: Path, is_known: IsKnown) -> None:
    """Refuses a file that is about to be read as text, if it holds rows with known columns."""
    first = next((line for line in plain_text.lines(path) if line.strip()), "").strip()[:4096]
    kind = None
    if first.startswith(("{", "[")):
        with suppress(UserError, StopIteration):
            row = next(json_rows.rows(path))[1]
            kind = ".jsonl" if _holds_known_rows([row], is_known) else None
    for delimiter in csv_rows.DELIMITERS:
        names = [plain_name(name.strip('" ')) for name in first.split(delimiter)]
        short = all(len(name.split("_")) <= 2 for name in names)
        if len(names) > 1 and short and is_known(set(names)):
            kind = kind or ".csv"
    if kind:
        raise UserError(
            f"{path} holds rows of {'JSON' if kind == '.jsonl' else 'a table'}, but its name says "
            f"that it is plain text. Rename it to end in {kind}."
        )


def without_padding(value: Any, depth: int = 0) -> Any:
    """Returns an Arrow row without the nulls that give all its tools and calls the same fields."""
    if isinstance(value, list):
        return [without_padding(item, depth) for item in value]
    if isinstance(value, dict):
        kept = ((key, item) for key, item in value.items() if item is not None or depth < 2)
        return {key: without_padding(item, depth + 1) for key, item in kept}
    return value


def _columnar_rows(path: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow
    from pyarrow import ipc, parquet

    numbers, unpacked = itertools.count(1), 0
    with unpacking.opened(path) as file:
        try:
            start, size = file.read(6), path.stat().st_size
            file.seek(0)
            if plain_text.suffix(path) == ".parquet":
                table = parquet.ParquetFile(file)
                groups = map(table.metadata.row_group, range(table.num_row_groups))
                unpacking.require_ratio(path, sum(g.total_byte_size for g in groups), size)
                batches = table.iter_batches(batch_size=16)
            elif start == b"ARROW1":
                reader = ipc.open_file(file)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = ipc.open_stream(file)
            for batch in batches:
                unpacking.require_ratio(path, unpacked := unpacked + batch.nbytes, size)
                for row in batch.to_pylist():
                    yield f"{path}, row {next(numbers)}", without_padding(row)
        except (pyarrow.ArrowException, UnicodeError) as error:
            raise unpacking.damaged(path, error) from error


def fields(row: dict[Any, Any], where: str) -> dict[str, Any]:
    """Returns the row with plain column names."""
    lowered = {plain_name(name): value for name, value in row.items()}
    if len(lowered) < len(row):
        raise UserError(
            f"{where}: two of {column_list(row)} differ only in letter case or spacing. Rename one."
        )
    return lowered


def column_list(row: dict[Any, Any]) -> str:
    """Returns the row's column names, for a message."""
    return ", ".join(map(str, row))[:200]
