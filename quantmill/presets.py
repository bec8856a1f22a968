"""Merges a preset into params.yaml, and keeps that file's comments."""

import importlib
import io
import re
import shutil
import sys
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from quantmill import template

Values = dict[str, Any]  # by the parameters' dotted names
# One recipe takes the place of another. The other shipped presets add to whatever is there.
_RECIPES = ("benchmark", "chat", "cpu", "distill", "e5v", "gpu", "qat", "spinquant")
_SHIPPED = (*_RECIPES, "npu", "quick")
# No shipped preset touches any of a group once the user has set one of them.
_USERS_OWN = [
    r"model|teacher\.model|prompts\..*",
    r"data\.(source|test|config|split|format|column|prompts)",
    r"(wwb|selection)\.(prompts|similarity_model)|lm_eval\.(tasks|folder)",
    r"evaluate\.(pairs|triplets|retrieval|fashioniq_split)",
]
_RECORD = re.compile(r"^# Set by the preset (\w+): (.*)\n", re.MULTILINE)
_UNSET = "(unset)"


class PresetError(Exception):
    """Its message names the cause and the fix."""


def use(folder: Path, name: str) -> list[str]:
    """Returns one line for each value that changed, and for each of the user's that was kept."""
    target = folder / "params.yaml"
    if not target.is_file():
        raise PresetError("there is no params.yaml here. Run this in the folder of dvc.yaml.")
    available = {file.stem: file for file in sorted((folder / "presets").glob("*.yaml"))}
    if name not in available:
        raise PresetError(f"presets/ has no {name}.yaml. Choose from: {', '.join(available)}.")

    text = _text(target)
    record = _RECORD.search(text)
    params = _parse(_RECORD.sub("", text), target)
    present, preset = _flat(params), _values(available[name])
    shipped = _shipped_values(embedding="lora" in params)
    _require_known(preset, shipped | present)

    start = shipped | present
    if name in _RECIPES and record and record[1] in available:
        earlier = _values(available[record[1]])
        start |= {
            k: shipped[k] for k in record[2].split() if start.get(k) == earlier.get(k, _UNSET)
        }
    kept = _users_own(start, shipped) if name in _SHIPPED else set()
    asked = shipped | preset if name == "cpu" else preset
    wanted = start | {key: value for key, value in asked.items() if key not in kept}

    lines = []
    for key, value in wanted.items():
        if value != (shipped | present)[key]:
            lines.append(f"{key}: {_shown(present.get(key, _UNSET))} -> {_shown(value)}")
            section, _, last = key.rpartition(".")
            (params.setdefault(section, {}) if section else params)[last] = value
        elif key in preset and preset[key] != value:
            lines.append(f"{key}: stays {_shown(value)}, to suit your model, data or objective")

    header = record[0] if record else ""
    if name in _RECIPES:
        changed = [key for key in preset if wanted[key] != start[key]]
        header = f"# Set by the preset {name}: {' '.join(changed)}\n" * bool(changed)
    _write(target, header, params)
    return lines


def _users_own(values: Values, shipped: Values) -> set[str]:
    groups = [[key for key in shipped if re.fullmatch(pattern, key)] for pattern in _USERS_OWN]
    chosen = {key for key in shipped if shipped[key] not in (values[key], [values[key]])}
    return {key for group in groups if chosen.intersection(group) for key in group}


def _require_known(preset: Values, known: Values) -> None:
    for key in preset:
        if any(other.startswith(f"{key}.") for other in known):
            raise PresetError(f"{key} is a section, and the preset gives it a value. Mend that.")
        if key not in known:
            raise PresetError(f"the preset sets {key}, which is no parameter. Mend its spelling.")


def _pipeline(module: str) -> Any:
    """Imports a module of the pipeline that this package carries."""
    sys.path.insert(0, str(template.source()))
    try:
        return importlib.import_module(f"stages.core.{module}")
    finally:
        del sys.path[0]


def _shipped_values(embedding: bool) -> Values:
    schema = _pipeline("embedding.settings" if embedding else "runner.settings").Params
    return _flat(schema().model_dump(mode="json"))


def _flat(content: dict[str, Any]) -> Values:
    """Within a section, a mapping is one value."""
    values: Values = {}
    for key, value in content.items():
        inner = value.items() if isinstance(value, dict) else [("", value)]
        values |= {f"{key}.{name}".rstrip("."): entry for name, entry in inner}
    return values


def _yaml() -> YAML:
    yaml = YAML()
    yaml.preserve_quotes = True
    yaml.width = 4096
    yaml.representer.add_representer(
        type(None), lambda writer, _: writer.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    return yaml


def _text(path: Path) -> str:
    try:
        return str(_pipeline("files.yaml_files").read(path))
    except _pipeline("errors").UserError as error:
        raise PresetError(str(error)) from error


def _values(path: Path) -> Values:
    return _flat(_parse(_text(path), path))


def _parse(text: str, path: Path) -> dict[str, Any]:
    try:
        content = _yaml().load(text) or {}
    except YAMLError as error:
        raise PresetError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(content, dict):
        raise PresetError(f"{path} must hold `key: value` lines.")
    return content


def _write(target: Path, header: str, params: dict[str, Any]) -> None:
    """In UTF-8, which alone DVC reads. A write that fails halfway must not cost the parameters."""
    text = io.StringIO()
    _yaml().dump(params, text)
    draft = target.with_name("params.yaml.new")
    draft.write_text(header + text.getvalue(), encoding="utf-8")
    shutil.copymode(target, draft)
    draft.replace(target.resolve())


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_shown(entry)}" for key, entry in value.items()) + "}"
    return (
        "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
    )
