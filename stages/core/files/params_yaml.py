"""Reads params.yaml with ruamel, as DVC does: YAML 1.2, in which `off` and `no` are text."""

from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import YAMLError

from stages.core.files import plain_text, yaml_nodes


class _Spellings(SafeConstructor):
    """Leaves each value as it is spelt, for the schema to type. So a name `1.10` stays whole."""


class _Typed(SafeConstructor):
    """Gives each value its JSON type, for a mapping whose keys no schema knows."""


_Typed.add_constructor("tag:yaml.org,2002:timestamp", _Typed.construct_scalar)
for _tag in ("bool", "int", "float", "timestamp"):
    _Spellings.add_constructor(f"tag:yaml.org,2002:{_tag}", _Spellings.construct_scalar)


def load(path: Path) -> Any:
    """Returns the file's content as dictionaries, lists, text and None."""
    return parse(yaml_nodes.read(path), str(path))


def parse(content: bytes | str, origin: str) -> Any:
    """Returns `content` as dictionaries, lists, text and None. Errors name `origin`."""
    values = _parse(content, origin, _Spellings)
    match values:
        case {"chat": {"options": dict(options)}} if options:
            values["chat"]["options"] = _parse(content, origin, _Typed)["chat"]["options"]
    return values


def _parse(content: bytes | str, origin: str, constructor: type[SafeConstructor]) -> Any:
    reader = YAML(typ="safe", pure=True)
    reader.Constructor = constructor
    try:
        return reader.load(content)
    except RecursionError:
        raise plain_text.too_deep(origin) from None
    except (YAMLError, ValueError) as error:
        raise yaml_nodes.invalid(origin, error) from error
