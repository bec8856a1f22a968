"""Reads a source of training data: a file, a folder of files, or a data set on the hub."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from stages.core.base import digests, pins
from stages.core.base.errors import UserError, first_line
from stages.core.data import row_formats
from stages.core.data.settings import Source
from stages.core.files import plain_text, records
from stages.core.files.records import STRUCTURED

_TEXT = (".txt", ".text", ".raw", ".md", ".markdown", ".rst")
_ABOUT_THE_DATA = ("readme", "license", "licence", "dataset_info", "dataset_infos")


def read(pin: pins.Pin, source: Source) -> Iterator[str | row_formats.Chat]:
    """Yields lines of text, each with its line end, and conversations."""
    allowed = row_formats.allowed_formats(source.format, source.column)
    if pin.kind == "hub":
        for where, row in _hub_rows(pin, source):
            # Data sets often carry their conversations rendered as text too. A user can drop a
            # column from a file, but not from the hub.
            forms = row_formats.matching_formats(records.fields(row, where), allowed)
            if "text" in forms[:1] and len(forms) > 1:
                print(f"{pin.name}: reading its text; set data.format to {forms[1]} for chats")
                allowed = {"text": allowed["text"]}
            yield from _items(row, allowed, where)
        return
    for file in files(pins.fetch(pin)):
        if plain_text.suffix(file) in STRUCTURED:
            found = records.read(
                file,
                lambda names: bool(row_formats.matching_formats(dict.fromkeys(names), allowed)),
                row_formats.expected(allowed),
            )
            for where, value in found:
                yield from _items(value, allowed, where)
        else:
            yield from _ended(plain_text.lines(file))


def files(path: Path) -> list[Path]:
    """Returns the data files of a source that is a file or a folder."""
    if not path.is_dir():
        if plain_text.suffix(path) in (".yaml", ".yml"):
            raise UserError(f"{path}: training data is not read from YAML. Save it as JSON Lines.")
        return [path]
    found = [f for f in digests.visible_files(path) if plain_text.suffix(f) in STRUCTURED + _TEXT]
    if any(plain_text.suffix(file) in STRUCTURED for file in found):
        found = [f for f in found if f.name.lower().partition(".")[0] not in _ABOUT_THE_DATA]
    if not found:
        raise UserError(
            f"{path} holds no data. Its files' names must end in one of "
            f"{', '.join(_TEXT + STRUCTURED)}, with or without .gz."
        )
    return found


def named_rows(
    pin: pins.Pin, source: Source, is_known: Callable[[set[str]], bool], expected: str
) -> Iterator[tuple[str, Any]]:
    """Yields each row of a source with its place. Plain text beside other files is left out."""
    if pin.kind == "hub":
        yield from _hub_rows(pin, source)
        return
    found = files(pins.fetch(pin))
    for file in [one for one in found if plain_text.suffix(one) in STRUCTURED] or found:
        yield from records.read(file, is_known, expected)


def _items(
    value: Any, allowed: dict[str, tuple[str, ...]], where: str
) -> Iterator[str | row_formats.Chat]:
    found = row_formats.recognise(value, allowed, where)
    if isinstance(found, row_formats.Chat):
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
