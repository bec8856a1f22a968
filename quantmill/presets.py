"""Merges a preset into params.yaml, and keeps that file's comments."""

import io
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import charset_normalizer
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

_UNSET = "(unset)"
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]


class PresetError(Exception):
    """Its message names the cause and the fix."""


def use(folder: Path, name: str) -> list[str]:
    """Returns one line for each value that changed."""
    target = folder / "params.yaml"
    if not target.is_file():
        raise PresetError("there is no params.yaml here. Run this in the folder of dvc.yaml.")
    available = {file.stem: file for file in sorted((folder / "presets").glob("*.yaml"))}
    if name not in available:
        raise PresetError(f"presets/ has no {name}.yaml. Choose from: {', '.join(available)}.")

    yaml = YAML()
    yaml.preserve_quotes = True
    yaml.width = 4096
    yaml.representer.add_representer(
        type(None), lambda writer, _: writer.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    params = _read(yaml, target)
    # The shipped preset has every parameter, also those newer than this params.yaml.
    known = _read(yaml, available["cpu"]) if "cpu" in available else {}
    changes = list(_merge(params, _read(yaml, available[name]), known, ""))
    if changes or _text(target).encode() != target.read_bytes():  # DVC reads only UTF-8.
        text = io.StringIO()
        yaml.dump(params, text)
        # A write that fails halfway must not cost the user their parameters.
        draft = target.with_name("params.yaml.new")
        draft.write_text(text.getvalue(), encoding="utf-8")
        shutil.copymode(target, draft)
        draft.replace(target.resolve())
    return changes


def _text(path: Path) -> str:
    match = charset_normalizer.from_path(path, cp_isolation=_ENCODINGS, threshold=1).best()
    if match is None:
        raise PresetError(f"{path} is not text in a known encoding. Save it as UTF-8.")
    return str(match)


def _read(yaml: YAML, path: Path) -> dict[str, Any]:
    try:
        content = yaml.load(_text(path))
    except YAMLError as error:
        raise PresetError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(content, dict):
        raise PresetError(f"{path} must hold `key: value` lines.")
    return content


def _merge(params: Any, preset: dict[str, Any], known: Any, prefix: str) -> Iterator[str]:
    for key, value in preset.items():
        if key not in params and key in known:
            params[key] = {} if isinstance(known[key], dict) else _UNSET
        if key not in params:
            raise PresetError(
                f"the preset sets {prefix}{key}, which params.yaml lacks. "
                "Mend the preset's spelling, or add the key to params.yaml."
            )
        if isinstance(value, dict) != isinstance(params[key], dict):
            raise PresetError(
                f"{prefix}{key} is a section in one of the preset and params.yaml, "
                "and a value in the other. Make them agree."
            )
        if isinstance(value, dict) and not prefix:  # Within a section, a mapping is one value.
            yield from _merge(params[key], value, known.get(key) or {}, f"{prefix}{key}.")
        elif params[key] != value:
            yield f"{prefix}{key}: {_shown(params[key])} -> {_shown(value)}"
            params[key] = value


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_shown(one)}" for key, one in value.items()) + "}"
    return (
        "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
    )
