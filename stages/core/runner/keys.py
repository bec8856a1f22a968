"""A stage's key: all that decides its result, besides the artifacts that it reads.

`resolve` writes each key to a file, on which the stage depends in dvc.yaml. A key holds a digest of
each module that the stage imports, the parameters that it reads, and the versions of the libraries
that compute its result.
"""

import ast
import functools
import os
import platform
import sys
from collections.abc import Iterator
from importlib import metadata
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

import yaml

from stages.core.base import artifacts, paths
from stages.core.base.errors import UserError
from stages.core.base.settings import Section
from stages.core.compat import names as released
from stages.core.runner import code_digests

Key = dict[str, dict[str, Any]]
ROOT = Path(__file__).resolve().parents[3]
_CPU_INFO = Path("/proc/cpuinfo")
_CPU_FIELDS = ("model name", "cpu family", "model", "CPU implementer", "CPU part")
# These can stop a stage or report on it, but cannot change what it writes.
_NOT_IN_KEYS = (
    "stages.core.runner",
    "stages.core.base.disk",
    "stages.core.base.errors",
    "stages.core.base.resuming",
    "stages.core.base.signals",
    "stages.core.compat.finder",
    "stages.core.compat.names",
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
    "safetensors",
    "tqdm",
    "yaml",
}
# The distributions behind an imported name, where that is not simply the one of the same name.
_DISTRIBUTIONS = {
    "compressed_tensors": ("compressed-tensors",),
    "PIL": ("pillow",),
    "openvino_genai": ("openvino-genai", "openvino", "openvino-tokenizers"),
    "openvino_tokenizers": ("openvino-tokenizers",),
    "optimum": ("optimum", "optimum-intel", "openvino", "openvino-tokenizers"),
    "sentence_transformers": ("sentence-transformers", "torch", "transformers", "tokenizers"),
    "transformers": ("transformers", "tokenizers", "jinja2"),
}


def declared(stage: str) -> dict[str, dict[str, Any]]:
    """Returns the stages of the dvc.yaml that holds `stage`, by their names within `stages`."""
    recipe = stage.rpartition(".")[0]
    # The repository has each further recipe in a folder. `quantmill init` writes one at the top.
    file = next(f for f in (ROOT / recipe / "dvc.yaml", ROOT / "dvc.yaml") if f.exists())
    stages = yaml.load(file.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))["stages"]
    return {f"{recipe}.{name}".lstrip("."): entry for name, entry in stages.items()}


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
    sources = modules(stage)
    imported = {name for one in sources.values() for name in code_digests.imports(one)}
    values = p.result_values()
    key: Key = {
        "code": {name: _digest(name, source) for name, source in sorted(sources.items())},
        "params": {name: values[name] for name in parameters(stage, p)},
        "libraries": _versions(
            {name.partition(".")[0] for name in imported} - _idle(stage, values)
        ),
    }
    return key | {"machine": _processor()} if stage == "speed" else key


def modules(stage: str) -> dict[str, bytes]:
    """Returns the source of the stage, and of each module that it imports, directly or not."""
    found, waiting = {}, [f"stages.{stage}"]
    seen = set(waiting)
    while waiting:
        name = waiting.pop()
        reached = {name.rpartition(".")[0], *released.homes(name)}
        if not name.startswith(_NOT_IN_KEYS) and (path := _path(name)):
            found[name] = _source(path)
            package = name if path.stem == "__init__" else name.rpartition(".")[0]
            reached |= {resolve_name(one, package) for one in code_digests.imports(found[name])}
        waiting += reached - seen
        seen |= reached
    return found


def parameters(stage: str, p: Section) -> list[str]:
    """Returns the dotted names of the result-changing parameters that the stage's file reads.

    The file says `p = params.load()`, and then `p.lr` or `p.data.seqlen`. A section that it passes
    on whole counts whole, and if it passes on `p`, or loads them otherwise, all parameters count.
    """
    read = set()
    for chain in _parameter_chains(_source(ROOT / f"stages/{stage.replace('.', '/')}.py")):
        value, depth = p, 0
        for name in chain:
            if not isinstance(value, Section) or name not in type(value).model_fields:
                break
            value, depth = getattr(value, name), depth + 1
        read.add("".join(f"{name}." for name in chain[:depth]))
    return [name for name in p.result_values() if f"{name}.".startswith(tuple(read))]


def _parameter_chains(source: bytes) -> Iterator[list[str]]:
    """Yields `["data", "seqlen"]` for `p.data.seqlen`, and `[]` for any use of all parameters."""
    nodes = list(ast.walk(code_digests.parse(source)))
    parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}
    for node in nodes:
        if isinstance(node, ast.Call) and ast.unparse(node.func).startswith("params.load"):
            if not ast.unparse(parents[node]).startswith("p = "):
                yield []
        elif isinstance(node, ast.Name) and node.id == "p" and isinstance(node.ctx, ast.Load):
            chain = []
            while isinstance(outer := parents[node], ast.Attribute):
                chain.append(outer.attr)
                node = outer
            yield chain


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


def _digest(module: str, source: bytes) -> str:
    is_settings = module.startswith("stages.core.") and module.endswith(".settings")
    return code_digests.of_methods(source) if is_settings else code_digests.of_module(source)


def _idle(stage: str, values: dict[str, Any]) -> set[str]:
    """Returns the libraries that the stage's code can import, but does not with these values."""
    selects = values.get("finetune.select_by") == "similarity"
    used = {
        "whowhatbench": values.get("wwb.engine") == "whowhatbench",
        "gguf": "gguf" in values.get("export.formats", ()),
        "compressed_tensors": "compressed-tensors" in values.get("export.formats", ()),
        "lm_eval": values.get("lm_eval.tasks"),
        "sentence_transformers": stage != "finetune" or selects,
    }
    return {name for name, is_used in used.items() if not is_used}


def _versions(imported: set[str]) -> dict[str, str]:
    libraries = imported - _PLUMBING - sys.stdlib_module_names - {"", "stages"}
    names = {name for one in libraries for name in _DISTRIBUTIONS.get(one, (one,))}
    return {name: version for name in sorted(names) if (version := _version(name))}


@functools.cache
def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _processor() -> dict[str, Any]:
    """Returns what tells this kind of CPU from another, and how many cores this process may use."""
    if not _CPU_INFO.exists():
        return {"model name": platform.processor(), "cores": os.cpu_count()}
    lines = (line.partition(":") for line in _CPU_INFO.read_text().splitlines())
    fields = {name.strip(): value.strip() for name, _, value in lines}
    kind = {name: fields[name] for name in _CPU_FIELDS if name in fields}
    return kind | {"cores": len(os.sched_getaffinity(0))}
