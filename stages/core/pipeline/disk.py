"""Checks for disk space before work that would run out of it."""

import shutil
from contextlib import suppress
from pathlib import Path

from stages.core.errors import UserError


def require_room(folder: Path, needed: int, what: str, advice: str) -> None:
    """Refuses to go on unless the disk of `folder` has `needed` bytes free."""
    if needed > (room := free(folder)):
        raise UserError(
            f"{what} need {size(needed)} in {folder}/, and the disk has {size(room)} free. "
            f"Free some space, as `dvc gc --workspace` does, or {advice}."
        )


def free(folder: Path) -> int:
    """Returns the free bytes on the disk where `folder` is, or will be."""
    return shutil.disk_usage(next(filter(Path.exists, (folder, *folder.parents)))).free


def used(folder: Path) -> int:
    """Returns the bytes that the files in `folder` take up."""
    total = 0
    for file in folder.rglob("*"):
        with suppress(FileNotFoundError):  # Another rank may be at work there.
            total += 512 * file.stat().st_blocks
    return total


def size(count: float) -> str:
    """Returns a number of bytes in MB or GB."""
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
