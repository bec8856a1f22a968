"""The JSON manifest that every artifact folder carries."""

import json
from pathlib import Path
from typing import Any

from stages.core.errors import UserError

FORMAT = 1
MANIFEST = "manifest.json"


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    text = json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False)
    path.write_text(text + "\n", encoding="utf-8")


def write_record(path: Path, **fields: Any) -> None:
    write_json(path, {"format": FORMAT, **fields})


def read_record(path: Path) -> dict[str, Any]:
    """The fields that `write_record` was given."""
    try:
        record: dict[str, Any] = json.loads(path.read_text(encoding="utf-8"))
        version = record.pop("format")
    except FileNotFoundError as error:
        raise UserError(f"{path} is missing. Run `dvc repro` to make it.") from error
    except (ValueError, KeyError) as error:
        raise UserError(f"{path} is damaged. Delete it and run `dvc repro`.") from error
    if version != FORMAT:
        raise UserError(
            f"{path} has format {version}, and this version reads format {FORMAT}. "
            "Upgrade Quantmill, or remake it with `dvc repro --force`."
        )
    return record


def write_manifest(folder: Path, **fields: Any) -> None:
    """Call it last: a folder without a manifest counts as unfinished."""
    write_record(folder / MANIFEST, **fields)


def read_manifest(folder: Path) -> dict[str, Any]:
    return read_record(folder / MANIFEST)
