"""Reads params.yaml into the typed schema."""

import difflib
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from stages.core.errors import UserError
from stages.core.schema import Params, Section

PARAMS_FILE = Path("params.yaml")


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text for the schema to coerce.

    PyYAML follows YAML 1.1, where `5e-4` is text, `off` is false and `010` is 8. DVC follows 1.2.
    """


_TextLoader.yaml_implicit_resolvers = {
    first: [(tag, rule) for tag, rule in resolvers if tag.endswith((":null", ":merge"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}


def load(path: Path = PARAMS_FILE) -> Params:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UserError(
            f"cannot read {path} ({error.strerror}). Run this in the folder that holds dvc.yaml."
        ) from error
    return parse(content, str(path))


def parse(content: bytes | str, origin: str) -> Params:
    """Check every parameter, and report all the faults together."""
    try:
        values = yaml.load(content, _TextLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{origin} is not valid YAML: {error}") from error
    try:
        return Params.model_validate(values)
    except ValidationError as error:
        faults = "".join(f"\n  {_describe(fault)}" for fault in error.errors())
        raise UserError(f"fix {origin}:{faults}") from error


def names(section: type[Section] = Params) -> list[str]:
    """Every parameter's dotted name."""
    found = []
    for name, field in section.model_fields.items():
        kind: Any = type(field.default)
        found += [f"{name}.{key}" for key in names(kind)] if issubclass(kind, Section) else [name]
    return found


def _describe(fault: ErrorDetails) -> str:
    key = ".".join(map(str, fault["loc"]))
    if fault["type"] == "extra_forbidden":
        misplaced = [name for name in names() if name.split(".")[-1] == fault["loc"][-1]]
        near = misplaced or difflib.get_close_matches(key, [*names(), *Params.model_fields], n=1)
        advice = f"did you mean {' or '.join(near)}?" if near else "remove it"
        return f"{key} is not a parameter; {advice}"
    if fault["type"] == "model_type":
        return f"{key or 'the file'} must hold `key: value` lines"
    reason = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    value = "empty" if fault["input"] is None else repr(fault["input"])
    return f"{key} is {value}: {reason}" if key else reason
