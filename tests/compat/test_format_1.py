"""What the first release stored opens today, and gives the same model.

format_1/ holds two tiny random checkpoints and, in runs/, what that release made of them with the
parameters in changes.yaml. logits.safetensors has its two exports' logits at the end of TOKENS.
"""

import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from stages.core import params, running
from stages.core.base import artifacts
from stages.core.export import openvino_runtime
from stages.core.model import devices, forward

STORED = Path(__file__).parent / "format_1"
TOKENS = torch.arange(5, 45, 5)[None]


def restore(project, run):
    """Makes `project` a folder in which the first release has got as far as `finetune`."""
    shutil.copytree(STORED / ("phi3" if run == "awq" else "llama"), "model")
    shutil.copy(STORED / "params.yaml", "params.yaml")
    project.set(yaml.safe_load((STORED / "runs" / run / "changes.yaml").read_text()))
    project.run("resolve", "preflight")
    for name in ("tokens", "teacher", "selection"):
        shutil.copytree(STORED / "runs/gptq" / name, f"out/{name}")
    for name in ("rotation", "compressed", "tuned"):
        shutil.copytree(STORED / "runs" / run / name, f"out/{name}")


def error(run, export):
    model = openvino_runtime.load(Path("out", export), openvino_runtime.EXACT)
    expected = load_file(STORED / "runs" / run / "logits.safetensors")[export]
    return forward.relative_error(openvino_runtime.logits(model, TOKENS)[-3:], expected)


@pytest.mark.parametrize("run", ["gptq", "awq", "rtn", "rotated", "float"])
def test_artifacts_give_the_exports_that_they_gave(project, run):
    restore(project, run)
    project.run("export_original", "export_initial", "export_tuned", "layers")
    assert error(run, "initial_model") < 1e-4 and error(run, "tuned_model") < 1e-4


def test_an_unfinished_run_goes_on_to_the_same_model(project, steps):
    restore(project, "gptq")
    project.set({"finetune.skip_calibrated": False})  # as the changelog says
    shutil.rmtree("out/tuned")
    name = running.inputs("finetune").fingerprint(str(devices.CPU))
    shutil.copytree(STORED / "runs/gptq/checkpoint", f"out/checkpoints/{name}")
    project.run("finetune", "export_tuned")
    assert steps.taken == 2  # of 8
    assert error("gptq", "tuned_model") < 1e-3


@pytest.mark.parametrize("name", ["params.yaml", "params_with_fewer_keys.yaml"])
def test_parameters_keep_their_values(name):
    loaded = params.load(STORED / name).model_dump(mode="json")
    for key, value in yaml.safe_load((STORED / name).read_text()).items():
        assert (
            loaded[key].items() >= value.items()
            if isinstance(value, dict)
            else loaded[key] == value
        )


def test_a_tuned_artifact_with_no_weights_file_opens(project):
    restore(project, "rtn")
    Path("out/tuned/weights.safetensors").unlink()
    artifacts.write_manifest(Path("out/tuned"), epoch=2, validation={"loss": 0.1})
    project.run("export_tuned")
    assert error("rtn", "tuned_model") < 1e-5
