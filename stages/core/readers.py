"""Reads users' text: files, hub data sets and lists of prompts."""

import csv
from collections.abc import Iterator
from pathlib import Path

from stages.core.errors import UserError, first_line

_STRUCTURED = {".csv", ".tsv", ".json", ".jsonl", ".parquet", ".gz", ".zip", ".yaml", ".yml"}


def text_lines(path: Path) -> Iterator[str]:
    """The lines of a plain text file, each with its line end."""
    if path.suffix.lower() in _STRUCTURED:
        raise UserError(
            f"{path}: {path.suffix} files are not read here. Save the text as a plain .txt file."
        )
    return _decoded_lines(path)


def _decoded_lines(path: Path, newline: str | None = None) -> Iterator[str]:
    # Bytes that are not UTF-8 become surrogates, so that the error can name their line.
    with path.open(encoding="utf-8-sig", errors="surrogateescape", newline=newline) as file:
        for number, line in enumerate(file, 1):
            if "\0" in line or line.encode(errors="ignore").decode() != line:
                raise UserError(f"{path}, line {number}: not UTF-8 text. Save the file as UTF-8.")
            yield line


def hub_lines(
    name: str, revision: str, config: str | None, split: str, column: str
) -> Iterator[str]:
    """The lines of one column of a hub data set, streamed."""
    import datasets
    import httpx

    try:
        rows = datasets.load_dataset(name, config, split=split, revision=revision, streaming=True)
    except (OSError, ValueError, RuntimeError, httpx.HTTPError) as error:
        raise UserError(
            f"cannot open the data set {name}: {error}\n"
            "Check data.source, data.config, data.split and the connection."
        ) from error
    try:
        for row in rows:
            if column not in row or not isinstance(row[column], str | None):
                choices = ", ".join(k for k, value in row.items() if isinstance(value, str | None))
                raise UserError(
                    f"{name} has no text column {column!r}. "
                    f"Set data.column to one of its text columns: {choices or 'it has none'}."
                )
            yield from (f"{line}\n" for line in (row[column] or "").splitlines())
    except (OSError, httpx.HTTPError) as error:
        raise UserError(
            f"reading {name} broke off ({first_line(error)}). Check the connection and run again."
        ) from error


def csv_columns(path: Path, *columns: str) -> list[list[str]]:
    """The named columns of a CSV file with a header. A cell that says `NA` stays text."""
    reader = csv.DictReader(_decoded_lines(path, newline=""), strict=True)
    try:
        reader.fieldnames = [name.strip().lower() for name in reader.fieldnames or []]
        if missing := [name for name in columns if name not in reader.fieldnames]:
            raise UserError(
                f"{path} has no column {missing[0]!r}. Its first line must be a "
                f"comma-separated header with: {', '.join(columns)}."
            )
        rows = []
        for row in reader:
            if None in row:
                raise csv.Error("more cells than the header has")
            rows.append(row)
    except csv.Error as error:
        raise UserError(
            f"{path}, line {reader.line_num}: {error}. "
            "Put double quotes around each cell that holds a comma or a quote."
        ) from error
    return [[row[name] or "" for row in rows] for name in columns]


def prompts(path: Path, limit: int | None = None) -> list[str]:
    """The first distinct prompts: one a line, or the `prompts` column of a WWB CSV file."""
    is_csv = path.suffix.lower() == ".csv"
    cells = csv_columns(path, "prompts")[0] if is_csv else text_lines(path)
    stripped = (cell.replace("\r\n", "\n").strip() for cell in cells)
    distinct = list(dict.fromkeys(filter(None, stripped)))
    if not distinct:
        raise UserError(f"{path} holds no prompts. Write one on each line.")
    return distinct[:limit]


def shared_prompts(first: list[str], second: list[str]) -> list[str]:
    """Those of `second` that are in `first` too, letter case and spacing aside."""
    known = {tuple(prompt.casefold().split()) for prompt in first}
    return [prompt for prompt in second if tuple(prompt.casefold().split()) in known]
