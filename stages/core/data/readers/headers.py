"""Finds the header of a table, in a CSV file or on a sheet."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from stages.core.errors import UserError

SEARCHED_ROWS = 20
IsKnown = Callable[[set[str]], bool]  # judges the columns' plain names
# Given a row of a table that needs no header, its columns' names. None for any other row.
Unnamed = Callable[[list[str]], list[str] | None]


class Header(NamedTuple):
    """The columns' plain names, and the number of rows that precede the data."""

    above: int
    names: list[str]
    delimiter: str


def plain_name(name: object) -> str:
    """Returns `system_prompt` for `System Prompt`."""
    return "_".join(str(name).casefold().replace("-", " ").split())


def find(
    rows_from: Callable[[int, str], Iterable[list[str]]],
    filled: list[int],
    delimiters: Sequence[str],
    is_known: IsKnown,
    unnamed: Unnamed | None,
    place: str,
) -> Header | None:
    """Returns the first header among the `filled` rows. `place` and a number name a row.

    `rows_from` gives the cells of the rows from an index on, as split by one of the `delimiters`.
    """

    def readings(index: int) -> list[Header]:
        split = ((next(iter(rows_from(index, mark))), mark) for mark in delimiters)
        candidates = (
            Header(index + 1, list(map(plain_name, cells)), mark) for cells, mark in split
        )
        return [header for header in candidates if is_known(set(header.names))]

    def width(header: Header) -> tuple[int, int]:
        return sum(map(bool, header.names)), len(header.names)

    for position, index in enumerate(filled):
        fits = {mark: list(map(unnamed, rows_from(index, mark))) for mark in delimiters if unnamed}
        # Under which do most rows fit? A comma loses a tie, since sentences and decimals hold them.
        bare = [(sum(map(bool, f)), mark != ",", f[0], mark) for mark, f in fits.items() if f[0]]
        if bare:
            return Header(index, *max(bare)[2:])
        if candidates := readings(index):
            # A title such as "Prompts" looks like a header of one column.
            if width(candidates[0])[0] == 1 and position + 1 < len(filled):
                candidates += readings(filled[position + 1])
            best = max(candidates, key=width)
            if twice := [name for name in best.names if name and best.names.count(name) > 1]:
                raise UserError(
                    f"{place} {best.above}: two columns are named {twice[0]!r}. Rename one."
                )
            return best
    return None
