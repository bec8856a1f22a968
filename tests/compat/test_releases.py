"""What each release stored opens today, and gives the same model.

format_1/ holds two tiny random checkpoints. In runs/, each format's folder has what its release
made of them with the parameters in changes.yaml. logits.safetensors has its two exports' logits at
the end of TOKENS.
"""

import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from stages.core import params
from stages.core.errors import UserError
from stages.core.formats.openvino import runtime
from stages.core.model import devices, forward, loading, tuned_float
from stages.core.pipeline import artifacts
from stages.core.quant import migration

FIRST, SECOND = (Path(__file__).parent / f"format_{number}" for number in (1, 2))
RUNS = [*sorted(FIRST.glob("runs/*")), *sorted(SECOND.glob("runs/*"))]
TOKENS = torch.arange(5, 45, 5)[None]


def restore(project, run):
    """Makes `project` a folder in which the run's release has got as far as `finetune`."""
    shutil.copytree(FIRST / ("phi3" if run.name == "awq" else "llama"), "model")
    shutil.copy(run.parents[1] / "params.yaml", "params.yaml")
    project.set(yaml.safe_load((run / "changes.yaml").read_text()))
    for folder in (run.with_name("gptq") / "tokens", *run.glob("*/")):
        shutil.copytree(folder, f"out/{folder.name}", dirs_exist_ok=True)
    project.run("resolve", "preflight", "export_original")


def error(run, export):
    model = runtime.load(Path("out", export), runtime.EXACT)
    expected = load_file(run / "logits.safetensors")[export]
    return forward.relative_error(runtime.logits(model, TOKENS)[-3:], expected)


@pytest.mark.parametrize("run", RUNS, ids=lambda run: f"{run.parents[1].name}-{run.name}")
def test_artifacts_give_the_exports_that_they_gave(project, run):
    restore(project, run)
    project.run("export_tuned", "export_initial", "layers")
    assert error(run, "initial_model") < 1e-4 and error(run, "tuned_model") < 1e-4


def test_a_stored_adapter_merges_as_it_did():
    folder, model = SECOND / "runs/reround/adapter", loading.load_mapped(FIRST / "llama")
    stored = load_file(folder / "adapter_model.safetensors")
    merged = tuned_float.replacements(folder, model, devices.CPU.device)
    assert len(merged) == 7
    for name, make in merged.items():
        a, b = (stored[f"base_model.model.{name[:-7]}.lora_{key}.weight"] for key in "AB")
        assert b.any()
        torch.testing.assert_close(make(), model.get_parameter(name) + b @ a, rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    "file", [FIRST / "params.yaml", FIRST / "params_with_fewer_keys.yaml", SECOND / "params.yaml"]
)
def test_parameters_keep_their_values(file):
    loaded = params.load(file).model_dump(mode="json")
    for key, value in yaml.safe_load(file.read_text()).items():
        assert (
            loaded[key].items() >= value.items()
            if isinstance(value, dict)
            else loaded[key] == value
        )


def test_a_tuned_artifact_with_no_weights_file_opens(tmp_path):
    run = FIRST / "runs/rtn"
    shutil.copy(run / "tuned/quantizers.safetensors", tmp_path)
    artifacts.write_manifest(tmp_path, epoch=2, validation={"loss": 0.1})
    found, expected = (
        migration.read(FIRST / "llama", run / "compressed", tuned).parts()
        for tuned in (tmp_path, run / "tuned")
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("compressed", [FIRST / "runs/awq", SECOND / "runs/gptq"])
def test_a_tuned_artifact_of_another_run_is_refused(compressed):
    with pytest.raises(UserError, match="Run `dvc repro` to remake it"):
        migration.read(FIRST / "phi3", compressed / "compressed", FIRST / "runs/rtn/tuned")
