"""Turns the names in the parameters into pins."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from stages.core import paths
from stages.core.data.readers import yaml_files
from stages.core.errors import UserError, first_line
from stages.core.pipeline import artifacts, digests, pins
from stages.core.pipeline.pins import Pin

REVISIONS = Path("revisions.yaml")
_REVISIONS_HEADER = (
    "# The hub commit that each model and data set is held at. `resolve` adds missing lines.\n"
    "# Delete a line to move to the newest commit, or write another commit in its place.\n"
)
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_FILE_NAME = re.compile(
    r".*\.(txt|text|raw|md|csv|tsv|jsonl?|ndjson|markdown|parquet|gz|ya?ml)", re.IGNORECASE
)
_COMMIT = re.compile(r"[0-9a-f]{40}")
RepoType = Literal["model", "dataset"]


def pin_file(key: str, name: str) -> Pin:
    """Pins a local file by its content. `key` is the parameter that names it."""
    path = paths.locate(name)
    if not path.is_file():
        fault = "is a folder" if path.is_dir() else "does not exist"
        raise UserError(f"{key}: {name} {fault}. Name a file, relative to the folder of dvc.yaml.")
    return Pin("local", name, digests.of(path))


def pin_source(key: str, name: str) -> Pin:
    """Pins a file, a folder, or a data set on the hub."""
    if _on_hub(name):
        return _pin_hub(key, name, "dataset")
    return pin_folder(key, name) if paths.locate(name).is_dir() else pin_file(key, name)


def pin_folder(key: str, name: str) -> Pin:
    """Pins a local folder by its files' content."""
    path = paths.locate(name)
    if not path.is_dir():
        raise UserError(f"{key}: {name} is no folder. Name one, relative to that of dvc.yaml.")
    if Path("out").resolve().is_relative_to(path.resolve()):
        raise UserError(f"{key}: {name} holds the pipeline's outputs. Name a folder of data alone.")
    return Pin("local", name, digests.of(path), is_folder=True)


def pin_model(key: str, name: str, remote_code: bool = False) -> Pin:
    """Pins a checkpoint folder, or a model on the hub."""
    if _on_hub(name):
        return replace(_pin_hub(key, name, "model"), remote_code=remote_code)
    folder = paths.locate(name)
    if not any((folder / file).is_file() for file in ("config.json", pins.ADAPTER_CONFIG)):
        raise UserError(
            f"{key}: {name} is not a folder with a config.json. "
            "Name a hub id, or a folder that `save_pretrained` wrote."
        )
    outputs = {(root / "out").resolve() for root in (Path(), paths.workspace())}
    if folder.resolve().parent in outputs and (folder / artifacts.MANIFEST).exists():
        raise UserError(
            f"{key}: {name} is an output of this pipeline, which the run would delete. "
            f"Copy it first, as with `cp -r {name} ../my-model`, and name the copy."
        )
    pin = Pin("local", name, remote_code=remote_code, is_model=True)
    return replace(pin, version=pins.digest(pin))


def pin_with_base(key: str, name: str, remote_code: bool = False) -> Pin:
    """Does as `pin_model`, and of a PEFT adapter also pins the model that it was tuned on."""
    if not pins.is_adapter(pin := pin_model(key, name, remote_code)):
        return pin
    folder = pins.fetch_config(pin)
    mend = f"in its {pins.ADAPTER_CONFIG}; for one from the hub, in a copy from `hf download`."
    try:
        config = json.loads((folder / pins.ADAPTER_CONFIG).read_bytes())
        named = config["base_model_name_or_path"]
        # QLoRA learns on a 4-bit copy, and is merged into the float model of the same name.
        base = re.sub(r"(?i)(-unsloth)?-bnb-[48]bit$", "", named)
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{key}: {name} names no base_model_name_or_path. Mend that {mend}"
        ) from error
    if pin.kind == "local" and not paths.locate(base).exists() and (folder / base).exists():
        base = str(Path(name, base))
    revision = config.get("revision") if base == named else None
    try:
        if revision and _on_hub(base):
            commit = _pin_hub(key, base, "model", revision)
            return replace(pin, base=replace(commit, remote_code=remote_code))
        return replace(pin, base=pin_model(key, base, remote_code))
    except UserError as error:
        raise UserError(
            f"{name} is an adapter of {named}, which cannot be had. {error} "
            f"Or change base_model_name_or_path {mend}"
        ) from error


def pin_notices(model: Pin) -> list[Pin]:
    """Pins a local model's card and licence files, on which only what is published depends."""
    model = model.base or model
    files = pins.notices(model) if model.kind == "local" else []
    return [pin_file("model", str(Path(model.name, file.name))) for file in files]


def is_held(pin: Pin) -> bool:
    """Whether revisions.yaml still holds this pin of the hub at its commit."""
    held = _read_revisions()
    entries = (
        name for name in held if name.partition("@")[0].removeprefix("datasets/") == pin.name
    )
    return pin.version in map(held.get, entries)


def _on_hub(name: str) -> bool:
    looks_like_id = _HUB_ID.fullmatch(name) and not _FILE_NAME.fullmatch(name)
    return bool(looks_like_id) and not paths.locate(name).exists()


def _pin_hub(key: str, name: str, repo_type: RepoType, revision: str | None = None) -> Pin:
    revisions = _read_revisions()
    entry = name if repo_type == "model" else f"datasets/{name}"
    entry += f"@{revision}" if revision else ""
    if entry not in revisions:
        revisions[entry] = _newest_commit(key, name, repo_type, revision)
        lines = (f"{key}: {commit}\n" for key, commit in sorted(revisions.items()))
        REVISIONS.write_text(_REVISIONS_HEADER + "".join(lines), encoding="utf-8")
    return Pin("hub", name, revisions[entry])


def _read_revisions() -> dict[str, str]:
    if not REVISIONS.exists():
        return {}
    revisions = yaml_files.parse(yaml_files.read(REVISIONS), REVISIONS) or {}
    if not isinstance(revisions, dict):
        raise UserError(f"{REVISIONS} must hold `hub id: commit` lines. Mend it or delete it.")
    for name, commit in revisions.items():
        if not _COMMIT.fullmatch(str(commit)):
            raise UserError(
                f"{REVISIONS}: {name} is at {commit!r}, which is not a 40-digit commit. "
                "Write the commit in full, or delete the line to take the newest."
            )
    return revisions


def _newest_commit(key: str, name: str, repo_type: RepoType, revision: str | None) -> str:
    """Ask the hub, or failing that the local cache of it."""
    import httpx
    from huggingface_hub import HfApi, snapshot_download

    which: dict[str, Any] = {"repo_type": repo_type, "revision": revision}
    try:
        return str(HfApi().repo_info(name, **which, timeout=20).sha)
    except (OSError, ValueError, httpx.HTTPError) as error:
        try:
            return Path(snapshot_download(name, **which, local_files_only=True)).name
        except (OSError, ValueError):
            raise UserError(
                f"{key}: {name} is not a local path, and the hub gave no {repo_type} of that name "
                f"({first_line(error)}). Check the spelling and the connection; "
                "for a private or gated one, run `hf auth login`."
            ) from error
