"""Hashes files and folders by their content."""

import hashlib
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from stages.core import paths
from stages.core.errors import UserError

_LARGE = 2**22
_GRAPH_WEIGHTS = re.compile(r".*\.bin")


def visible_files(folder: Path, above: frozenset[Path] = frozenset()) -> list[Path]:
    """Returns the files at any depth, sorted by name, through links and without hidden ones."""
    if folder.resolve() in above:  # A link to a folder that holds it adds nothing.
        return []
    files = []
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith(".") or entry.name == "__pycache__":  # A task's code makes that.
            continue
        if not entry.exists():
            raise UserError(
                f"{entry} is a link to {entry.readlink()}, which is gone. Mend or delete it."
            )
        if entry.is_dir():
            files += visible_files(entry, above | {folder.resolve()})
        elif entry.is_file():
            files.append(entry)
    return files


def of(path: Path, without: re.Pattern[str] | None = None) -> str:
    """Returns the SHA-256 of a file, or of a folder's listing with its files' digests."""
    if not path.is_dir():
        return _of_file(path)
    lines = [f"{name} {digest}\n" for name, digest in listing(path, without).items()]
    return hashlib.sha256(os.fsencode("".join(lines))).hexdigest()


def listing(path: Path, without: re.Pattern[str] | None = None) -> dict[str, str]:
    """Returns the SHA-256 of each file by its name within the folder, or of a file under `.`."""
    if not path.is_dir():
        return {".": _of_file(path)}
    files = [file for file in visible_files(path) if not (without and without.fullmatch(file.name))]
    with ThreadPoolExecutor() as pool:
        names = (file.relative_to(path).as_posix() for file in files)
        return dict(zip(names, pool.map(_of_file, files), strict=True))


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


def of_all(*folders: Path) -> str:
    """Returns one digest of these artifacts. A graph's weights follow from the rest of them."""
    return hashlib.sha256(" ".join(of(f, _GRAPH_WEIGHTS) for f in folders).encode()).hexdigest()
