"""Writes a new pipeline folder, and commits it."""

import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from quantmill import template

_STAND_IN = {"user.name": "Quantmill", "user.email": "quantmill@localhost"}


class FolderError(Exception):
    """Its message names the cause and the fix."""


def init(folder: Path, recipe: str) -> Iterator[str]:
    """Yields what to tell the user. A file that is there already stays as it is."""
    if not shutil.which("git"):
        raise FolderError("git is not installed, and DVC needs it. Install it, and run this again.")
    files = template.files(recipe)
    try:
        differing = _differing(folder, files)
        _require_room(folder, files, differing)
        for name, source in files.items():
            if not _taken(folder / name):
                _copy(source, folder / name)
    except OSError as error:
        raise FolderError(
            f"cannot write {error.filename or folder}: {error.strerror}. "
            "Mend that and run this again, or name another folder."
        ) from error
    for name in differing:
        yield f"kept your {name}{_lacking(folder / name, files[name])}"
    yield from _commit(folder, [name.as_posix() for name in files if name not in differing])
    yield f"The pipeline is in {folder.resolve()}. Look over its params.yaml, then run `dvc repro`."


def _taken(path: Path) -> bool:
    return path.exists() or path.is_symlink()


def _differing(folder: Path, files: dict[Path, Path]) -> list[Path]:
    def same(name: Path) -> bool:
        return (folder / name).is_file() and (folder / name).read_bytes() == files[
            name
        ].read_bytes()

    return [name for name in files if _taken(folder / name) and not same(name)]


def _require_room(folder: Path, files: dict[Path, Path], differing: list[Path]) -> None:
    for parent in sorted({folder / parent for name in files for parent in name.parents}):
        if _taken(parent) and not parent.is_dir():
            raise FolderError(f"{parent} is not a folder. Move it, or name another folder.")
    if code := [name for name in differing if name.parts[0] in ("dvc.yaml", "stages")]:
        raise FolderError(
            f"{folder / code[0]} belongs to another pipeline or version, and two would not work "
            "as one. Nothing was written. Name a new folder, or move dvc.yaml and stages/ away. "
            f"To upgrade this one, follow {template.source() / 'CHANGELOG.md'}."
        )


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    file = target.open("xb")
    try:
        with file:
            file.write(source.read_bytes())
    except OSError:  # The next try would take half a file for the user's own.
        target.unlink()
        raise


def _lacking(existing: Path, shipped: Path) -> str:
    if not existing.name.endswith("ignore") or not existing.is_file():
        return ""
    present = existing.read_text("utf-8", "replace").split()
    missing = [line for line in shipped.read_text("utf-8").split() if line not in present]
    return f"; add these lines to it: {' '.join(missing)}" if missing else ""


def _commit(folder: Path, names: list[str]) -> Iterator[str]:
    """These files alone, whatever else the user has staged."""

    def git(*arguments: str, check: bool = True) -> str:
        done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, text=True)
        if check and done.returncode:
            raise FolderError(
                f"the files are in {folder}, but git did not commit them:\n"
                f"{done.stderr.strip()}\nMend that, and run this again."
            )
        return done.stdout.strip()

    if not (folder / ".git").exists():
        git("init")
    git("add", "--force", "--", *names)
    unset = [key for key in _STAND_IN if not git("config", key, check=False)]
    if git("status", "--porcelain", "--", *names):
        identity = [part for key in unset for part in ("-c", f"{key}={_STAND_IN[key]}")]
        git(*identity, "commit", "-m", "Set up the Quantmill pipeline", "--", *names)
    if unset:
        commands = " and ".join(f"`git config --global {key} ...`" for key in unset)
        yield f"`dvc exp run` makes commits in your name, so run {commands} first."
