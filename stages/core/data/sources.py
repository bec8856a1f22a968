"""Reads a source of training data: a file, a folder of files, or a data set on the hub."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from stages.core.base import pins
from stages.core.data import folders, row_formats
from stages.core.data.cells import Note, once
from stages.core.data.row_formats import Chat, Document
from stages.core.data.settings import Source
from stages.core.errors import UserError, first_line
from stages.core.files import plain_text, records
from stages.core.files.records import STRUCTURED

Item = str | Chat | Document


def read(pin: pins.Pin, source: Source, documents: bool = False) -> Iterator[Item]:
    """Yields lines of text, each with its line end, and conversations.

    With `documents`, a row of text comes whole, in place of its lines.
    """
    allowed = row_formats.allowed_formats(source.format, source.column)
    items = partial(_items, documents, once(pin.name))
    if pin.kind == "hub":
        for where, row in _hub_rows(pin, source):
            # Data sets often carry their conversations rendered as text too. A user can drop a
            # column from a file, but not from the hub.
            forms = row_formats.matching_formats(records.fields(row, where), allowed)
            if "text" in forms[:1] and len(forms) > 1:
                other = forms[1].partition("/")[0]
                print(f"{pin.name}: reading its text; set data.format to {other} for chats")
                allowed = {"text": allowed["text"]}
            yield from items(row, allowed, where)
        return

    def is_known(names: set[str]) -> bool:
        return bool(row_formats.matching_formats(dict.fromkeys(names), allowed))

    for file in folders.files(pins.fetch(pin), source.split):
        if plain_text.suffix(file) in STRUCTURED:
            expected = row_formats.expected(allowed)
            for where, value in records.read(file, is_known, expected, split=source.split):
                yield from items(value, allowed, where)
        else:
            records.require_plain(file, is_known)
            yield from plain_text.ended_lines(file)


def named_rows(
    pin: pins.Pin, source: Source, is_known: Callable[[set[str]], bool], expected: str
) -> Iterator[tuple[str, Any]]:
    """Yields each row of a source with its place. Plain text beside other files is left out."""
    if pin.kind == "hub":
        yield from _hub_rows(pin, source)
        return
    for file in folders.files(pins.fetch(pin), source.split, prose=False):
        yield from records.read(file, is_known, expected, split=source.split)


def _items(
    documents: bool, note: Note, value: Any, allowed: dict[str, tuple[str, ...]], where: str
) -> Iterator[Item]:
    found = row_formats.recognise(value, allowed, where, note)
    if isinstance(found, Chat):
        yield found
    elif documents and found.strip():
        yield Document(found, where)
    elif found and not documents:
        yield from (f"{line}\n" for line in found.removesuffix("\n").split("\n"))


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
        for number, row in enumerate(rows, 1):
            yield f"{pin.name}, row {number}", records.without_padding(row)
    except faults as error:
        raise UserError(
            f"reading {pin.name} broke off ({first_line(error)}). "
            "Check the connection and run again."
        ) from error
