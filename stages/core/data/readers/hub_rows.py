"""Streams the rows of a data set on the hub, so that only what is read is downloaded."""

import random
import sys
import threading
import time
from collections.abc import Generator
from contextlib import closing
from typing import Any

from stages.core.data.readers import records
from stages.core.data.settings import Source
from stages.core.errors import UserError, first_line
from stages.core.pipeline import pins

_READ_SECONDS = 120
_SHARDS = 16  # A set that is beyond the limit is read from at least so many, if it has them.


def read(pin: pins.Pin, source: Source, limit: float) -> Generator[tuple[str, Any]]:
    """Yields each row after its place, up to about `limit` characters, shared among the shards."""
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
    count, chars, threads = rows.num_shards, 0, set(sys._current_frames())
    try:
        for shard in random.Random(0).sample(range(count), count):
            end = min(limit, chars + limit / min(count, _SHARDS))
            place = f"{pin.name}, shard {shard + 1}" if count > 1 else pin.name
            with closing(iter(rows.shard(count, shard))) as stream:
                for number, row in enumerate(stream, 1):
                    yield f"{place}, row {number}", records.without_padding(row)
                    if (chars := chars + len(str(row))) >= end:
                        print(f"{place} is large, and is read up to row {number:,}")
                        break
            if chars >= limit:
                return
    except faults as error:
        raise UserError(
            f"reading {pin.name} broke off ({first_line(error)}). "
            "Check the connection and run again."
        ) from error
    finally:
        _await_reading_ahead(threads)


def _await_reading_ahead(earlier: set[int]) -> None:
    """Returns once no thread of pyarrow's is in Python. At exit, one would abort the process.

    They go on reading after their stream is closed, and pyarrow has no call that waits for them.
    """
    quiet, deadline = 0, time.monotonic() + _READ_SECONDS
    while quiet < 3 and time.monotonic() < deadline:
        time.sleep(0.05)
        ours = {thread.ident for thread in threading.enumerate() if "Dummy" not in thread.name}
        quiet = 0 if sys._current_frames().keys() - earlier - ours else quiet + 1
