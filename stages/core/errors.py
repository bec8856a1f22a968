"""The exception for faults that the user can mend."""

# The variable that names a folder for the ranks' messages, of which their stage shows the first.
FAULTS = "QUANTMILL_FAULTS"


class UserError(Exception):
    """Its message names the cause and the fix, and is shown without a traceback."""


def needs_remote_code(what: str) -> UserError:
    """Returns the error for a model or tokenizer whose own code is not allowed to run."""
    return UserError(
        f"the {what} needs Python code from its own repository. If you have read that code and "
        "trust it, set runtime.trust_remote_code to true."
    )


def first_line(error: BaseException) -> str:
    """Returns the gist of a library's exception, for quoting in a `UserError`."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0]
