"""Digests of a module's logic, which comments, docstrings and messages do not change."""

import ast
import builtins
import functools
import hashlib
from collections.abc import Iterator
from typing import Any

_PRINTERS = ("print", "tqdm.write", "pages.announce")
_MESSAGE_TYPES = {"UserText", "UserError"}
_PROGRESS_LABELS = ("desc", "unit")


@functools.cache
def parse(source: bytes) -> ast.Module:
    """Returns the syntax tree, which the callers share and must not change."""
    return ast.parse(source)


@functools.cache
def of_module(source: bytes) -> str:
    """Returns the digest of all of a module's logic."""
    return _digest(parse(source).body)


@functools.cache
def of_methods(source: bytes) -> str:
    """Returns the digest of a settings module: of its methods, but for the validators.

    Its types, defaults and validators show in the validated values, which are in the key already.
    """
    classes = [node for node in parse(source).body if isinstance(node, ast.ClassDef)]
    methods = [node for one in classes for node in one.body if isinstance(node, ast.FunctionDef)]
    return _digest(
        [one for one in methods if "validator" not in "".join(map(ast.unparse, one.decorator_list))]
    )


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


def logic(node: Any) -> Iterator[str]:
    """Yields the tokens of a syntax tree, or of a list of them, without its prose.

    `ast.dump` will not do: it differs between Python versions, which add fields that are empty.
    """
    if isinstance(node, list):
        yield "["
        for item in node:
            yield from logic(item)
        yield "]"
    elif not isinstance(node, ast.AST):
        yield repr(node)
    elif not _is_prose(node):
        yield f"{type(node).__name__}("
        for field, value in _fields(node):
            if value is not None and value != []:
                yield f"{field}="
                yield from logic(value)
        yield ")"


def _digest(nodes: list[Any]) -> str:
    return hashlib.sha256("\0".join(logic(nodes)).encode()).hexdigest()[:16]


def _is_prose(node: ast.AST) -> bool:
    """Whether the node is a docstring, a print, or a definition that is annotated as a message."""
    match node:
        case ast.Expr(value=ast.Constant()):
            return True
        case ast.Expr(value=ast.Call() as call) if ast.unparse(call.func) in _PRINTERS:
            files = [ast.unparse(one.value) for one in call.keywords if one.arg == "file"]
            assigns = any(isinstance(one, ast.NamedExpr) for one in ast.walk(call))
            return files in ([], ["sys.stderr"]) and not assigns
        case ast.AnnAssign(annotation=kind) | ast.FunctionDef(returns=kind) if kind:
            return any(getattr(one, "id", None) in _MESSAGE_TYPES for one in ast.walk(kind))
    return False


def _fields(node: ast.AST) -> Iterator[tuple[str, Any]]:
    """Yields the node's fields, without the arguments that are messages."""
    fields = dict(ast.iter_fields(node))
    match node:
        case ast.Raise(exc=ast.Call() as call) if not _carries_data(ast.unparse(call.func)):
            fields["exc"] = call.func
        case ast.Call() if ast.unparse(node.func) == "tqdm":
            fields["keywords"] = [one for one in node.keywords if one.arg not in _PROGRESS_LABELS]
        case ast.Call() if ast.unparse(node.func) == "running.run":
            fields["args"] = node.args[:1]  # The rest is its advice for running out of memory.
    yield from sorted(fields.items())


def _carries_data(exception: str) -> bool:
    """Whether it is an exception of the project's own, which a caller may catch and record."""
    name = exception.rpartition(".")[2]
    return name[:1].isupper() and name != "UserError" and not hasattr(builtins, name)
