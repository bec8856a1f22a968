"""The calculated sizes against written ones, and what is said of them."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import tiny

from benchmarks import random_models
from quantmill import cli
from stages.core.errors import UserError
from stages.core.pipeline import estimate

WIDE = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 3}


@pytest.fixture
def estimated(project, capsys):
    def run(*options):
        capsys.readouterr()
        estimate.main(["--json", *options])
        return json.loads(capsys.readouterr().out)

    return run


def only_a_config(project, shape, **values):
    random_models.config_of(shape).save_pretrained("big")
    Path("params.yaml").write_bytes((tiny.ROOT / "params.yaml").read_bytes())
    project.set({"model": "big"} | values)


def test_the_written_weights_are_as_large_as_estimated(project, tmp_path, estimated):
    formats = ["compressed-tensors", "gguf-codes"]
    project.set({"model": str(tiny.save(tmp_path / "wide", **WIDE)), "export.formats": formats})
    said = estimated()
    project.run("resolve", "preflight", "prepare", "tokenize", "calibration", "tune_float")
    project.run("rotate", "sensitivity", "compress")
    planned = json.loads(project.read("out/compressed/compressed-tensors/manifest.json"))["plan"]
    assert said["export"] == said["exports"][formats[0]] == planned["size_bytes"]
    written = sum(file.stat().st_size for file in Path("out/compressed/gguf-codes").iterdir())
    assert said["stages"]["compress@gguf-codes"]["disk"] == pytest.approx(written, rel=0.1)


def test_each_listed_format_has_its_stages_and_only_openvino_a_trace(project, estimated):
    only_a_config(project, "Llama-3.1-8B", **{"export.formats": ["gguf", "gguf-Q8_0", "gguf-3000"]})
    said = estimated("--gpus=1")
    # llama.cpp's own files of this model take 4.9 and 8.5 GB.
    assert list(said["exports"].values()) == pytest.approx([4.9e9, 8.5e9, 3e9], rel=0.07)
    assert [name for name in said["stages"] if name.startswith(("prepare", "compress"))] == [
        f"compress@{name}" for name in said["exports"]
    ]
    project.set({"export.formats": ["openvino"]})
    trace = estimated("--gpus=1")["stages"]["prepare@openvino"]["disk"]
    assert trace == pytest.approx(16.06e9, rel=0.01)


@pytest.mark.parametrize(
    ("shape", "gigabytes", "fits"),
    [("Llama-3.1-8B", 24, True), ("Llama-3.1-70B", 80, True), ("Llama-3.1-70B", 24, False)],
)
def test_it_says_whether_the_defaults_fit_a_gpu(project, estimated, shape, gigabytes, fits):
    only_a_config(project, shape)
    said = estimated(f"--gpu-gb={gigabytes}")
    assert said["fits"] == fits
    assert said["seconds"] > estimated("--gpu-gb=400")["seconds"]
    assert not any(need["gpu"] for need in estimated("--gpus=0")["stages"].values())


def test_the_users_chats_decide_the_memory_and_time_of_tuning(project, estimated):
    def tuning(count, words, **values):
        chat = [{"role": role, "content": "the " * words} for role in ("user", "assistant")]
        tiny.write_jsonl("chats.jsonl", [{"messages": chat}] * count)
        values |= {"data.source": "chats.jsonl", "finetune.objective": "sft"}
        only_a_config(project, "Llama-3.1-8B", **values)
        return estimated("--gpu-gb=24")["stages"]["tune_float"]

    usual, long, many = tuning(200, 1000), tuning(200, 16_000), tuning(2000, 1000)
    assert usual["gpu"] == many["gpu"] < 24e9 < long["gpu"]
    assert many["seconds"] > 5 * usual["seconds"]
    assert tuning(200, 16_000, **{"data.seqlen": 2048})["gpu"] == usual["gpu"]


def test_an_adapters_merged_model_takes_four_bytes_a_weight(project, tmp_path, estimated):
    assert "merge" not in estimated()["stages"]
    model, base = tiny.model(), tiny.save(tmp_path / "base")
    weights, model.name_or_path = model.num_parameters(), str(base)
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    adapted.save_pretrained("adapter")
    project.set({"model": "adapter"})
    assert estimated()["stages"]["merge"]["disk"] == 4 * weights


@pytest.mark.parametrize("options", ["--gpu-gb=0", "--gpu-gb=nan", "--gpu-gb=24 --gpus=0"])
def test_a_gpu_that_cannot_be_is_refused(estimated, options):
    with pytest.raises(UserError, match="above 0"):
        estimated(*options.split())


def test_the_command_needs_only_a_config(project, capfd):
    only_a_config(project, "Llama-3.1-70B")
    with pytest.raises(SystemExit, match=r"^0$"):
        cli.main(["estimate", "--gpu-gb", "24"])
    said = capfd.readouterr().out
    assert "compress@openvino needs about" in said and "set compress.device to cpu" in said
    assert "calibrates on 524,288 tokens" in said and "It fits" not in said


def test_preflight_warns_before_it_needs_any_weights(project, capsys):
    config = random_models.config_of("Llama-3.1-70B", 2)
    config.vocab_size = 2 * shutil.disk_usage(".").total // config.hidden_size
    config.save_pretrained("big")
    project.set({"model": "big"})
    project.run("resolve")
    with pytest.raises(SystemExit):
        project.run("preflight")
    said = capsys.readouterr().out
    assert "prepare@openvino needs about" in said and "a whole run needs about" in said
