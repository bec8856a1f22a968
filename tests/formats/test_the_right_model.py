"""An export is of the weights that Transformers reads, stands alone, and tells no paths."""

import json
import shutil
from pathlib import Path

import families
import pytest
import tiny
import torch
import transformers
from codes import export_in, write
from runs import BEFORE
from safetensors.torch import load_file, save_file

from stages.core.data.settings import Chat
from stages.core.errors import UserError
from stages.core.formats.openvino import exporter, genai_check, ir, token_check, tracing, writer
from stages.core.formats.settings import Export
from stages.core.model import loading, weight_files
from stages.core.pipeline import failures
from stages.core.quant.artifact import QuantizedModel

WEIGHT = "model.layers.1.mlp.up_proj.weight"


def edit_json(file, **entries):
    file.write_text(json.dumps(json.loads(file.read_text()) | entries))


@pytest.mark.parametrize("shard", ["1GB", "300kB"])
def test_a_backup_beside_the_weights_is_not_read(tmp_path, shard):
    families.model("qwen3_moe").save_pretrained(tmp_path, max_shard_size=shard)
    stored = weight_files.mapped(tmp_path)
    for name in ("model_backup", "model-00000-of-00009", "model.old"):
        save_file({key: 2 * w for key, w in stored.items()}, tmp_path / f"{name}.safetensors")
    (tmp_path / "model.cut.safetensors").write_text("cut")
    weight_files.require_sound(tmp_path)
    found, expected = (load(tmp_path).state_dict() for load in (loading.load_mapped, loading.load))
    assert all(torch.equal(found[name], weight) for name, weight in expected.items())


def test_pytorchs_own_files_are_checked_too(tmp_path):
    (model := tiny.model()).config.save_pretrained(tmp_path)
    model.get_parameter(WEIGHT)[0, 0] = torch.nan
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="holds NaN"):
        weight_files.require_sound(tmp_path)


@pytest.mark.parametrize(
    ("changed", "said"),
    [
        (
            lambda w: {WEIGHT: w.index_fill(0, torch.tensor(3), torch.nan)},
            f"{WEIGHT} in m holds NaN",
        ),
        (lambda w: {"model.norm.weight": w[0] / 0}, "norm.weight in m holds an infinite"),
        (lambda w: {WEIGHT: w.bfloat16() - 1e5}, "beyond the 65,504 of fp16"),
        (lambda w: {WEIGHT: w.to(torch.float8_e4m3fn)}, "already quantized.*float8"),
        (lambda w: {f"{WEIGHT}_scale_inv": torch.ones(1)}, "already quantized.*scale_inv"),
        (None, "holds a PEFT adapter"),
    ],
)
def test_unsound_weights_are_refused_at_the_start(project, checkpoint, changed, said):
    stored = load_file(checkpoint / "model.safetensors")
    shutil.copytree(checkpoint, "m")
    if changed:
        save_file(stored | changed(stored[WEIGHT]), "m/model.safetensors", {"format": "pt"})
    else:
        Path("m/adapter_config.json").write_text('{"peft_type": "LORA"}')
    project.set({"model": "m"})
    with pytest.raises(SystemExit, match=said):
        project.run("resolve", "preflight")


def test_a_hybrid_is_exported_without_paging_and_the_check_sees_why(tmp_path, monkeypatch):
    model = families.save(tmp_path / "model", families.or_skip("lfm2"))
    forbidden = []
    with monkeypatch.context() as patch:
        patch.setattr(ir, "forbid_paging", forbidden.append)
        tracing.write(folder := tmp_path / "out", model)
    assert forbidden == [folder]
    in_torch = writer.torch_logits(model, QuantizedModel())
    assert genai_check.check(folder, model, Chat(), in_torch) == {"continuous_batching": False}


def test_by_default_no_text_may_get_other_tokens(traced):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["t"])  # The export knows it, but also merges it with its neighbours.
    with pytest.raises(UserError, match="splits 1 of 100 texts"):
        texts = ["Why the odd one?"] + 99 * ["Why?"]
        token_check.require_same(traced, tokenizer, texts, Export().max_token_mismatch)


@pytest.mark.parametrize("kind", ["trace", "graph", "gguf"])
def test_a_full_disk_is_named(tmp_path, checkpoint, traced, monkeypatch, kind):
    def clear(folder):
        for place in (folder, folder / ".marked"):
            place.mkdir(exist_ok=True)
            for name in ("openvino_model.bin", "model.gguf"):
                (place / name).symlink_to("/dev/full")

    monkeypatch.setattr("stages.core.pipeline.artifacts.clear", clear)

    def write_gguf():
        clear((export := export_in(tmp_path, "gguf-F16", checkpoint)).folder)
        write(export, QuantizedModel())

    writers = {
        "trace": lambda: tracing.write(tmp_path, checkpoint),
        "graph": lambda: ir.write(tmp_path, traced, QuantizedModel()),
        "gguf": write_gguf,
    }
    with pytest.raises(SystemExit, match=r"^error: the disk is full"):
        failures.run(writers[kind])


def test_a_trace_leaves_nothing_outside_its_output(tmp_path, checkpoint, monkeypatch):
    def killed(folder, *_, **__):
        folder.mkdir(exist_ok=True)
        assert [file.name for file in tmp_path.iterdir()] == ["out"]
        raise KeyboardInterrupt

    monkeypatch.setattr(exporter, "write", killed)
    with pytest.raises(KeyboardInterrupt):
        tracing.write(tmp_path / "out", checkpoint)


@pytest.mark.parametrize("own_code", [False, True])
def test_every_export_loads_elsewhere_and_holds_no_path(project, checkpoint, tmp_path, own_code):
    model = shutil.copytree(checkpoint, tmp_path / "alice" / "model")
    (model / "parts.py").write_text("from transformers import LlamaForCausalLM as Base\n")
    (model / "own.py").write_text("from .parts import Base\nclass LlamaForCausalLM(Base): pass\n")
    (model / "train.py").write_text("SECRET = 'alice'\n")
    classes = {"AutoModelForCausalLM": "own.LlamaForCausalLM"}
    edit_json(model / "config.json", _name_or_path=str(model), auto_map=classes)
    edit_json(model / "tokenizer_config.json", special_tokens_map_file=f"{model}/map.json")
    project.set({"model": str(model), "runtime.trust_remote_code": own_code})
    entries = ["openvino", "gguf-codes", "compressed-tensors"]
    project.set({"export.formats": entries, "finetune.epochs": 0, "wwb.samples": 0})
    project.run(*BEFORE, "finetune", "export")
    for name in ("prepared/openvino/float", *(f"exports/{entry}" for entry in entries)):
        for file in Path("out", name).iterdir():
            assert str(tmp_path).encode() not in file.read_bytes() and file.name != "train.py"
    folder = Path("out/exports/compressed-tensors")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    assert type(loaded).__module__.endswith(".own") == own_code
    assert (loaded.generation_config.do_sample, loaded.generation_config.temperature) == (False, 0)
