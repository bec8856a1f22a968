"""Streams the rows of a data set on the hub, so that only what is read is downloaded."""

import random
from collections.abc import Generator
from contextlib import closing
from functools import partial
from typing import Any

from stages.core.base import pins
from stages.core.data.settings import Source
from stages.core.errors import UserError, first_line
from stages.core.files import records

_SHARDS = 16  # A set that is beyond the limit is read from at least so many, if it has them.


def read(pin: pins.Pin, source: Source, limit: float) -> Generator[tuple[str, Any]]:
    """Yields each row after its place, up to about `limit` characters, shared among the shards."""
    import httpx

    faults = (OSError, ValueError, RuntimeError, httpx.HTTPError)
    try:
        rows = _stream(pin, source)
    except faults as error:
        raise UserError(
            f"cannot open the data set {pin.name}: {error}\n"
            "Check data.source, data.config, data.split and the connection."
        ) from error
    count, chars = rows.num_shards, 0
    try:
        for shard in random.Random(0).sample(range(count), count):
            end = min(limit, chars + limit / min(count, _SHARDS))
            place = f"{pin.name}, shard {shard + 1}" if count > 1 else pin.name
            # Left open until the interpreter ends, a Parquet reader hangs or aborts the process.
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


def _stream(pin: pins.Pin, source: Source) -> Any:
    import datasets
    from pyarrow.dataset import ParquetFragmentScanOptions

    options = {"split": source.split, "revision": pin.version, "streaming": True}
    load = partial(datasets.load_dataset, pin.name, source.config, **options)
    if (rows := load()).info.builder_name == "parquet":  # Its threads would read the file ahead.
        return load(fragment_scan_options=ParquetFragmentScanOptions(pre_buffer=False))
    return rows
