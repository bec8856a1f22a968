"""compressed-tensors holds the codes, and what a format cannot hold is refused early."""

import json
from pathlib import Path

import families
import pytest
import tiny
import torch
import transformers
from codes import TEXT, logits, mixed

from stages.core import params
from stages.core.formats.compressed_tensors import writer
from stages.core.model import forward, loading
from stages.core.pipeline import keys
from stages.core.quant import grid, schemes
from stages.core.quant.artifact import QuantizedModel
from stages.core.quant.settings import Compress


@pytest.mark.parametrize("family", ["llama", "qwen2", "phi3", "gemma2"])
def test_transformers_loads_the_codes_from_compressed_tensors(tmp_path, family):
    families.varied(tiny.model(family)).save_pretrained(checkpoint := tmp_path / "model")
    codes = mixed(checkpoint)
    writer.write(tmp_path / "out", checkpoint, codes, tiny.tokenizer(), {})
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values())
    tokens = transformers.AutoTokenizer.from_pretrained(tmp_path / "out").encode(TEXT)
    found = model(torch.tensor([tokens])).logits[0].detach()
    assert forward.relative_error(found, logits(checkpoint, codes, tokens)) < 2e-3
    for name, one in codes.tensors.items():
        levels = one.dequantize() if "layers" in name else one.dequantize().half().float()
        assert torch.equal(model.get_parameter(name), levels), name


def test_one_scheme_is_one_group(tmp_path, checkpoint):
    model = loading.load_mapped(checkpoint)
    chosen = schemes.assign(model, Compress(group_size=32)).items()
    codes = {n: grid.round_to_nearest(model.get_parameter(n), s) for n, s in chosen}
    writer.write(tmp_path, checkpoint, QuantizedModel(codes), tiny.tokenizer(), {})
    found = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert [one["targets"] for one in found["config_groups"].values()] == [["Linear"]]
    assert (found["ignore"], found["quant_method"]) == (["lm_head"], "compressed-tensors")


@pytest.mark.parametrize(
    ("family", "values", "said"),
    [
        ("gemma2", {"export.formats": "gguf"}, "this one is gemma2"),
        ("qwen3_moe", {"export.formats": "gguf"}, "shares do not add up"),
        (
            "llama",
            {"export.formats": "gguf-codes", "compress.group_size": 16},
            "group_size to 32, 64",
        ),
        (
            "llama",
            {"export.formats": "gguf-codes", "compress.init": "awq"},
            "compress.init to gptq",
        ),
        ("granite_hybrid", {"export.formats": "gguf"}, "with state-space layers"),
        ("llama", {"export.formats": "gguf", "gguf.types": [0.01]}, r"at least 0.\d+ MB there"),
        ("llama", {"export.formats": "gguf", "gguf.types": ["IQ1_S"]}, "some of Q2_K_S, Q2_K"),
        ("gpt2", {"export.formats": "compressed-tensors"}, "has transposed layers"),
        ("qwen3_moe", {"export.formats": "compressed-tensors"}, "has experts"),
        ("llama", {"export.formats": "compressed-tensors", "compress.mode": "none"}, "float_model"),
        ("llama", {"export.formats": "onnx"}, "'gguf-codes' or 'compressed-tensors'"),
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
        files = Path("out/keys").iterdir()
        return {file.stem: file.read_bytes() for file in files}

    project.set({"compress.init": "gptq"})
    before = every_key()
    project.set({"export.formats": ["gguf"], "export.device": "gpu"})
    after = every_key()
    changed = {name for name in before if before[name] != after[name]}
    assert changed == {"preflight", "export_gguf", "export_gguf_codes", "export"}
    assert "gguf" in keys.of("export_gguf", params.load())["libraries"]
