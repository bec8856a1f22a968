"""Reads and rewrites params.yaml and the presets, and keeps their comments."""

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
# The comment in which `quantmill use` notes what a preset has set, so that the next can undo it.
RECORD = re.compile(r"^# Set by the preset (\w+): (.*)\n", re.MULTILINE)
UNSET = "(unset)"


class ParamsError(Exception):
    """Its message names the cause and the fix."""


def locate(folder: Path) -> Path:
    """Returns the folder's params.yaml."""
    if not (file := folder / "params.yaml").is_file():
        raise ParamsError("there is no params.yaml here. Run this in the folder of dvc.yaml.")
    return file


def pipeline(module: str) -> Any:
    """Imports a module of the pipeline that this package carries."""
    sys.path.insert(0, str(template.source()))
    try:
        return importlib.import_module(f"stages.core.{module}")
    finally:
        del sys.path[0]


def is_for_embeddings(params: dict[str, Any]) -> bool:
    """Only the embedding pipeline has this section."""
    return "lora" in params


def shipped_values(embedding: bool) -> Values:
    """Returns every parameter's default."""
    schema = pipeline("embedding.settings" if embedding else "pipeline.settings").Params
    return flat(schema().model_dump(mode="json"))


def flat(content: dict[str, Any]) -> Values:
    """Within a section, a mapping is one value."""
    values: Values = {}
    for key, value in content.items():
        inner = value.items() if isinstance(value, dict) else [("", value)]
        values |= {f"{key}.{name}".rstrip("."): entry for name, entry in inner}
    return values


def record(preset: str, keys: list[str]) -> str:
    """Returns the line that `RECORD` matches, or nothing if the preset has set no parameter."""
    return f"# Set by the preset {preset}: {' '.join(keys)}\n" * bool(keys)


def read(path: Path) -> str:
    """Returns the file's text, in whichever encoding it was saved."""
    try:
        return str(pipeline("data.readers.yaml_files").read(path))
    except pipeline("errors").UserError as error:
        raise ParamsError(str(error)) from error


def parse(text: str, path: Path) -> Any:
    """Returns a mapping that knows its comments and lines."""
    try:
        content = _yaml().load(text) or _yaml().map()
    except YAMLError as error:
        raise ParamsError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(content, dict):
        raise ParamsError(f"{path} must hold `key: value` lines.")
    return content


def dump(params: dict[str, Any]) -> str:
    """Undoes `parse`."""
    text = io.StringIO()
    _yaml().dump(params, text)
    return text.getvalue()


def write(target: Path, text: str) -> None:
    """In UTF-8, which alone DVC reads. A write that fails halfway must not cost the parameters."""
    draft = target.with_name("params.yaml.new")
    draft.write_text(text, encoding="utf-8")
    shutil.copymode(target, draft)
    draft.replace(target.resolve())


def shown(value: Any) -> str:
    """Returns the value as YAML spells it on one line."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {shown(entry)}" for key, entry in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(shown, value))}]"
    return (
        "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
    )


def _yaml() -> YAML:
    yaml = YAML()
    yaml.preserve_quotes = True
    yaml.width = 4096
    yaml.representer.add_representer(
        type(None), lambda writer, _: writer.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    return yaml
