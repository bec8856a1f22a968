"""Names a full disk where a library that writes an export does not."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

# How a write fails in OpenVINO, and in NumPy for gguf. Neither passes the system's error on.
_FAILED_WRITE = re.compile(r"iostream error|\d+ requested and \d+ written")


@contextmanager
def named() -> Iterator[None]:
    """Turns a write that fell short into the `OSError` that Python itself would raise."""
    try:
        yield
    except (RuntimeError, OSError) as error:
        if _FAILED_WRITE.search(str(error)):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error
        raise
