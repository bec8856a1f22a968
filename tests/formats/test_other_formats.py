"""compressed-tensors holds the codes, and what a format cannot hold is refused early."""

import json
from pathlib import Path

import families
import pytest
import tiny
import torch
import transformers
from codes import TEXT, export_in, logits, mixed, of_layers, write

from stages.core.model import forward, loading
from stages.core.quant import grid, schemes
from stages.core.quant.artifact import QuantizedModel
from stages.core.quant.settings import Compress


@pytest.mark.parametrize("family", ["llama", "qwen2", "phi3", "gemma2"])
def test_transformers_loads_the_codes_from_compressed_tensors(tmp_path, family):
    families.varied(tiny.model(family)).save_pretrained(checkpoint := tmp_path / "model")
    tiny.tokenizer().save_pretrained(checkpoint)
    codes = of_layers(mixed(checkpoint))
    write(export := export_in(tmp_path, "compressed-tensors", checkpoint), codes)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        export.folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values())
    tokens = transformers.AutoTokenizer.from_pretrained(export.folder).encode(TEXT)
    found = model(torch.tensor([tokens])).logits[0].detach()
    assert forward.relative_error(found, logits(checkpoint, codes, tokens)) < 2e-3
    for name, weight in codes.tensors.items():
        assert torch.equal(model.get_parameter(name), weight.dequantize()), name


def test_one_scheme_is_one_group(tmp_path, checkpoint):
    model = loading.load_mapped(checkpoint)
    chosen = schemes.assign(model, Compress(group_size=32)).items()
    codes = {n: grid.round_to_nearest(model.get_parameter(n), s) for n, s in chosen}
    export = export_in(tmp_path, "compressed-tensors", checkpoint)
    write(export, of_layers(QuantizedModel(codes)))
    found = json.loads((export.folder / "config.json").read_text())["quantization_config"]
    assert [one["targets"] for one in found["config_groups"].values()] == [["Linear"]]
    assert (found["ignore"], found["quant_method"]) == (["lm_head"], "compressed-tensors")


@pytest.mark.parametrize(
    ("family", "values", "said"),
    [
        ("gemma2", {"export.formats": ["gguf"]}, "this one is gemma2"),
        ("qwen3_moe", {"export.formats": ["gguf"]}, "shares do not add up"),
        (
            "llama",
            {"export.formats": ["gguf-codes"], "compress.group_size": 16},
            "group_size to 32, 64",
        ),
        (
            "llama",
            {"export.formats": ["gguf-codes"], "compress.init": "awq"},
            "compress.init to gptq",
        ),
        ("gemma2", {"export.formats": ["gguf"]}, "gemma2"),
        ("llama", {"export.formats": ["gguf-0.01"]}, r"gguf-0.01 is 0.01, .* at least 0.\d+ MB"),
        ("llama", {"export.formats": ["gguf-IQ1_S"]}, "one of IQ2_XXS .* Q2_K_S Q2_K"),
        ("llama", {"export.formats": ["gguf", "gguf-q4_k"]}, "are one file"),
        ("llama", {"export.formats": ["compressed-tensors"], "compress.size_mb": 0.08}, "at least"),
        (
            "llama",
            {"export.formats": ["compressed-tensors"], "compress.init": "awq"},
            "init to gptq",
        ),
        ("gpt2", {"export.formats": ["compressed-tensors"]}, "has transposed layers"),
        ("gpt_oss", {"export.formats": ["compressed-tensors"]}, "own MXFP4"),
        (
            "llama",
            {"export.formats": ["compressed-tensors"], "compress.mode": "none"},
            "float_model",
        ),
        ("llama", {"export.formats": ["onnx"]}, "Use openvino, compressed-tensors, nvfp4.* gguf"),
        ("llama", {"export.device": "npu"}, "mode to int4_sym and compress.group_size to -1"),
    ],
)
def test_what_a_format_or_device_cannot_hold_is_refused_early(
    project, tmp_path, family, values, said
):
    save = families.save if family in families.TEXT else tiny.save
    project.set({"model": str(save(tmp_path / "model", families.or_skip(family)))} | values)
    with pytest.raises(SystemExit, match=said):
        project.run("resolve", "preflight")


def test_a_format_or_a_device_is_in_the_key_of_no_costly_stage(project):
    def every_key():
        project.run("resolve")
        files = set(Path("out/keys").iterdir()) - {Path("out/keys/provenance.json")}
        return {file.stem: file.read_bytes() for file in files}

    project.set({"compress.init": "gptq"})
    before = every_key()
    project.set({"export.formats": ["gguf", "openvino"], "export.device": "gpu"})
    after = every_key()
    assert {name for name in before if before[name] != after[name]} == {"preflight", "evaluate"}
    libraries = {name: json.loads(key)["libraries"] for name, key in after.items()}
    assert "gguf" in libraries["export@gguf"] and "gguf" not in libraries["compress@gguf"]
