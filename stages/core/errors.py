"""Faults that the user can mend, and how a command reports them."""

import sys
from collections.abc import Callable


class UserError(Exception):
    """Its message names the cause and the fix, and is shown without a traceback."""


def run(main: Callable[[], None]) -> None:
    """Run a command's `main`. Any other exception is a bug, and keeps its traceback."""
    try:
        main()
    except UserError as error:
        sys.exit(f"error: {error}")


def first_line(error: BaseException) -> str:
    """The gist of a library's exception, for quoting in a `UserError`."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0]
