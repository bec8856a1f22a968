"""Reads params.yaml into the typed schema, and hands a stage the parameters that it declares."""

import difflib
import re
import reprlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar, cast

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from stages.core import paths
from stages.core.data.readers import yaml_files
from stages.core.data.settings import Source
from stages.core.errors import UserError
from stages.core.formats import settings as formats
from stages.core.pipeline import failures
from stages.core.pipeline.sections import Section
from stages.core.pipeline.settings import Params
from stages.core.train.settings import Wandb

Recipe = TypeVar("Recipe", bound=Section)
_declared: ContextVar[Sequence[str] | None] = ContextVar("declared", default=None)
_LOG_IN = "Remove it, since git tracks this file, and run `hf auth login` or set HF_TOKEN instead."


class _Declared(SimpleNamespace):
    """Some of a section's parameters. Reading another one would leave a stale result."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise UserError(
            f"this stage reads {self._prefix}{name}, which it does not declare. "
            "Add that name to PARAMS in the stage's file, so that a change to it reruns the stage."
        )


def load(path: Path = paths.PARAMS) -> Params:
    """Returns the language-model pipeline's parameters. A stage gets those that it declares."""
    return load_as(Params, path)


def load_as(recipe: type[Recipe], path: Path = paths.PARAMS) -> Recipe:
    """Does as `load` for any pipeline's schema."""
    p, declared = load_all(recipe, path), _declared.get()
    return p if declared is None else cast(Recipe, _only(p, declared, ""))


def load_all(recipe: type[Recipe], path: Path = paths.PARAMS) -> Recipe:
    """Returns the undeclared parameters too, for keys, logs and warnings: never for a result."""
    if not path.exists():
        raise UserError(f"there is no {path} here. Run this in the folder that holds dvc.yaml.")
    return parse(yaml_files.read(path), str(path), recipe)


@contextmanager
def restricted(declared: Sequence[str] | None) -> Iterator[None]:
    """Makes `load` hand out only these dotted names, whoever calls it. None stands for all."""
    before = _declared.set(declared)
    try:
        yield
    finally:
        _declared.reset(before)


def _only(section: Section, declared: Sequence[str], prefix: str) -> _Declared:
    values = {}
    for name in {dotted.partition(".")[0] for dotted in declared}:
        inner = [dotted.partition(".")[2] for dotted in declared if dotted.startswith(f"{name}.")]
        value = getattr(section, name)
        values[name] = value if name in declared else _only(value, inner, f"{prefix}{name}.")
    return _Declared(_prefix=prefix, **values)


def wandb(recipe: type[Section]) -> tuple[Wandb, dict[str, Any]]:
    """Returns where to log, which changes no result, and all the parameters to log."""
    values = load_all(recipe).model_dump(mode="json")
    return Wandb(**values["wandb"]), values


def parse(content: str, origin: str, recipe: type[Recipe] = Params) -> Recipe:  # type: ignore[assignment]
    """Returns the validated parameters in `content`, or reports all faults with their `origin`."""
    if failures.SECRET.search(content):  # DVC would copy it into dvc.lock.
        raise UserError(f"{origin} holds an access token or a password. {_LOG_IN}")
    values = yaml_files.parse(content, origin)
    match values:
        case {"chat": {"options": dict(options)}} if options:
            values["chat"] |= {
                "options": yaml_files.parse(content, origin, yaml_files.Typed)["chat"]["options"]
            }
    try:
        return recipe.model_validate(values)
    except ValidationError as error:
        # A list whose entries are at fault is also called too short.
        faults = (f for f in error.errors() if f["type"] != "too_short" or not f["input"])
        lines = "".join(f"\n  {_describe(fault, recipe)}" for fault in faults)
        raise UserError(f"fix {origin}:{lines}") from error


def names(section: type[Section] = Params) -> list[str]:
    """Returns every parameter's dotted name."""
    dotted = []
    for name, field in section.model_fields.items():
        kind: Any = type(field.default)
        dotted += [f"{name}.{key}" for key in names(kind)] if issubclass(kind, Section) else [name]
    return dotted


def _describe(fault: ErrorDetails, recipe: type[Section]) -> str:
    key = ".".join(map(str, fault["loc"]))
    if fault["type"] == "extra_forbidden":
        last = str(fault["loc"][-1]).lower()
        if re.fullmatch(r"(\w+_)?token", last):
            return f"{key} is not a parameter. {_LOG_IN}"
        if key == "gguf":
            return f"gguf.types are now entries of export.formats. {formats.UPGRADE}"
        if key.startswith("data.source."):
            return f"{key} is not a key of a source; use {', '.join(Source.model_fields)}"
        misplaced = [name for name in names(recipe) if name.split(".")[-1] == last]
        known = [*names(recipe), *recipe.model_fields]
        near = misplaced or difflib.get_close_matches(key.lower(), known, n=1)
        advice = f"did you mean {' or '.join(near)}?" if near else "remove it"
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
