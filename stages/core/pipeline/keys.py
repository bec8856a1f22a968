"""A stage's key: all that decides its result, besides the artifacts that it reads.

`resolve` writes each key to a file, on which the stage depends in dvc.yaml. A key holds a digest of
each module that the stage imports, the parameters that it reads, and the versions of the libraries
that compute its result.
"""

import ast
import functools
import json
import os
import platform
import sys
from importlib import metadata
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from stages.core import paths
from stages.core.errors import UserError
from stages.core.pipeline import artifacts, code_digests
from stages.core.pipeline.sections import Section

Key = dict[str, dict[str, Any]]
ROOT = paths.ROOT
_CPU_INFO = Path("/proc/cpuinfo")
_CPU_FIELDS = ("model name", "cpu family", "model", "CPU implementer", "CPU part")
# These can stop a stage or report on it, but cannot change what it writes.
_NOT_IN_KEYS = (
    "stages.core.pipeline",
    "stages.core.pipeline.disk",
    "stages.core.errors",
    "stages.core.pipeline.resuming",
    "stages.core.pipeline.signals",
    "stages.core.params",
    "stages.core.paths",  # dvc.yaml names the same paths, and DVC watches that.
    "stages.core.running",
    "stages.core.train.wandb_logging",
)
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
    """Returns the stages of the dvc.yaml that holds `stage`, by their names within `stages`."""
    recipe = stage.rpartition(".")[0]
    # The repository has each further recipe in a folder. `quantmill init` writes one at the top.
    file = next(f for f in (ROOT / recipe / "dvc.yaml", ROOT / "dvc.yaml") if f.exists())
    stages = _stages(file.read_bytes())
    return {f"{recipe}.{name}".lstrip("."): entry for name, entry in stages.items()}


@functools.cache
def _stages(content: bytes) -> Any:
    return YAML(typ="safe").load(content)["stages"]


def file(stage: str) -> Path:
    """Returns the path of the stage's key."""
    return paths.KEYS / f"{stage.rpartition('.')[2]}.json"


def write_all(resolve: str, p: Section) -> None:
    """Writes the key of each stage that depends on one, in the pipeline of the stage `resolve`."""
    for stage, entry in declared(resolve).items():
        if file(stage).as_posix() in entry.get("deps", []):
            write(stage, of(stage, p))


def write(stage: str, key: Key) -> None:
    """Replaces the key's file in one step, since it may be a link into DVC's cache."""
    with artifacts.replacing(file(stage)) as draft:
        artifacts.write_record(draft, **key)


def of(stage: str, p: Section) -> Key:
    """Returns the key of `stage`, a module name within `stages`, under the parameters `p`."""
    values = parameters(stage, p)
    # A section brings its methods along, whether or not the stage imports them.
    sections = (getattr(p, name.partition(".")[0]) for name in values)
    sources = modules(stage, *(type(section).__module__ for section in sections))
    imported = {name for source in sources.values() for name in code_digests.imports(source)}
    libraries = {name.partition(".")[0] for name in imported} - _idle(stage, p.result_values())
    key: Key = {
        "code": {name: code_digests.of_module(source) for name, source in sorted(sources.items())},
        "params": values,
        "libraries": _versions(libraries),
    }
    return key | {"machine": _processor()} if stage == "speed" else key


def modules(stage: str, *more: str) -> dict[str, bytes]:
    """Returns the source of the stage, of `more`, and of all that they import, however far."""
    found, waiting = {}, [f"stages.{stage}", *more]
    seen = set(waiting)
    while waiting:
        name = waiting.pop()
        reached = {name.rpartition(".")[0]}
        if not name.startswith(_NOT_IN_KEYS) and (path := _path(name)):
            found[name] = _source(path)
            package = name if path.stem == "__init__" else name.rpartition(".")[0]
            reached |= {resolve_name(one, package) for one in code_digests.imports(found[name])}
        waiting += reached - seen
        seen |= reached
    return found


def declared_parameters(stage: str) -> list[str] | None:
    """Returns the dotted names in the stage file's `PARAMS`. Without that, it may read them all."""
    file = ROOT / f"stages/{stage.replace('.', '/')}.py"
    for node in code_digests.parse(_source(file)).body:
        match node:
            case ast.Assign(targets=[ast.Name("PARAMS")], value=ast.Constant(str(names))):
                return names.split()
    return None


def parameters(stage: str, p: Section) -> dict[str, Any]:
    """Returns the value of each parameter that the stage declares and that can change a result."""
    values, found = p.result_values(), dict[str, Any]()
    if (names := declared_parameters(stage)) is None:
        return values
    for name in names:
        try:
            owner = functools.reduce(getattr, name.split(".")[:-1], p)
            value = getattr(owner, last := name.rpartition(".")[2])
        except AttributeError:
            raise UserError(
                f"{stage} declares {name}, which is no parameter. Mend PARAMS."
            ) from None
        if last in type(owner).model_fields:
            found |= {key: one for key, one in values.items() if f"{key}.".startswith(f"{name}.")}
        else:  # A property, which changes less often than the parameters that it follows from.
            found[name] = json.loads(json.dumps(value))  # as the key's file will hold it
    return found


def _path(module: str) -> Path | None:
    """Returns the file of one of the pipeline's own modules, or None for any other name."""
    stem = ROOT / module.replace(".", "/")
    files = [stem / "__init__.py", stem.with_name(f"{stem.name}.py")] if module else []
    return next((one for one in files if one.is_file()), None)


def _source(path: Path) -> bytes:
    try:
        code_digests.parse(source := path.read_bytes())
    except SyntaxError as error:
        raise UserError(f"{path}, line {error.lineno}: {error.msg}. Mend that line.") from error
    return source


def _idle(stage: str, values: dict[str, Any]) -> set[str]:
    """Returns the libraries that the stage's code can import, but does not with these values."""
    selects = values.get("finetune.select_by") == "similarity"
    used = {
        "whowhatbench": values.get("wwb.engine") == "whowhatbench",
        "gguf": any("gguf" in name for name in values.get("export.formats", ())),
        "compressed_tensors": "compressed-tensors" in values.get("export.formats", ()),
        "lm_eval": values.get("lm_eval.tasks"),
        "sentence_transformers": stage not in ("finetune", "tune_float") or selects,
    }
    return {name for name, is_used in used.items() if not is_used}


def _versions(imported: set[str]) -> dict[str, str]:
    libraries = imported - _PLUMBING - sys.stdlib_module_names - {"", "stages"}
    names = {name for library in libraries for name in _DISTRIBUTIONS.get(library, (library,))}
    return {name: version for name in sorted(names) if (version := _version(name))}


@functools.cache
def _version(name: str) -> str:
    """Takes the name of a distribution, or of a module that has another, as `sklearn` does."""
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return " ".join(map(metadata.version, metadata.packages_distributions().get(name, ())))


def _processor() -> dict[str, Any]:
    """Returns what tells this kind of CPU from another, and how many cores this process may use."""
    if not _CPU_INFO.exists():
        return {"model name": platform.processor(), "cores": os.cpu_count()}
    lines = (line.partition(":") for line in _CPU_INFO.read_text().splitlines())
    fields = {name.strip(): value.strip() for name, _, value in lines}
    kind = {name: fields[name] for name in _CPU_FIELDS if name in fields}
    return kind | {"cores": len(os.sched_getaffinity(0))}
