"""The JSON manifest that every artifact folder carries, and the curves that some have."""

import csv
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stages.core.errors import UserError

FORMAT, QUANTIZED = 1, 2  # the number of every format but that of quantized models, and theirs
_READABLE = (1, 2)
MANIFEST = "manifest.json"
EMPTY_CURVE = "step,loss\n"  # a curve with no step


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Writes `content` as indented JSON, making the folders above it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(_text(content), encoding="utf-8")


def write_record(path: Path, **fields: Any) -> None:
    """Writes `fields` as JSON, with the number of their format."""
    write_json(path, {"format": FORMAT, **fields})


def record_text(**fields: Any) -> str:
    """Returns what `write_record` would write."""
    return _text({"format": FORMAT, **fields})


def _text(content: dict[str, Any]) -> str:
    return json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n"


def read_record(path: Path) -> dict[str, Any]:
    """Returns the fields that `write_record` was given."""
    try:
        record: dict[str, Any] = json.loads(path.read_text(encoding="utf-8"))
        version = record.pop("format")
    except FileNotFoundError as error:
        raise UserError(f"{path} is missing. Run `dvc repro` to make it.") from error
    except (ValueError, KeyError, AttributeError, TypeError) as error:
        raise UserError(f"{path} is truncated or damaged. {_remedy(path.parent)}") from error
    if version not in _READABLE:
        raise UserError(
            f"{path} has format {version}, and this version reads up to {_READABLE[-1]}. "
            "Upgrade Quantmill, or remake it with `dvc repro --force`."
        )
    return record


def clear(folder: Path) -> None:
    """Makes `folder` exist and be empty.

    DVC does this before a stage, but torchrun does not, and files may link into DVC's cache.
    """
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)


def link(source: Path, target: Path, without: tuple[str, ...] = ()) -> dict[str, Any]:
    """Gives `target` the files of `source`, in no more space if it can. Returns its manifest."""
    fields = read_manifest(source)
    clear(target)
    unlisted = shutil.ignore_patterns(MANIFEST, *without)
    shutil.copytree(source, target, ignore=unlisted, copy_function=share, dirs_exist_ok=True)
    return fields


def share(old: str | Path, new: str | Path) -> None:
    """Gives the file a second name, or where that cannot be done, copies it."""
    try:
        os.link(old, new)
    except OSError:
        shutil.copyfile(old, new)


def write_manifest(folder: Path, **fields: Any) -> None:
    """Records `fields` and the files' sizes. Call it last: it marks the folder as finished."""
    files = sorted(file for file in folder.glob("*") if file.is_file() and file.name != MANIFEST)
    write_record(folder / MANIFEST, **fields, bytes={f.name: f.stat().st_size for f in files})


def read_manifest(folder: Path) -> dict[str, Any]:
    """Checks that the folder's files are whole, and returns what `write_manifest` was given."""
    fields = read_record(folder / MANIFEST)
    for name, expected in fields.pop("bytes", {}).items():
        file = folder / name
        if (size := file.stat().st_size if file.exists() else 0) < expected:
            fault = (
                f"truncated: it has {size:,} of {expected:,} bytes" if file.exists() else "missing"
            )
            raise UserError(f"{file} is {fault}. {_remedy(folder)}")
    return fields


def format_of(folder: Path) -> int:
    """Returns the number of the folder's format, once its manifest is seen to be readable."""
    read_record(folder / MANIFEST)
    return int(json.loads((folder / MANIFEST).read_bytes())["format"])


def _remedy(folder: Path) -> str:
    """The file may be a link into DVC's cache, where DVC trusts whatever is read-only."""
    return f"Run `chmod -R u+w {folder}`, so that DVC checks it, and then `dvc repro`."


def flush(path: Path) -> None:
    """Waits until the file or folder is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to. Once that is whole and on disk, it replaces `path` in one step."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        yield draft
        flush(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def curves_in(folder: Path) -> tuple[Path, Path]:
    """Returns the files of the training and the validation curve, for an artifact that has them."""
    return folder / "loss.csv", folder / "validation.csv"


def copy_curves(folder: Path, copies: tuple[Path, Path]) -> None:
    """Copies both. They lie in an artifact, since a clone gets only those from DVC's run cache."""
    for curve, copy in zip(curves_in(folder), copies, strict=True):
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(curve, copy)


def read_curve(file: Path) -> list[dict[str, float]]:
    """Returns each row's numbers by their columns' names."""
    with file.open(encoding="utf-8", newline="") as rows:
        return [{key: float(cell) for key, cell in row.items()} for row in csv.DictReader(rows)]
