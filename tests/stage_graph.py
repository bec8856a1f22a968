"""What a stage really imports and reads, worked out from its source."""

import ast
from pathlib import Path

from stages.core import paths
from stages.core.embedding import paths as own

ROOT = Path(__file__).resolve().parents[1]


def _tree(file):
    return ast.parse((ROOT / file).read_text(encoding="utf-8"))


def imported_modules(file):
    """Dotted names that `file` imports anywhere, and the names taken from them."""
    names = set()
    for node in ast.walk(_tree(file)):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names |= {node.module} | {f"{node.module}.{alias.name}" for alias in node.names}
    return names


def file_of(stage):
    """`stage` is named as its module is within `stages`."""
    return f"stages/{stage.replace('.', '/')}.py"


def code(stage):
    """The stage's file, and every project file that it imports, directly or not."""
    found, waiting = set(), [file_of(stage)]
    while waiting:
        file = waiting.pop()
        if file not in found and (ROOT / file).is_file():
            found.add(file)
            waiting += [name.replace(".", "/") + ".py" for name in imported_modules(file)]
            waiting += [f"{folder}/__init__.py" for folder in Path(file).parents]
    return found


def _chains(file, root):
    """The longest `root.a.b` chains in `file`, as `a.b`."""
    nodes = [node for node in ast.walk(_tree(file)) if isinstance(node, ast.Attribute)]
    inner = {id(node.value) for node in nodes}
    dotted = (ast.unparse(node) for node in nodes if id(node) not in inner)
    return {name.removeprefix(f"{root}.") for name in dotted if name.startswith(f"{root}.")}


def parameters(stage):
    """A section that is passed on whole counts whole. `resolve` checks the whole file."""
    if stage.endswith("resolve"):
        return {"params.yaml:"}
    keys = _chains(file_of(stage), "p")
    return {key for key in keys if "." not in key or key.split(".")[0] not in keys}


def artifacts(stage):
    found = {
        getattr(module, name)
        for alias, module in {"paths": paths, "own": own}.items()
        for file in code(stage)
        for name in _chains(file, alias)
        if name.isupper()
    }
    bases = {file.with_stem("base") for file in found if file.parent.name == "templates"}
    return {file.as_posix() for file in found | bases}
