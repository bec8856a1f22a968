"""Digests of a module's logic, which comments, docstrings and a message's wording do not change."""

import ast
import functools
import hashlib
from collections.abc import Iterator
from typing import Any

# The text that stands directly in a call of these is only shown to the user.
_MESSENGERS = ("print", "UserError", "errors.UserError", "running.run")


@functools.cache
def parse(source: bytes) -> ast.Module:
    """Returns the syntax tree, which the callers share and must not change."""
    return ast.parse(source)


@functools.cache
def of_module(source: bytes) -> str:
    """Returns the digest of all of a module's logic."""
    return hashlib.sha256("\0".join(_logic(parse(source).body)).encode()).hexdigest()[:16]


@functools.cache
def imports(source: bytes) -> frozenset[str]:
    """Returns the dotted names that a module imports, also inside its functions.

    `from a import b` gives `a` and `a.b`. A relative name keeps its leading dots.
    """
    names: set[str] = set()
    for node in ast.walk(parse(source)):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            prefix = module if module.endswith(".") else f"{module}."
            names |= {module, *(prefix + alias.name for alias in node.names)}
    return frozenset(names)


def _logic(node: Any) -> Iterator[str]:
    """Yields the tokens of a syntax tree, or of a list of them, without its prose.

    `ast.dump` will not do: it differs between Python versions, which add fields that are empty.
    """
    match node:
        case ast.Expr(value=ast.Constant()):  # a docstring
            pass
        case ast.Call(keywords=[]) if ast.unparse(node.func) in _MESSENGERS:
            yield from _logic([node.func, *(part for arg in node.args for part in _computed(arg))])
        case ast.AST():
            yield f"{type(node).__name__}("
            for field, value in sorted(ast.iter_fields(node)):
                if value is not None and value != []:
                    yield f"{field}="
                    yield from _logic(value)
            yield ")"
        case list():
            yield "["
            for item in node:
                yield from _logic(item)
            yield "]"
        case _:
            yield repr(node)


def _computed(message: ast.expr) -> list[ast.expr]:
    """Returns all of a message but its literal text, since the rest may do anything."""
    parts = message.values if isinstance(message, ast.JoinedStr) else [message]
    return [part for part in parts if not isinstance(part, ast.Constant)]
