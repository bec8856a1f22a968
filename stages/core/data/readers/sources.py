"""Reads a source of training data: a file, a folder of files, or a data set on the hub."""

import math
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import islice
from typing import Any

from stages.core.data.readers import (
    cells,
    folders,
    headers,
    hub_rows,
    plain_text,
    records,
    row_formats,
)
from stages.core.data.readers.row_formats import Chat, Document, Item
from stages.core.data.settings import Source
from stages.core.pipeline import pins

_HUB_CHARS = 2**30
_ROWS_FOR_SYSTEM = 10_000  # of each source
# With this many text files, a folder is a collection of documents. A larger file is running text.
_COLLECTION, _DOCUMENT_BYTES = 10, 2**20


def read(
    pin: pins.Pin, source: Source, documents: bool = False, wanted_chars: int = 0
) -> Generator[Item]:
    """Yields lines of text, each with its line end, and conversations.

    With `documents`, a row of text comes whole, and so does each text file of a collection.
    """
    reader = row_formats.Reader(source, documents, pin.kind == "hub", cells.once(pin.name))
    if pin.kind == "hub":
        with closing(hub_rows.read(pin, source, max(_HUB_CHARS, wanted_chars))) as rows:
            for where, row in rows:
                yield from reader.items(row, where)
        return
    files = folders.files(pins.fetch(pin), source.split)
    texts = {file for file in files if plain_text.suffix(file) not in records.STRUCTURED}
    for file in files:
        if file not in texts:
            for where, row in records.read(file, reader.knows, reader.expected, split=source.split):
                yield from reader.items(row, where)
            continue
        records.require_plain(file, reader.knows)
        if not documents or len(texts) < _COLLECTION or file.stat().st_size > _DOCUMENT_BYTES:
            yield from plain_text.ended_lines(file)
        elif (text := "".join(plain_text.lines(file))).strip():
            yield Document(text, str(file))


def held_out(pin: pins.Pin, source: Source, documents: bool) -> dict[str, Iterable[Item]]:
    """Returns a folder's own test and validation splits, of those that it has."""
    splits = folders.held_out_splits(pins.fetch(pin), source.split) if pin.kind == "local" else []
    return {
        name: read(pin, source.model_copy(update={"split": name}), documents) for name in splits
    }


def shared_system(pinned: list[tuple[pins.Pin, Source]]) -> str | None:
    """Returns the system prompt that opens every conversation of the sources, if there is one."""
    prompts: set[str | None] = set()
    for pin, source in pinned:
        with closing(read(pin, source)) as items:
            for item in islice(items, _ROWS_FOR_SYSTEM):
                if isinstance(item, Chat) and item.messages and not item.fault:
                    first = item.messages[0]
                    prompts.add(first["content"] if first["role"] == "system" else None)
                if len(prompts) > 1 or None in prompts:
                    return None
    return next(iter(prompts), None)


def named_rows(
    pin: pins.Pin, source: Source, is_known: headers.IsKnown, expected: str
) -> Iterator[tuple[str, Any]]:
    """Yields each row of a source with its place. Plain text beside other files is left out."""
    if pin.kind == "hub":
        yield from hub_rows.read(pin, source, math.inf)
        return
    for file in folders.files(pins.fetch(pin), source.split, prose=False):
        yield from records.read(file, is_known, expected, split=source.split)
