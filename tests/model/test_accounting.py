"""Each tensor of a checkpoint is in an export, or is named."""

import json
import shutil

import families
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

from stages.core.errors import UserError
from stages.core.model import accounting, loading, unloaded

DRAFT = {"mtp.fc.weight": torch.eye(4), "mtp.layers.0.norm.weight": torch.ones(4)}


def extended(folder, extra):
    file = folder / "model.safetensors"
    stored = {name: weight.clone() for name, weight in load_file(file).items()}
    save_file(stored | extra, file, {"format": "pt"})
    return folder


def named(folder, written, rotated=False):
    return {tuple(g["names"]): g["reason"] for g in accounting.left_out(folder, written, rotated)}


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "granite_hybrid", "gemma3", "gemma4"])
def test_names_that_transformers_respells_are_not_taken_for_unloaded(tmp_path, family):
    families.save(tmp_path, family)
    assert not unloaded.tensors(tmp_path)
    assert not named(tmp_path, loading.load_mapped(tmp_path, towers=True).state_dict())


def test_what_a_writer_does_not_claim_is_named_with_its_reason(tmp_path, capsys):
    extended(families.save(tmp_path, "qwen3_5"), DRAFT | {"v_head.weight": torch.ones(1, 4)})
    written = [n for n in loading.load_mapped(tmp_path).state_dict() if ".mlp.up_proj" not in n]
    notes = accounting.settled(tmp_path, {"written": written, "more": 1}, rotated=False)
    reasons = {tuple(group["names"]): group["reason"] for group in notes.pop("left_out")}
    assert notes == {"more": 1} and len(reasons) == 4
    assert "images" in reasons["model.visual.*",]
    assert "language model" in reasons["model.language_model.layers.*.mlp.up_proj.*",]
    assert "draft head" in reasons["mtp.*",] and "does not load" in reasons["v_head.*",]
    assert "left out: mtp.* (2 tensors). This is a draft head" in capsys.readouterr().out
    assert not named(tmp_path, ["model", "lm_head.weight", *DRAFT, "v_head.weight"])
    assert len(accounting.settled(tmp_path, {}, rotated=False)["left_out"]) == 4


def test_a_tied_head_is_held_with_the_embeddings(tmp_path):
    tiny.model(tie_word_embeddings=True).save_pretrained(tmp_path)
    assert not named(tmp_path, ["model"])


def test_a_layer_after_the_last_is_a_draft_head_unless_the_model_is_rotated(tmp_path):
    (model := tiny.model()).save_pretrained(tmp_path)
    layer = f"model.layers.{model.config.num_hidden_layers}"
    draft = {f"{layer}.eh_proj.weight": torch.eye(4), f"{layer}.mlp.up_proj.weight": torch.eye(4)}
    extended(tmp_path, draft | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)})
    assert unloaded.draft_head(tmp_path, rotated=False).keys() == draft.keys()
    assert not unloaded.draft_head(tmp_path, rotated=True)
    assert "rotated" in named(tmp_path, ["model", "lm_head"], rotated=True)[f"{layer}.*",]


@pytest.mark.parametrize("shard", ["1GB", "200KB"])
def test_a_draft_head_is_found_in_a_file_of_its_own_and_a_backup_is_not(tmp_path, shard):
    tiny.model().save_pretrained(tmp_path, max_shard_size=shard)
    shutil.copyfile(next(tmp_path.glob("*.safetensors")), tmp_path / "backup.safetensors")
    save_file({"layers.0.attention.wq.weight": torch.eye(4)}, tmp_path / "consolidated.safetensors")
    unloaded.add_to(tmp_path, {"mtp.norm.weight": torch.ones(4)})
    save_file(DRAFT, tmp_path / "mtp.safetensors")
    extra = unloaded.tensors(tmp_path)
    assert extra.keys() == {*DRAFT, "mtp.norm.weight"}
    assert torch.equal(extra["mtp.fc.weight"], torch.eye(4))
    if shard == "200KB":
        index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
        assert "mtp.norm.weight" in index["weight_map"]
    (tmp_path / "mtp.safetensors").write_bytes(b"cut")
    with pytest.raises(UserError, match=r"mtp\.safetensors is truncated"):
        unloaded.tensors(tmp_path)


def test_a_draft_heads_vector_in_fp32_does_not_widen_the_model(tmp_path):
    tiny.model().bfloat16().save_pretrained(tmp_path)
    model = loading.load_mapped(extended(tmp_path, DRAFT))
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}
