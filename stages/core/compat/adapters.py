"""Adapters for released functions that need no torch, which their modules did not import."""

from pathlib import Path
from typing import Any

from stages.core.base import paths
from stages.core.base.settings import Section


def parameters() -> Path:
    """Returns the path of params.yaml."""
    return paths.PARAMS


def recipe(**parameters: Any) -> dict[str, Any]:
    """Returns the parameters by their dotted names, also those that change no result."""
    flat: dict[str, Any] = {}
    for name, value in parameters.items():
        if isinstance(value, Section):
            flat |= {f"{name}.{key}": one for key, one in value.model_dump(mode="json").items()}
        else:
            flat[name] = value
    return flat
