"""What `resolve` pins, and what it and `preflight` refuse."""

import json
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import httpx
import huggingface_hub
import pytest
import tiny
import transformers

from stages.core.errors import UserError
from stages.core.formats.openvino import families
from stages.core.pipeline import digests, pinning


def all_pins(project):
    project.run("resolve")
    files = (file for file in Path("out/pins").iterdir() if ".places" not in file.name)
    return {file.stem: file.read_bytes() for file in files}


def changed(before, after):
    return {name for name in before if before[name] != after[name]}


def test_a_pin_changes_with_its_content_and_with_nothing_else(project, checkpoint):
    shutil.copytree(checkpoint, "model")
    project.set({"model": "model"})
    first = all_pins(project)

    os.utime("model/config.json", (1, 1))
    Path("model/.DS_Store").write_text("litter")
    project.set({"lr": 0.5, "seed": 7, "selection.prompts": "unused.txt"})
    assert all_pins(project) == first

    Path("model/generation_config.json").write_text("{}")
    second = all_pins(project)
    assert changed(first, second) == {"model", "teacher"}

    Path("data/train_prompts.txt").write_text("other text")
    assert changed(second, third := all_pins(project)) == {"data"}

    Path("model/README.md").write_text("A new card.")
    assert changed(third, all_pins(project)) == {"notices"}


def test_what_preflight_settles_does_not_depend_on_the_list(project):
    written = []
    for entries in (["gguf"], ["compressed-tensors"], ["gguf-codes", "openvino", "gguf-Q8_0"]):
        project.set({"export.formats": entries})
        project.run("resolve", "preflight")
        written.append(digests.of(Path("out/preflight")))
    assert len(set(written)) == 1


def test_linked_folders_are_read_and_pinned(project):
    for name in ("rows", "elsewhere"):
        Path(name).mkdir()
        Path(name, "a.txt").write_text(name)
    Path("rows/linked").symlink_to("../elsewhere")
    Path("rows/loop").symlink_to(".")
    assert digests.visible_files(Path("rows")) == [Path("rows/a.txt"), Path("rows/linked/a.txt")]
    before = pinning.pin_folder("key", "rows")
    Path("elsewhere/a.txt").write_text("edited")
    assert pinning.pin_folder("key", "rows") != before
    shutil.rmtree("elsewhere")
    with pytest.raises(UserError, match=r"rows/linked is a link to ../elsewhere, which is gone"):
        pinning.pin_folder("key", "rows")


def test_an_experiments_copy_reads_a_partly_tracked_folder_whole(project, tmp_path, monkeypatch):
    whole = pinning.pin_folder("key", "data")
    (tmp_path / "copy/data").mkdir(parents=True)
    shutil.copy("data/eval_prompts.txt", tmp_path / "copy/data")
    monkeypatch.setenv("DVC_ROOT", str(project.folder))
    monkeypatch.chdir(tmp_path / "copy")
    assert pinning.pin_folder("key", "data") == whole
    Path("data/eval_prompts.txt").write_text("as it was when it was queued")
    with pytest.raises(UserError, match="git holds only a part"):
        pinning.pin_folder("key", "data")


def test_an_edit_that_keeps_a_large_files_size_and_date_is_seen(project):
    big = Path("big.txt")
    big.write_bytes(b"a" * 2**22)
    first, status = pinning.pin_file("key", "big.txt"), big.stat()
    assert pinning.pin_file("key", "big.txt") == first
    big.write_bytes(b"b" * 2**22)
    os.utime(big, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert pinning.pin_file("key", "big.txt") != first


@pytest.fixture
def hub(monkeypatch):
    """A hub whose newest commit the test sets. With None it cannot be reached."""
    state = SimpleNamespace(sha="1" * 40)

    def repo_info(*_, **__):
        if state.sha is None:
            raise httpx.ConnectError("no route")
        return state

    monkeypatch.setattr(huggingface_hub.HfApi, "repo_info", repo_info)
    return state


def test_a_hub_revision_moves_only_on_request(project, hub, checkpoint, monkeypatch):
    monkeypatch.setattr("stages.core.pipeline.pins.fetch_config", lambda _: checkpoint)
    project.set({"model": "maker/model", "data.source": "maker/text"})
    first = all_pins(project)
    for hub.sha in ["2" * 40, None]:
        assert all_pins(project) == first

    hub.sha = "2" * 40
    kept = [line for line in pinning.REVISIONS.read_text().splitlines() if "/model" not in line]
    pinning.REVISIONS.write_text("\n".join(kept))
    second = all_pins(project)
    assert changed(first, second) == {"model", "teacher"}
    assert json.loads(second["model"])["version"] == "2" * 40


def test_offline_a_new_id_is_pinned_from_the_hubs_cache(project, hub, tmp_path, monkeypatch):
    hub.sha = None
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(UserError, match=r"not a local path.*Check the spelling"):
        pinning.pin_model("model", "maker/model")

    cached = tmp_path / "models--maker--model"
    (cached / "snapshots" / ("3" * 40)).mkdir(parents=True)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("3" * 40)
    assert pinning.pin_model("model", "maker/model").version == "3" * 40


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"lr": "abc"}, "lr is 'abc'"),
        ({"export.formats": []}, "list the formats to write.*`quantmill upgrade`"),
        ({"model": "./missing"}, "not a folder with a config.json"),
        ({"data.source": "data/missing.txt"}, "data.source: data/missing.txt does not exist"),
        ({"data.source": "."}, "holds the pipeline's outputs"),
        ({"wwb.prompts": "data"}, "is a folder"),
        ({"wwb.prompts": "missing"}, "wwb.prompts: missing does not exist"),
        (
            {"finetune.select_by": "similarity", "selection.prompts": "data/eval_prompts.txt"},
            "shares 3 of its prompts with wwb.prompts",
        ),
        ({"teacher.model": "a/b", "finetune.objective": "sft"}, "learns from no teacher"),
        ({"data.seqlen": 257}, "Lower it to 256"),
    ],
)
def test_bad_parameters_are_refused(project, values, message):
    project.set(values)
    with pytest.raises(SystemExit, match=message):
        project.run("resolve", "preflight")


def test_a_missing_whowhatbench_says_how_to_get_it(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "whowhatbench", None)
    project.set({"wwb.engine": "whowhatbench"})
    with pytest.raises(SystemExit, match=r"who_what_benchmark.*builtin"):
        project.run("resolve")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "doge"}, "cannot export doge models.*install a newer optimum-intel"),
        ({"model_type": "bert"}, "bert is an encoder model"),
        ({"model_type": "not_a_type"}, "built into it"),
        ({"model_type": "llama", "quantization_config": {"bits": 4}}, "already quantized"),
        ({"model_type": "doge", "quantization_config": {"quant_method": "fp8"}}, "cannot export"),
        ({"model_type": "olmo3"}, "cannot export olmo3"),
        ({"model_type": "qwen3_next"}, r"at most 4\.57\.6.*No version from 5\.0 to 5\.15"),
        ({"model_type": "smolvlm", "vision_config": {}}, "No version from"),
        ({"model_type": "llama"}, "no tokenizer"),
    ],
)
def test_unusable_models_are_refused_before_anything_costly(project, config, message):
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps(config))
    project.set({"model": "model"})
    with pytest.raises(SystemExit, match=message):
        project.run("resolve", "merge", "preflight")


def test_an_architecture_capped_below_the_installed_transformers_is_refused(monkeypatch):
    from optimum.exporters.openvino.model_configs import Gemma2OpenVINOConfig

    monkeypatch.setattr(Gemma2OpenVINOConfig, "MAX_TRANSFORMERS_VERSION", "4.57.6")
    message = f"at most 4.57.6, and {transformers.__version__} is installed. No version"
    with pytest.raises(UserError, match=message):
        families.require_exportable("gemma2")


def test_a_checkpoint_that_lacks_weights_is_not_filled_with_noise(project):
    tiny.save(Path("model"), num_hidden_layers=1)
    tiny.model().config.save_pretrained("model")
    project.set({"model": "model"})
    with pytest.raises(SystemExit, match=r"lacks 9 weights"):
        project.run("resolve", "preflight", "tokenize", "references")


@pytest.mark.parametrize(
    ("config", "version"),
    [
        ({"model_type": "qwen3_5", "vision_config": {}}, "5.15.1"),
        ({"model_type": "gemma"}, "5.0.0"),
        ({"model_type": "gemma4", "vision_config": {}}, "5.15.1"),
    ],
)
def test_preflight_names_the_command_for_the_right_transformers(
    project, monkeypatch, config, version
):
    monkeypatch.setattr("stages.core.formats.openvino.families.transformers.__version__", "5.1.0")
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps(config))
    project.set({"model": "model"})
    with pytest.raises(SystemExit, match=f"`pip install transformers=={version}`"):
        project.run("resolve", "preflight")
