"""The import rules, and dvc.yaml against the code."""

import graphlib
import re
import subprocess
import sys

import pytest
from tiny import ROOT

from stages.core import paths
from stages.core.pipeline import code_digests, keys

STAGES = keys.declared("resolve")
ALL = STAGES | keys.declared("embed.resolve")
SOURCES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
    for file in (ROOT / "stages").rglob("*.py")
}
IMPORTS = {module: code_digests.imports(file.read_bytes()) for module, file in SOURCES.items()}
FORMATS = [file.parent.name for file in ROOT.glob("stages/core/formats/*/__init__.py")]


def within(module, *packages):
    return any(f"{module}.".startswith(f"stages.core.{package}.") for package in packages)


def fixed_paths(module):
    """Those that it names. A file's name within a folder, such as `paths.DETAILS`, is none."""
    names = set(re.findall(r"\bpaths\.([A-Z_0-9]+)\b", SOURCES[module].read_text()))
    values = (getattr(paths, name) for name in names - {"ROOT", "PARAMS"})
    return {path for path in values if not isinstance(path, str)}


def outputs(stage):
    entries = [entry for kind in ("outs", "metrics", "plots") for entry in stage.get(kind, [])]
    return {entry if isinstance(entry, str) else next(iter(entry)) for entry in entries}


def test_imports_have_no_cycle():
    graph = {module: imported & IMPORTS.keys() - {module} for module, imported in IMPORTS.items()}
    del graph["stages.core.formats.format"]  # It imports the types of its protocols for mypy alone.
    assert set(graphlib.TopologicalSorter(graph).static_order()) == IMPORTS.keys()


def test_nothing_imports_a_stage():
    stages = {f"stages.{stage}" for stage in ALL}
    assert [module for module, imported in IMPORTS.items() if imported & stages] == []


def test_no_library_is_patched():
    tools = {"unittest", "unittest.mock", "transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS"}
    assert sorted(module for module, imported in IMPORTS.items() if imported & tools) == []


@pytest.mark.parametrize("name", FORMATS)
def test_only_the_list_of_formats_imports_a_format(name):
    package = f"formats.{name}"
    users = {m for m, imported in IMPORTS.items() if any(within(n, package) for n in imported)}
    # The embedding model is no causal one, and has its own way into and out of OpenVINO.
    outside = {m for m in users if not within(m, package, "embedding") and "stages.embed." not in m}
    assert outside == {"stages.core.formats.settings"}


@pytest.mark.parametrize(
    ("library", "places"),
    [
        ("openvino", "formats.openvino embedding"),
        ("optimum", "formats.openvino embedding"),
        ("gguf", "formats.gguf"),
        ("compressed_tensors", "formats.compressed_tensors"),
        ("nncf", "quant embedding"),
        ("lm_eval", "evaluation.lm_eval_harness"),
        ("wandb", "train.wandb_logging"),
        ("whowhatbench", "evaluation.wwb_package"),
    ],
)
def test_one_place_speaks_to_each_large_library(library, places):
    users = {m for m, imported in IMPORTS.items() if any(n.startswith(library) for n in imported)}
    assert users and [module for module in users if not within(module, *places.split())] == []


def test_the_library_opens_no_fixed_path():
    commands = "report.comparison", "report.experiments"  # `quantmill compare` is no stage.
    # These only name a folder: where users take a format from, and an adapter's merged base.
    naming = {f"stages.core.formats.{name}" for name in FORMATS}
    naming.add("stages.core.train.trainable.peft_lora")
    library = {m for m in SOURCES if m.startswith("stages.core.")} - naming
    free = "paths", "pipeline", "embedding", *commands
    assert {m: fixed_paths(m) for m in library if fixed_paths(m) and not within(m, *free)} == {}


@pytest.mark.parametrize("name", [name for name in ALL if not name.endswith("resolve")])
def test_a_stage_declares_its_key_and_exactly_the_artifacts_that_it_names(name):
    stage, is_each = ALL[name], keys.is_for_each_format(name)
    readers = [f"stages.{name}", *(m for m in keys.modules(name) if within(m, "embedding"))]
    named = set().union(*map(fixed_paths, readers))
    if name in ("preflight", "embed.tokenize"):  # It copies the files that this pins.
        named.add(paths.NOTICES_PIN)
    if name.startswith("embed."):  # Its pin says whether the model's own code may run.
        named.add(paths.MODEL_PIN)
    used = {path.parent if path.parent.name in ("templates", "texts") else path for path in named}
    assert stage["cmd"] == f"python -m stages.{name}" + " ${item}" * is_each
    assert stage["deps"][0] == keys.file(name + "@${item}" * is_each).as_posix()
    assert "params" not in stage
    declared = {*stage["deps"][1:], *outputs(stage)}
    assert {path.partition("/${item}")[0] for path in declared} == {p.as_posix() for p in used}


def test_a_stage_of_one_entry_depends_on_no_folder_of_all_entries():
    folders = {out.partition("/${item}") for stage in STAGES.values() for out in outputs(stage)}
    parents = {parent for parent, entry, _ in folders if entry}
    assert [name for name, s in STAGES.items() if parents & set(s.get("deps", ()))] == ["evaluate"]


@pytest.mark.parametrize("folder", ["stages", "stages/embed"])
def test_every_stage_file_is_one_of_at_most_twenty_stages(folder):
    recipe = folder.removeprefix("stages").strip("/")
    files = {f"{recipe}.{file.stem}".lstrip(".") for file in (ROOT / folder).glob("[a-z]*.py")}
    assert files == set(keys.declared(f"{recipe}.resolve".lstrip("."))) and len(files) <= 20


LIGHT = """
import runpy, sys
for stage in sys.argv[1:]:
    sys.argv = stage.split("@")
    runpy.run_module(f"stages.{sys.argv[0]}", run_name="__main__")
    assert "torch" not in sys.modules, stage
"""


def test_stages_with_nothing_to_do_import_no_torch(project, monkeypatch):
    project.set({"finetune.objective": "sft", "finetune.epochs": 0})
    project.set({"export.formats": ["compressed-tensors"]})
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    shared = "resolve", "merge", "teacher", "tune_float", "rotate", "export_float", "sensitivity"
    each = (f"{stage}@compressed-tensors" for stage in ("finetune", "lm_eval"))
    subprocess.run([sys.executable, "-c", LIGHT, *shared, *each], check=True)
