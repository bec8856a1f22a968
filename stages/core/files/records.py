"""Reads the rows of a CSV, JSON or Parquet file, each with its place in the file."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from stages.core.base.errors import UserError
from stages.core.files import csv_rows, json_rows, plain_text

_TABLES = (".csv", ".tsv", ".tab")
_JSON = (".json", ".jsonl", ".ndjson")
STRUCTURED = (*_TABLES, *_JSON, ".parquet")


def read(
    path: Path,
    is_known: Callable[[set[str]], bool],
    expected: str,
    unnamed: csv_rows.Unnamed | None = None,
) -> Iterator[tuple[str, Any]]:
    """Yields each row of a structured file after its place. `is_known` judges a row's names."""
    if plain_text.suffix(path) in _TABLES:
        yield from csv_rows.rows(path, is_known, expected, unnamed)
    elif plain_text.suffix(path) in _JSON:
        for where, value in json_rows.rows(path):
            lists = []
            if isinstance(value, dict) and not is_known(set(fields(value, where))):
                lists = [one for one in value.values() if isinstance(one, list) and one]
            if len(lists) == 1 and _holds_known_rows(lists[0], is_known):  # {"data": [...]}
                yield from ((f"{where}, item {n}", one) for n, one in enumerate(lists[0], 1))
            else:
                yield where, value
    elif plain_text.suffix(path) == ".parquet":
        yield from _parquet_rows(path)
    else:
        raise UserError(
            f"{path} has no columns: its name ends in none of {', '.join(STRUCTURED)}. {expected}"
        )


def _holds_known_rows(items: list[Any], is_known: Callable[[set[str]], bool]) -> bool:
    return isinstance(items[0], dict) and is_known(set(map(csv_rows.plain_name, items[0])))


def _parquet_rows(path: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow
    from pyarrow import parquet

    with plain_text.opened(path) as file:
        try:
            batches = parquet.ParquetFile(file).iter_batches(batch_size=64)
            rows = (row for batch in batches for row in batch.to_pylist())
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
        except (pyarrow.ArrowException, UnicodeError) as error:
            raise plain_text.damaged(path, error) from error


def fields(row: dict[Any, Any], where: str) -> dict[str, Any]:
    """Returns the row with plain column names."""
    lowered = {csv_rows.plain_name(name): value for name, value in row.items()}
    if len(lowered) < len(row):
        raise UserError(
            f"{where}: two of {column_list(row)} differ only in letter case or spacing. Rename one."
        )
    return lowered


def column_list(row: dict[Any, Any]) -> str:
    """Returns the row's column names, for a message."""
    return ", ".join(map(str, row))[:200]
