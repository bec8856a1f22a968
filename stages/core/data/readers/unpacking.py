"""Opens users' files as bytes, compressed or not, and refuses those that unpack without end."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import pyzstd

from stages.core.errors import UserError, first_line

# Text packs to a third or a tenth. A file may unpack to these bytes, and so many times its size.
_FREE_BYTES, _MAX_RATIO = 2**24, 200
_BUFFER_BYTES = 2**26  # With this much unpacked ahead, a bomb is found before its rows are parsed.
# By its suffix: how each kind of compressed file begins, and what opens it.
COMPRESSIONS: dict[str, tuple[bytes, Callable[..., Any]]] = {
    ".gz": (rb"\x1f\x8b", gzip.open),
    ".zst": (rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", pyzstd.open),
    ".bz2": (rb"BZh\d1AY&SY", bz2.open),
    ".xz": (rb"\xfd7zXZ\x00", lzma.open),
}


class _Limited(io.RawIOBase):
    def __init__(self, path: Path, packed: IO[bytes], unpacked: Any) -> None:
        self.path, self.packed, self.unpacked = path, packed, unpacked

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = 0) -> int:
        return int(self.unpacked.seek(offset, whence))

    def readinto(self, buffer: Any) -> int:
        count: int = self.unpacked.readinto(buffer)
        require_ratio(self.path, self.unpacked.tell(), self.packed.tell())
        return count


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    """Yields the file's bytes, unpacked. A failure to read them becomes a `UserError`."""
    try:
        with path.open("rb") as file:
            start = file.peek(10)
            openers = [opener for magic, opener in COMPRESSIONS.values() if re.match(magic, start)]
            if openers:
                yield io.BufferedReader(_Limited(path, file, openers[0](file)), _BUFFER_BYTES)
            else:
                yield file
    except (EOFError, zlib.error, lzma.LZMAError, pyzstd.ZstdError, OSError) as error:
        if isinstance(error, OSError) and error.errno:  # A decoder's error has no number.
            raise UserError(
                f"cannot read {path} ({error.strerror}). "
                "Check that it is there, and its permissions."
            ) from error
        raise damaged(path, error) from error


def require_ratio(path: Path, unpacked: int, packed: int) -> None:
    """Refuses a file of which `packed` bytes have given too many."""
    if unpacked > _FREE_BYTES + _MAX_RATIO * packed:
        raise UserError(
            f"{path} unpacks to more than the limit of {_MAX_RATIO} times its size, so it is "
            "nearly all repeats. If that is meant, save it as uncompressed text or JSON Lines."
        )


def damaged(path: Path, error: Exception) -> UserError:
    """Returns the error for a file that a library could not decode."""
    return UserError(f"{path} is truncated or damaged ({first_line(error)}). Copy it again.")
