"""A checkpoint in FP8 or MXFP4 is read as the float model that it stands for."""

import json
import re
import shutil
from pathlib import Path

import families
import pytest
import stored
import tiny
import torch
import transformers
from runs import STAGES
from safetensors.torch import save_file

from stages.core import paths
from stages.core.errors import UserError
from stages.core.model import accounting, dequantizing, loading, unloaded, weight_files
from stages.core.pipeline import artifacts, estimate, pins

WEIGHT = "model.layers.0.self_attn.q_proj.weight"


def saved(folder, family="qwen3_moe", **options):
    families.model(family).bfloat16().save_pretrained(folder, **options)
    return folder


def copied(folder):
    dequantizing.write(copy := folder / "copy", folder)
    assert "quantization_config" not in (copy / "config.json").read_text()
    weight_files.require_sound(copy)
    return copy


def assert_same(tensors, expected):
    torch.testing.assert_close(dict(tensors), dict(expected), rtol=0, atol=0)


@pytest.mark.parametrize("layout", stored.FP8)
@pytest.mark.parametrize("stacked", [False, True])
def test_each_layout_of_fp8_gives_its_floats(tmp_path, layout, stacked):
    floats = stored.as_fp8(saved(tmp_path, save_original_format=not stacked), layout)
    copy = copied(tmp_path)
    assert_same(weight_files.mapped(copy), floats)
    assert weight_files.original_bytes(copy) == (tmp_path / "model.safetensors").stat().st_size
    assert not dequantizing.mxfp4(copy)


@pytest.mark.parametrize(
    ("family", "layout"),
    [("qwen3_moe", "blocks"), ("qwen3_5_text", "mistral"), ("gpt_oss", "mxfp4")],
)
def test_the_copy_is_what_transformers_dequantizes(tmp_path, family, layout):
    if layout == "mxfp4":
        stored.as_mxfp4(saved(tmp_path, family))
        quantization = transformers.Mxfp4Config(dequantize=True)
    else:
        stored.as_fp8(saved(tmp_path, family), layout)
        quantization = transformers.FineGrainedFP8Config(dequantize=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype=torch.bfloat16, quantization_config=quantization
    )
    ours = loading.load_as_saved(copied(tmp_path), torch.bfloat16)
    assert_same(ours.state_dict(), theirs.state_dict())


def test_the_experts_in_mxfp4_are_kept_as_they_were_stored(tmp_path):
    tensors = stored.as_mxfp4(saved(tmp_path, "gpt_oss"))
    kept, model = dequantizing.mxfp4(copy := copied(tmp_path)), loading.load_mapped(copy)
    assert len(kept) == 2 * 4 * 2 and not unloaded.tensors(copy)
    for name, parts in kept.items():
        assert torch.equal(dequantizing.of_mxfp4(*parts), model.get_parameter(name).float())
    codes, exponents = kept["model.layers.1.mlp.experts.3.down_proj.weight"]
    assert torch.equal(codes, tensors["model.layers.1.mlp.experts.down_proj_blocks"][3])
    assert torch.equal(exponents, tensors["model.layers.1.mlp.experts.down_proj_scales"][3])


def test_a_draft_head_comes_out_in_float_and_the_scales_of_activations_are_named(tmp_path):
    draft = {"mtp.fc.weight": torch.randn(64, 64).bfloat16()}
    stored.write(saved(tmp_path), stored.read(tmp_path) | draft)
    floats, tensors = stored.as_fp8(tmp_path, "mistral"), stored.read(tmp_path)
    apart = {name: tensors.pop(name) for name in list(tensors) if name.startswith("mtp.")}
    save_file(apart, tmp_path / "mtp.safetensors")
    stored.write(tmp_path, tensors)
    copy = copied(tmp_path)
    assert_same(unloaded.draft_head(copy, rotated=False), {name: floats[name] for name in draft})
    (group,) = accounting.left_out(copy, ["model", "lm_head", *draft], rotated=False)
    assert "activations" in group["reason"] and group["names"] == ["*.activation_scale"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{WEIGHT}_scale_inv": None}, "no scales that fit"),
        ({f"{WEIGHT}_scale_inv": torch.ones(3, 4)}, "no scales that fit"),
        ({WEIGHT: torch.ones(128, 64, dtype=torch.int8)}, "belongs to no weight"),
        ({f"{WEIGHT}_g_idx": torch.arange(128)}, "belongs to no weight"),
    ],
)
def test_weights_and_scales_that_do_not_pair_are_refused(tmp_path, changes, message):
    stored.as_fp8(saved(tmp_path))
    tensors = stored.read(tmp_path) | changes
    stored.write(tmp_path, {name: w for name, w in tensors.items() if w is not None})
    with pytest.raises(UserError, match=f"q_proj.*{message}"):
        copied(tmp_path)


CHANNELS = stored.FP8["ct-channel"][2]


@pytest.mark.parametrize(
    "stated",
    [
        {"quant_method": "awq"},
        {"bits": 4},
        {"quant_method": "mxfp4"},
        json.loads(json.dumps(CHANNELS).replace('"float"', '"int"')),
        json.loads(json.dumps(CHANNELS).replace('"num_bits": 8', '"num_bits": 4')),
        CHANNELS | {"sparsity_config": {"format": "sparse-24-bitmask"}},
        CHANNELS | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}},
    ],
)
def test_other_quantized_checkpoints_are_refused(stated):
    for config in (
        {"quantization_config": stated},
        {"text_config": {"quantization_config": stated}},
    ):
        with pytest.raises(UserError, match=r"already quantized.*float original"):
            dequantizing.quantization("model", {"model_type": "llama"} | config)


def twins(name, **overrides):
    """Saves a model in FP8, and its dequantized copy under the same name in another folder."""
    fp8, plain = Path("fp8", name), Path("float", name)
    tiny.model(**overrides).bfloat16().save_pretrained(fp8)
    tiny.tokenizer().save_pretrained(fp8)
    (fp8 / "LICENSE").write_text("Take it.")
    shutil.copytree(fp8, plain)
    stored.write(plain, stored.as_fp8(fp8))
    return fp8, plain


def content_of(file):
    """OpenVINO numbers its nodes on from one trace to the next."""
    content = file.read_bytes()
    return re.sub(rb"(_|Model)\d+", b"", content) if file.suffix == ".xml" else content


def test_a_checkpoint_in_fp8_gives_the_exports_of_its_dequantized_copy(project):
    formats = ["openvino", "gguf-Q8_0", "compressed-tensors"]
    project.set({"export.formats": formats, "finetune.epochs": 0, "wwb.samples": 0})
    exports = []
    for model in twins("model"):
        project.set({"model": str(model)})
        project.run(*STAGES[: STAGES.index("score_initial") + 1])
        files = sorted(paths.INITIAL_EXPORTS.glob("*/*"))
        exports.append({f: content_of(f) for f in files if f.name != artifacts.MANIFEST})
        original = artifacts.read_manifest(paths.ORIGINAL_EVALUATION)["metrics"]
        assert original["size_mb"] == (model / "model.safetensors").stat().st_size / 1e6
        assert pins.notices(pins.read(paths.MODEL_PIN)) == [paths.locate(str(model)) / "LICENSE"]
    assert {file.suffix for file in exports[0]} >= {".bin", ".xml", ".gguf", ".safetensors"}
    assert exports[0].keys() == exports[1].keys()
    assert not [file.name for file, content in exports[0].items() if content != exports[1][file]]


def test_a_run_with_a_teacher_in_fp8_names_its_draft_head_and_counts_both_copies(project, capsys):
    model, teacher = twins("model"), twins("teacher", num_hidden_layers=3)
    project.set({"model": str(model[0]), "teacher.model": str(teacher[0])})
    project.set({"export.formats": ["gguf-Q8_0"], "finetune.epochs": 0, "wwb.samples": 0})
    unloaded.add_to(model[0], {"mtp.norm.weight": torch.ones(4)})
    stored.write(model[1], stored.read(model[1]) | {"mtp.norm.weight": torch.ones(4)})
    project.run(*STAGES)
    assert "left out: mtp.* (1 tensor). This is a draft head" in capsys.readouterr().out
    assert b"- `mtp.*`: This is a draft head" in project.read("out/gguf/README.md")
    for pin, (_, plain) in {paths.MODEL_PIN: model, paths.TEACHER_PIN: teacher}.items():
        assert_same(weight_files.mapped(pins.fetch(pins.read(pin))), weight_files.mapped(plain))
    estimate.main(["--json"])
    written = sum(file.stat().st_size for file in paths.MERGED.rglob("*.safetensors"))
    merge = json.loads(capsys.readouterr().out)["stages"]["merge"]
    assert merge["disk"] == pytest.approx(written, rel=0.05)
