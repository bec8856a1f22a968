"""Reads a source of training data: a file, a folder of files, or a data set on the hub."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from stages.core import digests, jsonfiles, pins, shapes, tables, textfiles
from stages.core.errors import UserError, first_line
from stages.core.schema import Source

_TABLES = (".csv", ".tsv", ".tab")
_JSON = (".json", ".jsonl", ".ndjson")
STRUCTURED = (*_TABLES, *_JSON, ".parquet")
_TEXT = (".txt", ".text", ".raw", ".md", ".markdown", ".rst")
_ABOUT_THE_DATA = ("readme", "license", "licence", "dataset_info", "dataset_infos")


def read(pin: pins.Pin, source: Source) -> Iterator[str | shapes.Chat]:
    """Lines of text, each with its line end, and conversations."""
    allowed = shapes.choices(source.format, source.column)
    if pin.kind == "hub":
        for where, row in _hub_rows(pin, source):
            # Data sets often carry their conversations rendered as text too. A user can drop a
            # column from a file, but not from the hub.
            forms = shapes.fitting(shapes.fields(row, where), allowed)
            if "text" in forms[:1] and len(forms) > 1:
                print(f"{pin.name}: reading its text; set data.format to {forms[1]} for chats")
                allowed = {"text": allowed["text"]}
            yield from _items(row, allowed, where)
        return
    for file in files(pins.fetch(pin)):
        if textfiles.suffix(file) in STRUCTURED:
            found = records(
                file,
                lambda names: bool(shapes.fitting(dict.fromkeys(names), allowed)),
                shapes.expected(allowed),
            )
            for where, value in found:
                yield from _items(value, allowed, where)
        else:
            yield from _ended(textfiles.lines(file))


def files(path: Path) -> list[Path]:
    if not path.is_dir():
        if textfiles.suffix(path) in (".yaml", ".yml"):
            raise UserError(f"{path}: training data is not read from YAML. Save it as JSON Lines.")
        return [path]
    found = [f for f in digests.visible_files(path) if textfiles.suffix(f) in STRUCTURED + _TEXT]
    if any(textfiles.suffix(file) in STRUCTURED for file in found):
        found = [f for f in found if f.name.lower().partition(".")[0] not in _ABOUT_THE_DATA]
    if not found:
        raise UserError(
            f"{path} holds no data. Its files' names must end in one of "
            f"{', '.join(_TEXT + STRUCTURED)}, with or without .gz."
        )
    return found


def records(
    path: Path,
    is_known: Callable[[set[str]], bool],
    expected: str,
    unnamed: tables.Unnamed | None = None,
) -> Iterator[tuple[str, Any]]:
    """Each row of a structured file, and its place. `is_known` judges a row's names."""
    if textfiles.suffix(path) in _TABLES:
        yield from tables.rows(path, is_known, expected, unnamed)
    elif textfiles.suffix(path) in _JSON:
        for where, value in jsonfiles.rows(path):
            lists = []
            if isinstance(value, dict) and not is_known(set(shapes.fields(value, where))):
                lists = [one for one in value.values() if isinstance(one, list) and one]
            if len(lists) == 1 and _holds_known_rows(lists[0], is_known):  # {"data": [...]}
                yield from ((f"{where}, item {n}", one) for n, one in enumerate(lists[0], 1))
            else:
                yield where, value
    elif textfiles.suffix(path) == ".parquet":
        yield from _parquet_rows(path)
    else:
        raise UserError(
            f"{path} has no columns: its name ends in none of {', '.join(STRUCTURED)}. {expected}"
        )


def named_rows(
    pin: pins.Pin, source: Source, is_known: Callable[[set[str]], bool], expected: str
) -> Iterator[tuple[str, Any]]:
    """`records` of a whole source. Beside structured files, those of plain text are left out."""
    if pin.kind == "hub":
        yield from _hub_rows(pin, source)
        return
    found = files(pins.fetch(pin))
    for file in [one for one in found if textfiles.suffix(one) in STRUCTURED] or found:
        yield from records(file, is_known, expected)


def _holds_known_rows(items: list[Any], is_known: Callable[[set[str]], bool]) -> bool:
    return isinstance(items[0], dict) and is_known(set(map(tables.plain_name, items[0])))


def _items(
    value: Any, allowed: dict[str, tuple[str, ...]], where: str
) -> Iterator[str | shapes.Chat]:
    found = shapes.recognise(value, allowed, where)
    if isinstance(found, shapes.Chat):
        yield found
    elif found:
        yield from (f"{line}\n" for line in found.removesuffix("\n").split("\n"))


def _ended(lines: Iterator[str]) -> Iterator[str]:
    """The last line gets a line end too."""
    last = next(lines, None)
    for line in lines:
        yield str(last)
        last = line
    if last:
        yield last.removesuffix("\n") + "\n"


def _parquet_rows(path: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow
    from pyarrow import parquet

    with textfiles.opened(path) as file:
        try:
            batches = parquet.ParquetFile(file).iter_batches(batch_size=64)
            rows = (row for batch in batches for row in batch.to_pylist())
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
        except (pyarrow.ArrowException, UnicodeError) as error:
            raise textfiles.damaged(path, error) from error


def _hub_rows(pin: pins.Pin, source: Source) -> Iterator[tuple[str, Any]]:
    """Streamed, so that only what is read is downloaded."""
    import datasets
    import httpx

    faults = (OSError, ValueError, RuntimeError, httpx.HTTPError)
    try:
        rows = datasets.load_dataset(
            pin.name, source.config, split=source.split, revision=pin.version, streaming=True
        )
    except faults as error:
        raise UserError(
            f"cannot open the data set {pin.name}: {error}\n"
            "Check data.source, data.config, data.split and the connection."
        ) from error
    try:
        yield from ((f"{pin.name}, row {number}", row) for number, row in enumerate(rows, 1))
    except faults as error:
        raise UserError(
            f"reading {pin.name} broke off ({first_line(error)}). "
            "Check the connection and run again."
        ) from error
