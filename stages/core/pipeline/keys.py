"""A stage's key: all that decides its result, besides the artifacts that it reads.

`resolve` writes each key to a file, on which the stage depends in dvc.yaml. A key holds a digest of
each module that the stage imports, the parameters that it reads, and the versions of the libraries
that compute its result. A stage that runs for each format has a key for each, with only those parts
of that format that it names in `PARTS`.
"""

import ast
import functools
import json
import sys
from importlib import metadata
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from stages.core import paths
from stages.core.errors import UserError
from stages.core.formats import settings as formats
from stages.core.formats.format import Part
from stages.core.pipeline import artifacts, code_digests, pins
from stages.core.pipeline.sections import Section

Key = dict[str, dict[str, Any]]
# These can stop a stage, report on it or give it its parameters, but cannot change what it writes.
_NOT_IN_KEYS = (
    "stages.core.errors",
    "stages.core.formats.format",
    "stages.core.formats.settings",
    "stages.core.params",
    "stages.core.paths",  # dvc.yaml names the same paths, and DVC watches that.
    "stages.core.pipeline",
    "stages.core.running",
    "stages.core.train.wandb_logging",
)
_STILL_IN_KEYS = {
    f"stages.core.pipeline.{name}" for name in ("artifacts", "digests", "pins", "sections")
}
# Libraries that move or check data without computing any. Every other one that is imported counts.
_PLUMBING = {
    "accelerate",
    "filelock",
    "httpx",
    "huggingface_hub",
    "packaging",
    "psutil",
    "pydantic",
    "pyzstd",
    "ruamel",
    "safetensors",
    "tqdm",
}
# The distributions behind an imported name, where that is not simply the one of the same name.
_DISTRIBUTIONS = {
    "PIL": ("pillow",),
    "openvino_genai": ("openvino-genai", "openvino", "openvino-tokenizers"),
    "optimum": ("optimum", "optimum-intel", "openvino", "openvino-tokenizers"),
    "sentence_transformers": ("sentence-transformers", "torch", "transformers", "tokenizers"),
    "transformers": ("transformers", "tokenizers", "jinja2"),
}


def declared(stage: str) -> dict[str, dict[str, Any]]:
    """Returns the stages of the dvc.yaml that holds `stage`, by their names within `stages`.

    One that runs for each format has `foreach`, and `${item}` in place of the entry.
    """
    recipe = _module(stage).rpartition(".")[0]
    # The repository has each further recipe in a folder. `quantmill init` writes one at the top.
    files = paths.ROOT / recipe / "dvc.yaml", paths.ROOT / "dvc.yaml"
    stages = _stages(next(filter(Path.exists, files)).read_bytes())
    return {f"{recipe}.{name}".lstrip("."): s | s.get("do", {}) for name, s in stages.items()}


def is_for_each_format(name: str) -> bool:
    """Whether the stage runs for each entry of `export.formats`, and not for some other list."""
    return declared(name)[name].get("foreach") == "${export.formats}"


def dependencies(stage: str) -> list[Path]:
    """Returns what dvc.yaml lists for `stage`, which may have an entry, as `compress@gguf` does."""
    return _paths(stage, "deps")


def _paths(stage: str, kind: str) -> list[Path]:
    name, _, entry = stage.partition("@")
    listed = (
        p if isinstance(p, str) else next(iter(p)) for p in declared(name)[name].get(kind, [])
    )
    return [Path(path.replace("${item}", entry)) for path in listed]


@functools.cache
def _stages(content: bytes) -> Any:
    return YAML(typ="safe").load(content)["stages"]


def file(stage: str) -> Path:
    """Returns the path of the stage's key."""
    name, at, entry = stage.partition("@")
    return paths.KEYS / f"{name.rpartition('.')[2]}{at}{entry}.json"


def _expanded(stage: str, p: Any) -> list[str]:
    """Returns all stages of the pipeline that holds `stage`, with one for each entry."""
    stages = []
    for name in declared(stage):
        each = is_for_each_format(name)
        stages += [f"{name}@{entry}" for entry in p.export.formats] if each else [name]
    return stages


def leading_to(last: str, p: Section) -> list[str]:
    """Returns the stages whose outputs it needs, however far back, and then `last` itself."""
    stages, needed = [last], set(dependencies(last))
    waiting = {stage: _paths(stage, "outs") for stage in _expanded(last, p) if stage != last}
    while makers := [
        stage
        for stage, outs in waiting.items()
        if any(out in needed or needed & set(out.parents) for out in outs)
    ]:
        for stage in makers:
            del waiting[stage]
            needed.update(dependencies(stage))
        stages = makers + stages
    return stages


def keyed(stage: str, p: Section) -> list[str]:
    """Returns the stages that depend on a key, in the pipeline that holds `stage`."""
    return [other for other in _expanded(stage, p) if file(other) in dependencies(other)]


def write_all(stage: str, p: Section) -> None:
    """Writes the key of each of them."""
    for other in keyed(stage, p):
        write(other, of(other, p))


def write(stage: str, key: Key) -> None:
    """Replaces the key's file in one step, since it may be a link into DVC's cache."""
    with artifacts.replacing(file(stage)) as draft:
        artifacts.write_record(draft, **key)


def of(stage: str, p: Section) -> Key:
    """Returns the key of `stage`, a module name within `stages`, under the parameters `p`."""
    values = parameters(stage, p)
    # A section brings its methods along, whether or not the stage imports them.
    sections = {type(getattr(p, name.partition(".")[0])).__module__ for name in values}
    parts = {part.module for part in _parts(stage, p)}
    sources = modules(stage, *parts, *sections)
    imported = {name for source in sources.values() for name in code_digests.imports(source)}
    libraries = {name.partition(".")[0] for name in imported} - _idle(stage, p.result_values())
    return {
        "code": {name: code_digests.of_module(source) for name, source in sorted(sources.items())},
        "params": values if stage.endswith("resolve") else pins.without_places(values),
        "libraries": _versions(libraries),
    }


def modules(stage: str, *more: str) -> dict[str, bytes]:
    """Returns the source of the stage, of `more`, and of all that they import, however far."""
    sources, waiting = {}, [f"stages.{_module(stage)}", *more]
    seen = set(waiting)
    while waiting:
        name = waiting.pop()
        reached = {name.rpartition(".")[0]}
        if (name in _STILL_IN_KEYS or not name.startswith(_NOT_IN_KEYS)) and (path := _path(name)):
            sources[name] = _source(path)
            package = name if path.stem == "__init__" else name.rpartition(".")[0]
            reached |= {resolve_name(n, package) for n in code_digests.imports(sources[name])}
        waiting += reached - seen
        seen |= reached
    return sources


def declared_parameters(stage: str, p: Section) -> list[str] | None:
    """Returns the dotted names in the stage file's `PARAMS`, and those that its `PARTS` read.

    Without `PARAMS`, it may read them all.
    """
    if (names := _words(stage, "PARAMS")) is None:
        return None
    return names + [name for part in _parts(stage, p) for name in part.parameters.split()]


def parameters(stage: str, p: Section) -> dict[str, Any]:
    """Returns the value of each parameter that the stage declares and that can change a result."""
    values, declared_values = p.result_values(), dict[str, Any]()
    if (names := declared_parameters(stage, p)) is None:
        return values
    for name in names:
        try:
            owner = functools.reduce(getattr, name.split(".")[:-1], p)
            value = getattr(owner, last := name.rpartition(".")[2])
        except AttributeError:
            raise UserError(
                f"{stage} declares {name}, which is no parameter. Mend PARAMS."
            ) from None
        if last in getattr(type(owner), "model_fields", ()):
            declared_values |= {k: v for k, v in values.items() if f"{k}.".startswith(f"{name}.")}
        else:  # A property, which changes less often than the parameters that it follows from.
            declared_values[name] = json.loads(json.dumps(value))  # as the key's file will hold it
    return declared_values


def _module(stage: str) -> str:
    return stage.partition("@")[0]


def _words(stage: str, constant: str) -> list[str] | None:
    """Returns those of a literal text that the stage's file assigns to that name."""
    file = paths.ROOT / f"stages/{_module(stage).replace('.', '/')}.py"
    for node in code_digests.parse(_source(file)).body:
        match node:
            case ast.Assign([ast.Name(name)], ast.Constant(str(words))) if name == constant:
                return words.split()
    return None


def _parts(stage: str, p: Any) -> list[Part]:
    """Returns those in `PARTS` of the stage's own format, or if it has none of all in the list."""
    if not (roles := _words(stage, "PARTS")):
        return []
    entry = stage.partition("@")[2]
    entries = [formats.parse(entry)] if entry else p.export.entries()
    return [entry.parts[role] for entry in entries for role in roles if role in entry.parts]


def _path(module: str) -> Path | None:
    """Returns the file of one of the pipeline's own modules, or None for any other name."""
    stem = paths.ROOT / module.replace(".", "/")
    files = [stem / "__init__.py", stem.with_name(f"{stem.name}.py")] if module else []
    return next(filter(Path.is_file, files), None)


def _source(path: Path) -> bytes:
    try:
        code_digests.parse(source := path.read_bytes())
    except SyntaxError as error:
        raise UserError(f"{path}, line {error.lineno}: {error.msg}. Mend that line.") from error
    return source


def _idle(stage: str, values: dict[str, Any]) -> set[str]:
    """Returns the libraries that the stage's code can import, but does not with these values."""
    name, _, entry = stage.partition("@")
    selects = values.get("finetune.select_by") == "similarity"
    # NNCF has AWQ, and the quantizers that a model learns through.
    uses_nncf = {"compress": values.get("compress.init") == "awq", "finetune": True}.get(name)
    used = {
        "whowhatbench": values.get("wwb.engine") == "whowhatbench",
        # Rounding takes only codebooks from it, which the file format fixes for every version.
        "gguf": name not in ("compress", "finetune"),
        "lm_eval": values.get("lm_eval.tasks"),
        "sentence_transformers": name not in ("finetune", "tune_float") or selects,
        "nncf": not entry or (uses_nncf and formats.parse(entry).follows_compress),
    }
    return {library for library, is_used in used.items() if not is_used}


def _versions(imported: set[str]) -> dict[str, str]:
    libraries = imported - _PLUMBING - sys.stdlib_module_names - {"", "stages"}
    names = {name for library in libraries for name in _DISTRIBUTIONS.get(library, (library,))}
    return {name: number for name in sorted(names) if (number := version(name))}


@functools.cache
def version(name: str) -> str:
    """Takes the name of a distribution, or of a module that has another, as `sklearn` does.

    It leaves out the build, as in 2.14.1+cpu, which follows the machine.
    """
    try:
        return metadata.version(name).partition("+")[0]
    except metadata.PackageNotFoundError:
        return " ".join(map(version, _distributions().get(name, ())))


_distributions = functools.cache(metadata.packages_distributions)
