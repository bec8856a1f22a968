"""Reads YAML with its scalars left as text, within limits."""

from pathlib import Path
from typing import Any

import yaml

from stages.core import textfiles
from stages.core.errors import UserError

_MAX_CHARS = 2**22
_MAX_VALUES = 10**6  # with aliases written out


class _TextLoader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """PyYAML follows YAML 1.1, where `5e-4` is text, `off` is false and `010` is 8.

    DVC follows 1.2, so the type is left for the reader to decide.
    """


_TextLoader.yaml_implicit_resolvers = {
    first: [(tag, rule) for tag, rule in resolvers if tag.endswith((":null", ":merge"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}


def read(path: Path) -> str:
    pieces, size = [], 0
    for piece in textfiles.lines(path):
        pieces.append(piece)
        if (size := size + len(piece)) > _MAX_CHARS:
            raise UserError(
                f"{path} is longer than the limit for YAML, {_MAX_CHARS:,} characters. "
                "Shorten it; long lists of prompts can be text or JSON Lines."
            )
    return "".join(pieces)


def load(path: Path) -> Any:
    return parse(read(path), str(path))


def parse(content: bytes | str, origin: str) -> Any:
    compose(content, origin)
    try:
        return yaml.load(content, _TextLoader)
    except (yaml.YAMLError, ValueError) as error:
        raise _invalid(origin, error) from error


def compose(content: bytes | str, origin: str) -> yaml.Node | None:
    """The tree of nodes, which know their lines."""
    try:
        depth = 0
        for event in yaml.parse(content, _TextLoader):  # Composing would recurse without limit.
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > textfiles.MAX_DEPTH:
                raise textfiles.too_deep(where(origin, event))
        root: yaml.Node | None = yaml.compose(content, _TextLoader)
    except yaml.YAMLError as error:
        raise _invalid(origin, error) from error
    _check(root, origin)
    return root


def where(origin: str, item: Any) -> str:
    return f"{origin}, line {item.start_mark.line + 1}"


def _check(root: yaml.Node | None, origin: str) -> None:
    waiting, count = [(root, 0)], 0
    while waiting:
        node, depth = waiting.pop()
        if depth > textfiles.MAX_DEPTH:
            raise textfiles.too_deep(where(origin, node))
        if (count := count + 1) > _MAX_VALUES:
            raise UserError(f"{origin} has more than {_MAX_VALUES:,} values. Use fewer aliases.")
        if isinstance(node, yaml.SequenceNode):
            waiting += [(item, depth + 1) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                if not isinstance(key, yaml.ScalarNode):
                    raise UserError(f"{where(origin, key)}: put quotes around text with brackets.")
                if key.value in seen:
                    raise UserError(f"{where(origin, key)}: {key.value} is there twice. Keep one.")
                seen.add(key.value)
                waiting.append((value, depth + 1))


def _invalid(origin: str, error: Exception) -> UserError:
    mark = getattr(error, "problem_mark", None)
    place = f"{origin}, line {mark.line + 1}" if mark else origin
    problem = getattr(error, "problem", None) or str(error).splitlines()[0]
    if "nesting depth" in problem:  # LibYAML looks ahead, and meets its own limit first.
        return textfiles.too_deep(place)
    return UserError(
        f"{place}: not valid YAML ({problem}). "
        "Indent with spaces, and put quotes around text that holds a colon or a bracket."
    )
