"""Reads YAML with ruamel, as DVC does: YAML 1.2, in which `off` and `no` are text."""

from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.constructor import RoundTripConstructor, SafeConstructor
from ruamel.yaml.error import YAMLError

from stages.core.data.readers import plain_text
from stages.core.errors import UserError, first_line

_MAX_CHARS = 2**22


class Typed(SafeConstructor):
    """Gives each value its JSON type, for a mapping whose keys no schema knows."""


class Spelt(SafeConstructor):
    """Leaves each value but null as it is spelt, for a schema to type. So `1.10` stays whole."""


class Text(RoundTripConstructor):
    """Makes text of every value. Its lists and mappings know their lines, in `lc.line`."""


for _constructor, _tags in [
    (Typed, "timestamp"),
    (Spelt, "timestamp bool int float"),
    (Text, "timestamp bool int float null"),
]:
    for _tag in _tags.split():
        _constructor.add_constructor(f"tag:yaml.org,2002:{_tag}", SafeConstructor.construct_scalar)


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


def parse(content: str, origin: object, constructor: type[SafeConstructor] = Spelt) -> Any:
    """Returns `content` as dictionaries, lists and values. Errors name `origin`."""
    reader = YAML(typ="rt" if constructor is Text else "safe", pure=True)
    reader.Constructor, reader.max_depth = constructor, plain_text.MAX_DEPTH
    try:
        return reader.load(content)
    except (MaxDepthExceededError, RecursionError):
        raise plain_text.too_deep(str(origin)) from None
    except (YAMLError, ValueError, TypeError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{origin}, line {mark.line + 1}" if mark else origin
        raise UserError(
            f"{place}: not valid YAML ({getattr(error, 'problem', None) or first_line(error)}). "
            "Indent with spaces, and put quotes around text that holds a colon or a bracket."
        ) from error
