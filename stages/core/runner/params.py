"""Reads params.yaml into the typed schema."""

import difflib
import re
import reprlib
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from stages.core.base import paths
from stages.core.base.errors import UserError, UserText
from stages.core.base.settings import Processes, Section
from stages.core.data.settings import Source
from stages.core.files import params_yaml, yaml_nodes
from stages.core.runner import failures
from stages.core.runner.settings import Params
from stages.core.train.settings import Wandb

Recipe = TypeVar("Recipe", bound=Section)
PARAMS_FILE = paths.PARAMS
_LOG_IN: UserText = (
    "Remove it, since git tracks this file, and run `hf auth login` or set HF_TOKEN instead."
)


def load(path: Path = PARAMS_FILE) -> Params:
    """Returns the language-model pipeline's validated parameters."""
    return load_as(Params, path)


def load_as(recipe: type[Recipe], path: Path = PARAMS_FILE) -> Recipe:
    """Returns the file's parameters, validated as `recipe`."""
    if not path.exists():
        raise UserError(f"there is no {path} here. Run this in the folder that holds dvc.yaml.")
    return _checked(recipe, yaml_nodes.read(path), str(path))


def ranks() -> tuple[Processes, bool]:
    """Returns `finetune.processes`, and whether to shard."""
    settings = load().finetune
    return settings.processes, settings.sharding == "fsdp"


def wandb(recipe: type[Section]) -> tuple[Wandb, dict[str, Any]]:
    """Returns where to log, which changes no result, and all the parameters to log."""
    values = load_as(recipe).model_dump(mode="json")
    return Wandb(**values["wandb"]), values


def parse(content: bytes | str, origin: str) -> Params:
    """Returns the validated parameters in `content`. Errors name `origin`."""
    return _checked(Params, content, origin)


def _checked(recipe: type[Recipe], content: bytes | str, origin: str) -> Recipe:
    """Check every parameter, and report all the faults together."""
    values = params_yaml.parse(content, origin)
    if failures.SECRET.search(str(values)):  # DVC would copy it into dvc.lock.
        raise UserError(f"{origin} holds an access token or a password. {_LOG_IN}")
    try:
        return recipe.model_validate(values)
    except ValidationError as error:
        found = error.errors()
        # A list whose entries are at fault is also called too short.
        found = [one for one in found if one["type"] != "too_short" or not one["input"]]
        faults = "".join(f"\n  {_describe(fault, recipe)}" for fault in found)
        raise UserError(f"fix {origin}:{faults}") from error


def names(section: type[Section] = Params) -> list[str]:
    """Returns every parameter's dotted name."""
    found = []
    for name, field in section.model_fields.items():
        kind: Any = type(field.default)
        found += [f"{name}.{key}" for key in names(kind)] if issubclass(kind, Section) else [name]
    return found


def _describe(fault: ErrorDetails, recipe: type[Section]) -> str:
    key = ".".join(map(str, fault["loc"]))
    if fault["type"] == "extra_forbidden":
        last = str(fault["loc"][-1]).lower()
        if re.fullmatch(r"(\w+_)?token", last):
            return f"{key} is not a parameter. {_LOG_IN}"
        if key.startswith("data.source."):
            return f"{key} is not a key of a source; use {', '.join(Source.model_fields)}"
        misplaced = [name for name in names(recipe) if name.split(".")[-1] == last]
        known = [*names(recipe), *recipe.model_fields]
        near = misplaced or difflib.get_close_matches(key.lower(), known, n=1)
        advice: UserText = f"did you mean {' or '.join(near)}?" if near else "remove it"
        return f"{key} is not a parameter; {advice}"
    if fault["type"] == "missing":
        return f"{key} is missing"
    if fault["type"] == "model_type":
        return f"{key or 'the file'} must hold `key: value` lines"
    reason = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if isinstance(fault["input"], dict) and fault["type"] == "value_error" and "." not in key:
        return reason  # of a whole section
    value = "empty" if fault["input"] is None else reprlib.repr(fault["input"])
    return f"{key} is {value}: {reason}"
