"""The import rules, and dvc.yaml against the code."""

import re
import subprocess
import sys

import pytest
from tiny import ROOT

from stages.core import paths
from stages.core.pipeline import code_digests, keys

STAGES = keys.declared("resolve")
ALL = STAGES | keys.declared("embed.resolve")
IMPORTS = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts): code_digests.imports(file.read_bytes())
    for file in (ROOT / "stages").rglob("*.py")
}
# What each package of stages.core may import, besides `base` and itself.
MAY_IMPORT = {
    "base": "",
    "files": "",
    "data": "",
    "reading": "files data",
    "model": "data",
    "calibration": "data",
    "distributed": "model",
    "quant": "data model",
    "teacher": "data model distributed",
    "train": "data model distributed quant teacher",
    "rotation": "data model distributed quant train",
    "export": "data model quant",
    "scoring": "files data model calibration teacher export",
    "llama_cpp": "data model quant rotation scoring",
    "reporting": "scoring train.objective embedding.scores",
    "embedding": "files data reading model distributed quant train scoring reporting",
    "runner": "files model calibration distributed quant settings params reporting "
    "embedding.verdict",
}


def outputs(stage):
    entries = [entry for kind in ("outs", "metrics", "plots") for entry in stage.get(kind, [])]
    return {entry if isinstance(entry, str) else next(iter(entry)) for entry in entries}


def test_imports_follow_the_rules():
    broken = []
    for module, imported in IMPORTS.items():
        package = [*module.split("."), ""][2] if module.startswith("stages.core.") else None
        for name in imported:
            target = name.removeprefix("stages.core.")
            if name in {f"stages.{stage}" for stage in ALL}:
                broken.append((module, name))
            elif name in IMPORTS and package in MAY_IMPORT:
                allowed = {"base", "errors", "paths", package, *MAY_IMPORT[package].split()}
                if not allowed & {target, target.split(".")[0], target.split(".")[-1]}:
                    broken.append((module, name))
    assert broken == []
    assert {one.parent.name for one in ROOT.glob("stages/core/*/__init__.py")} == set(MAY_IMPORT)


def test_no_folder_grows_past_twenty_files():
    folders = {file.parent for file in (ROOT / "stages/core").rglob("*.py")}
    assert [one for one in folders if len(list(one.glob("*.py"))) > 20] == []


def test_no_library_is_patched():
    tools = {"unittest", "unittest.mock", "transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS"}
    assert sorted(module for module, imported in IMPORTS.items() if imported & tools) == []


@pytest.mark.parametrize(
    ("library", "place"),
    [
        ("nncf", "quant"),
        ("openvino", "export"),
        ("optimum", "export"),
        ("lm_eval", "scoring.lm_eval_harness"),
        ("gguf", "llama_cpp"),
        ("compressed_tensors", "export"),
        ("wandb", "train.wandb_logging"),
        ("whowhatbench", "scoring.wwb_package"),
    ],
)
def test_one_place_speaks_to_each_large_library(library, place):
    users = {m for m, found in IMPORTS.items() if library in {n.split(".")[0] for n in found}}
    # The embedding model is no causal one, and has its own way into and out of OpenVINO.
    allowed = tuple(f"stages.core.{name}" for name in (place, "embedding"))
    assert users and [module for module in users if not module.startswith(allowed)] == []


@pytest.mark.parametrize("name", [name for name in ALL if not name.endswith("resolve")])
def test_a_stage_declares_its_key_and_exactly_the_artifacts_that_it_names(name):
    stage, source = ALL[name], b"".join(keys.modules(name).values()).decode()
    named = {getattr(paths, one) for one in re.findall(r"\bpaths\.([A-Z_]+)\b", source)}
    named -= {paths.DETAILS, paths.REPLIES, paths.REQUESTS, paths.FORMAT_CARD_TEMPLATE}
    if name not in (
        "merge",
        "preflight",
    ):  # To the others it is the model, which its pin stands for.
        named -= {paths.MERGED}
    if "model_card.add(" in source or "model_card.write(" in source:
        named |= {paths.NOTICES_PIN, paths.CARD_TEMPLATE}
    if name != "baseline":  # It alone depends on the schemes without the rest of the plan.
        named = {paths.PLAN if one == paths.PLAN_SCHEMES else one for one in named}
    named -= {paths.PARAMS, paths.ROOT}
    used = {one.parent if one.parent.name in ("templates", "texts") else one for one in named}
    assert stage["cmd"] == f"python -m stages.{name}" and "params" not in stage
    assert stage["deps"][0] == keys.file(name).as_posix()
    assert {*stage["deps"][1:], *outputs(stage)} == {
        one.as_posix() for one in used if one.parts[1:]
    }


@pytest.mark.parametrize("folder", ["stages", "stages/embed"])
def test_every_stage_file_is_a_stage_of_a_short_dvc_yaml(folder):
    recipe = folder.removeprefix("stages").strip("/")
    files = {f"{recipe}.{file.stem}".lstrip(".") for file in (ROOT / folder).glob("[a-z]*.py")}
    assert files == set(keys.declared(f"{recipe}.resolve".lstrip(".")))
    assert len((ROOT / recipe / "dvc.yaml").read_text().splitlines()) <= 250


@pytest.mark.parametrize(
    "name",
    ["resolve", "rotate", "selection", "teacher", "lm_eval", "merge", "sizes", "export_gguf"],
)
def test_light_stages_import_no_torch(project, name):
    project.set({"finetune.objective": "sft"})
    project.run("resolve", "preflight")
    script = (
        f"import runpy, sys; sys.path.insert(0, {str(ROOT)!r}); "
        f"runpy.run_module('stages.{name}', run_name='__main__'); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
