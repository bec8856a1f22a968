"""Experts in MXFP4 and draft heads go from the checkpoint into a file that llama.cpp runs."""

import codes
import families
import gguf
import pytest
import stored
import tiny
import torch
from test_each_family import distance, read_back
from test_files import needs_llama_cpp
from test_served import serving

from benchmarks import llama_cpp
from stages.core.data import tokenization
from stages.core.formats.gguf import FILE, carried
from stages.core.formats.gguf.grids import GRIDS
from stages.core.model import accounting, dequantizing, loading
from stages.core.pipeline.settings import Params
from stages.core.quant import grid, planning, schemes
from stages.core.quant.artifact import QuantizedModel


def exported(folder, entry, checkpoint, **parameters):
    """Plans the entry, and rounds plainly. Returns the export, its plan and what it leaves out."""
    export, p = codes.export_in(folder, entry, checkpoint), Params(**parameters)
    sizes = export.entry.preparer.prepare(export.entry, p, folder, export.served)
    inventory = schemes.inventory_of(model := loading.load_mapped(checkpoint))
    menu = export.entry.grids.menu(export.entry, p, model, inventory, sizes)
    plan = planning.make(menu, inventory)
    rounded = {n: grid.round_to_nearest(model.get_parameter(n), g) for n, g in plan.grids.items()}
    notes = codes.write(export, QuantizedModel(rounded))
    weights = [tensor for name, tensor in tensors_in(export).items() if "rope" not in name]
    held = sum(-(-tensor.n_bytes // 32) * 32 for tensor in weights)
    assert held <= plan.size_bytes <= held + sizes["header_bytes"] + sizes["padding"]
    return export, plan, accounting.settled(checkpoint, notes, False)["left_out"]


def tensors_in(export):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(export.folder / FILE).tensors}


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    """The float copy of one in MXFP4, and the tensors as they were stored."""
    folder = tmp_path_factory.mktemp("mxfp4")
    tensors = stored.as_mxfp4(families.save(folder / "stored", "gpt_oss"))
    dequantizing.write(folder / "copy", folder / "stored")
    return folder / "copy", tensors


@pytest.mark.parametrize("entry", ["gguf-Q4_K_M", "gguf-codes", "gguf-F16"])
def test_experts_in_mxfp4_are_kept_bit_for_bit(tmp_path, gpt_oss, entry):
    checkpoint, original = gpt_oss
    export, plan, left_out = exported(tmp_path, entry, checkpoint)
    assert not left_out and not any("experts" in name for name in plan.grids)
    parts = {"gate": ("gate_up", 0, 2), "up": ("gate_up", 1, 2), "down": ("down", 0, 1)}
    for layer, (stack, first, step) in parts.items():
        prefix = f"model.layers.1.mlp.experts.{stack}_proj"
        pairs, scales = (original[f"{prefix}_{p}"][:, first::step] for p in ("blocks", "scales"))
        tensor = tensors_in(export)[f"blk.1.ffn_{layer}_exps.weight"]
        held = torch.tensor(tensor.data).unflatten(-1, (-1, 17))
        assert tensor.tensor_type.name == "MXFP4" and torch.equal(held[..., 0], scales)
        for column in range(32):
            code = pairs[..., column // 2] >> 4 * (column % 2) & 15
            assert torch.equal(held[..., 1 + column % 16] >> 4 * (column // 16) & 15, code)
    weights = export.entry.reader.weights(export, model := loading.load_mapped(checkpoint), "cpu")
    for name in carried.of(checkpoint).mxfp4:
        assert torch.equal(weights[name](), model.get_parameter(name).float())
    if llama_cpp.is_installed():
        tokens, logits = llama_cpp.tokens_and_logits(export.folder / FILE, codes.TEXT)
        assert distance(logits, read_back(export, tokens)) < 0.04


def test_experts_that_are_tuned_or_adapted_are_rounded_anew(tmp_path, gpt_oss):
    finetune = {"trainable": "full", "objective": "sft"}
    tuned = exported(tmp_path, "gguf", gpt_oss[0], finetune=finetune, data={"source": "a.txt"})
    assert "MXFP4" not in {tensor.tensor_type.name for tensor in tensors_in(tuned[0]).values()}

    model = loading.load_as_saved(gpt_oss[0], torch.bfloat16)
    model.model.layers[0].mlp.experts.down_proj[2] += 0.01
    model.save_pretrained(merged := tmp_path / "merged")
    tokenization.load_tokenizer(gpt_oss[0]).save_pretrained(merged)
    (merged / "mxfp4").symlink_to(gpt_oss[0] / "mxfp4")
    tensors = tensors_in(exported(tmp_path / "adapted", "gguf", merged)[0])
    kept = {n for n, tensor in tensors.items() if tensor.tensor_type.name == "MXFP4"}
    assert len(kept) == 5 and "blk.0.ffn_down_exps.weight" not in kept


def test_a_name_plans_gemmas_embeddings_for_each_block_and_leaves_their_projection(tmp_path):
    checkpoint = families.save(tmp_path / "model", "gemma4", intermediate_size=256)
    tensors = tensors_in(exported(tmp_path, "gguf-Q4_K_M", checkpoint)[0])
    assert tensors["per_layer_model_proj.weight"].tensor_type.name == "BF16"
    assert tensors["per_layer_token_embd.weight"].tensor_type.name in GRIDS


def with_draft_head(folder, family, stacked=False):
    """Its blocks add little, so a token mostly decides the next, and so does its draft head."""
    families.save(folder, family, initializer_range=0.005)
    tensors, width = stored.read(folder), 128
    tensors["model.embed_tokens.weight"] *= 2000
    texts = tiny.tokenizer().batch_decode([[token] for token in range(tiny.VOCABULARY)])
    # llama-server fails on an answer that is not UTF-8.
    tensors["lm_head.weight"][torch.tensor([not text.isalpha() for text in texts])] = 0
    draft = {n.split("layers.1.")[1]: w.clone() for n, w in tensors.items() if "layers.1." in n}
    draft = {f"mtp.layers.0.{name}": weight for name, weight in draft.items()}
    prefix = "mtp.layers.0.mlp.experts"
    for stack, layers in {"gate_up": ("gate", "up"), "down": ("down",)}.items() if stacked else ():
        experts = [[draft.pop(f"{prefix}.{n}.{p}_proj.weight") for p in layers] for n in range(4)]
        draft[f"{prefix}.{stack}_proj"] = torch.stack(list(map(torch.cat, experts)))
    draft["mtp.fc.weight"] = torch.eye(width, 2 * width).bfloat16()
    for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        draft[f"mtp.{norm}.weight"] = torch.zeros(width).bfloat16()
    draft["mtp.norm.weight"] = tensors["model.norm.weight"].clone()
    stored.write(folder, tensors | draft)
    return folder


@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "stacked"), [("qwen3_5_text", False), ("qwen3_5_moe_text", True)]
)
def test_llama_cpp_drafts_with_the_head_and_answers_the_same(tmp_path, family, stacked):
    checkpoint = with_draft_head(tmp_path / "model", family, stacked)
    export, _, left_out = exported(tmp_path, "gguf-Q8_0", checkpoint)
    assert not left_out
    with serving(export.folder / FILE, "--spec-type", "draft-mtp") as post:
        asked = {"n_predict": 16, "temperature": 0, "ignore_eos": True, "return_tokens": True}
        reply = post("/completion", prompt=[5, 6, 7], **asked)
    assert reply["timings"]["draft_n_accepted"] >= 0.8 * reply["timings"]["draft_n"] > 0
    logits = read_back(export, [5, 6, 7, *reply["tokens"][:-1]])
    assert logits[2:].argmax(-1).tolist() == reply["tokens"]


def test_a_draft_head_that_llama_cpp_cannot_run_is_named(tmp_path):
    tensors = stored.read(glm := families.save(tmp_path / "glm", "glm4_moe"))
    stored.write(glm, tensors | {"model.layers.3.eh_proj.weight": torch.zeros(128, 256)})
    tensors = stored.read(qwen := with_draft_head(tmp_path / "qwen", "qwen3_5_text"))
    del tensors["mtp.fc.weight"]
    stored.write(qwen, tensors)
    for checkpoint, names in [(glm, ["model.layers.3.*"]), (qwen, ["mtp.*"])]:
        export, _, (group,) = exported(checkpoint / "export", "gguf-F16", checkpoint)
        assert group["names"] == names and "draft head" in group["reason"]
        assert not any("nextn" in name for name in tensors_in(export))
