"""Hashes files and folders by their content."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

from stages.core import paths
from stages.core.errors import UserError

_LARGE = 2**22


def visible_files(folder: Path) -> list[Path]:
    """Returns the files at any depth, sorted by name, without hidden files and folders."""
    names = (file.relative_to(folder) for file in folder.rglob("*") if file.is_file())
    return [folder / n for n in sorted(names) if not any(map(_is_hidden, n.parts))]


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__pycache__"  # Running a task's code makes that.


def of(path: Path) -> str:
    """Returns the SHA-256 of a file, or of a folder's listing with its files' digests."""
    if not path.is_dir():
        return _of_file(path)
    lines = (f"{f.relative_to(path).as_posix()} {_of_file(f)}\n" for f in visible_files(path))
    return hashlib.sha256(os.fsencode("".join(lines))).hexdigest()


def _of_file(path: Path) -> str:
    """That of a large file is remembered until the file is touched."""
    note_name = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()
    note = paths.workspace() / ".dvc/tmp/digests" / note_name
    try:
        status = path.stat()
        stamp = [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
        with suppress(OSError, ValueError):  # No note, or half of one: hash the file.
            noted_stamp, noted_digest = json.loads(note.read_text())
            if noted_stamp == stamp:
                return str(noted_digest)
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UserError(
            f"cannot read {path} ({error.strerror}). Check that it is there, and its permissions."
        ) from error
    if status.st_size >= _LARGE:
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(json.dumps([stamp, digest]))
    return digest
