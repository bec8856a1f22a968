"""Reads a YAML file of prompts as a tree of nodes, whose scalars stay text, within limits."""

from pathlib import Path
from typing import Any

import yaml

from stages.core.errors import UserError
from stages.core.files import plain_text

_MAX_CHARS = 2**22
_MAX_VALUES = 10**6  # with aliases written out
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def read(path: Path) -> str:
    """Returns the file's text, or refuses one that is too long."""
    pieces, size = [], 0
    for piece in plain_text.lines(path):
        pieces.append(piece)
        if (size := size + len(piece)) > _MAX_CHARS:
            raise UserError(
                f"{path} is longer than the limit for YAML, {_MAX_CHARS:,} characters. "
                "Shorten it; long lists of prompts can be text or JSON Lines."
            )
    return "".join(pieces)


def compose(content: bytes | str, origin: str) -> yaml.Node | None:
    """Returns the tree of nodes, which know their lines."""
    try:
        depth = 0
        for event in yaml.parse(content, _LOADER):  # Composing would recurse without limit.
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > plain_text.MAX_DEPTH:
                raise plain_text.too_deep(where(origin, event))
        root: yaml.Node | None = yaml.compose(content, _LOADER)
    except yaml.YAMLError as error:
        raise invalid(origin, error) from error
    _check(root, origin)
    return root


def where(origin: str, item: Any) -> str:
    """Returns the file and line of a node or an event."""
    return f"{origin}, line {item.start_mark.line + 1}"


def _check(root: yaml.Node | None, origin: str) -> None:
    waiting, count = [(root, 0)], 0
    while waiting:
        node, depth = waiting.pop()
        if depth > plain_text.MAX_DEPTH:
            raise plain_text.too_deep(where(origin, node))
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


def invalid(origin: str, error: Exception) -> UserError:
    """Returns the error for text that a YAML parser refused."""
    mark = getattr(error, "problem_mark", None)
    place = f"{origin}, line {mark.line + 1}" if mark else origin
    problem = getattr(error, "problem", None) or str(error).splitlines()[0]
    if "nesting depth" in problem:  # LibYAML looks ahead, and meets its own limit first.
        return plain_text.too_deep(place)
    return UserError(
        f"{place}: not valid YAML ({problem}). "
        "Indent with spaces, and put quotes around text that holds a colon or a bracket."
    )
