"""Models with experts, with a state or with towers, as compressed-tensors checkpoints."""

import json
import re

import families
import pytest
import torch
import transformers
from codes import export_in, logits, write
from runs import STAGES
from safetensors.torch import load_file, save_file

from stages.core.errors import UserError
from stages.core.formats import settings as formats
from stages.core.formats.compressed_tensors import sizes
from stages.core.model import accounting, forward, huggingface, loading, unloaded, weight_files
from stages.core.pipeline.settings import Params
from stages.core.quant import grid, planning, schemes
from stages.core.quant.artifact import QuantizedModel
from stages.core.quant.tensor import Scheme

ENTRY = formats.parse("compressed-tensors")
TOKENS = list(range(5, 45))
_GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
_GEMMA_EXPERTS |= {"moe_intermediate_size": 96}
# For each, a tensor that vLLM looks for under a name that Transformers does not give it.
NAMES = {
    "qwen3_moe": "model.layers.1.mlp.experts.3.up_proj.weight_packed",
    "mixtral": "model.layers.1.block_sparse_moe.experts.3.w3.weight_packed",
    "glm4_moe": "model.layers.1.mlp.experts.3.down_proj.weight_packed",
    "qwen3_5_moe": "model.language_model.layers.0.mlp.experts.3.gate_proj.weight_packed",
    "granitemoe": "model.layers.1.block_sparse_moe.router.layer.weight",
    "granitemoeshared": "model.layers.1.block_sparse_moe.output_linear.weight",
    "granite_hybrid": "model.layers.0.block_sparse_moe.input_linear.weight",
    "gemma3": "vision_tower.vision_model.embeddings.patch_embedding.weight",
}
PLAIN = ["lfm2", "olmo2", "ministral3", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_5", "qwen3_vl"]
PLAIN += ["gemma4", "gemma4 with experts", "idefics3", "smolvlm", "mistral3", "qwen3_vl_moe"]


def saved(folder, family):
    family, _, with_experts = family.partition(" ")
    return families.save(folder / "model", family, **_GEMMA_EXPERTS if with_experts else {})


def planned(export, **compress):
    p, model = Params(compress=compress), loading.load_mapped(export.served.checkpoint)
    inventory = schemes.inventory_of(model)
    prepared = sizes.prepare(ENTRY, p, export.prepared, export.served)
    return planning.make(ENTRY.grids.menu(ENTRY, p, model, inventory, prepared), inventory)


def exported(folder, checkpoint, **compress):
    """Returns the export, its plan, its codes with every float weight tuned, and its notes."""
    plan = planned(export := export_in(folder, ENTRY.name, checkpoint), **compress)
    codes = QuantizedModel()
    for name, weight in loading.load_mapped(checkpoint).named_parameters():
        if name in plan.grids:
            codes.tensors[name] = grid.round_to_nearest(weight, plan.grids[name])
        else:
            codes.weights[name] = (1.1 * weight).float()
    return export, plan, codes, write(export, codes)


def in_transformers(folder, dtype):
    is_multimodal = loading.is_multimodal(loading.load_config(folder))
    kind = "AutoModelForImageTextToText" if is_multimodal else "AutoModelForCausalLM"
    return getattr(transformers, kind).from_pretrained(
        folder, dtype=dtype, output_loading_info=True
    )


@pytest.mark.parametrize("family", [*NAMES, *PLAIN])
@torch.no_grad()
def test_each_family_loads_whole_in_transformers(tmp_path, family):
    ENTRY.limits.require_family(ENTRY, checkpoint := saved(tmp_path, family))
    export, plan, codes, notes = exported(tmp_path, checkpoint, keep_8bit=["*.0.*o*_proj"])
    stored = weight_files.mapped(export.folder)
    assert family not in NAMES or NAMES[family] in stored
    assert not accounting.left_out(checkpoint, notes["written"], rotated=False)
    assert 0.98 < ENTRY.reader.size_bytes(export) / plan.size_bytes <= 1

    read = ENTRY.reader.weights(export, loading.load_mapped(checkpoint), torch.device("cpu"))
    for name, weight in codes.replacements().items():
        assert torch.equal(read[name]().float(), weight()), name

    model, report = in_transformers(export.folder, torch.float32)
    assert not any(report.values())
    torch.nn.Module.float(model)  # Transformers has not cast the tensors that it renamed.
    loaded = model(torch.tensor([TOKENS]), use_cache=False).logits[0]
    assert forward.relative_error(loaded, logits(checkpoint, codes, TOKENS)) < 2e-3
    own_dtype = in_transformers(export.folder, "auto")[0](torch.tensor([TOKENS]), use_cache=False)
    assert (own_dtype.logits[0] - loaded).norm(dim=1).median() < 0.1 * loaded.norm(dim=1).median()
    if family.split()[0] in families.MULTIMODAL:
        assert transformers.AutoProcessor.from_pretrained(export.folder).image_processor
        original = loading.load_mapped(checkpoint, towers=True)
        for tower in loading.towers(original):
            for name, weight in original.get_submodule(tower).named_parameters(tower):
                assert torch.equal(model.get_parameter(name).float(), weight.float()), name


def groups_of(export):
    config = json.loads((export.folder / "config.json").read_text())["quantization_config"]
    return list(config["config_groups"].values()), config["ignore"]


@pytest.mark.parametrize(
    ("compress", "bits", "group_size"),
    [
        ({}, 4, 64),
        ({"group_size": -1}, 4, 128),
        ({"group_size": 16}, 4, 32),
        ({"group_size": 96}, 4, 64),  # It divides only the width of `down_proj`.
        ({"mode": "int8"}, 8, 128),
        ({"keep_8bit": ["*.1.mlp.experts.2.up_proj"]}, 8, 128),
    ],
)
def test_all_experts_get_one_scheme_that_vllm_takes(tmp_path, compress, bits, group_size):
    checkpoint = families.save(tmp_path / "model", "qwen3_moe", moe_intermediate_size=384)
    plan = planned(export_in(tmp_path, ENTRY.name, checkpoint), **compress)
    chosen = {scheme for name, scheme in plan.grids.items() if ".experts." in name}
    assert chosen == {Scheme(bits, group_size, symmetric=True)}
    assert not [name for name in plan.grids if name.endswith(".gate.weight")]


def test_a_budget_counts_the_tower_and_the_draft_head(tmp_path):
    checkpoint = saved(tmp_path, "qwen3_5_moe")
    add_draft_head(checkpoint, "mtp.layers.0.")
    least, most = (
        planned(export_in(tmp_path / mode, ENTRY.name, checkpoint), mode=mode).size_bytes
        for mode in ("int4_asym", "int8")
    )
    export, plan, _, _ = exported(tmp_path, checkpoint, size_mb=(budget := most - 5000) / 1e6)
    assert least < ENTRY.reader.size_bytes(export) <= budget
    for alike in (".experts.", ".0.linear_attn.in_proj_", ".1.mlp.shared_expert.[gu]"):
        assert len({s for name, s in plan.grids.items() if re.search(alike, name)}) == 1


def add_draft_head(checkpoint, prefix):
    """Returns its tensors: a copy of the second block."""
    stored = {n: w.clone() for n, w in load_file(checkpoint / "model.safetensors").items()}
    block = {n.split("layers.1.")[1]: w.clone() for n, w in stored.items() if "layers.1." in n}
    draft = {prefix + name: weight for name, weight in block.items()}
    save_file(stored | draft, checkpoint / "model.safetensors", {"format": "pt"})
    return draft


@pytest.mark.parametrize(
    ("family", "prefix"), [("qwen3_5_moe", "mtp.layers.0."), ("glm4_moe", "model.layers.3.")]
)
def test_a_draft_head_is_carried_in_float(tmp_path, family, prefix):
    from compressed_tensors.utils.match import match_name

    draft = add_draft_head(checkpoint := saved(tmp_path, family), prefix)
    export, _, codes, notes = exported(tmp_path, checkpoint)
    tokenizer = export.served.exported_tokenizer()
    huggingface.save_float(tmp_path / "float", checkpoint, {}, tokenizer, {})
    for folder in (export.folder, tmp_path / "float"):
        carried = unloaded.tensors(folder)
        assert all(torch.equal(carried[name], weight) for name, weight in draft.items())
    assert not accounting.left_out(checkpoint, notes["written"], rotated=False)

    def is_ignored(name):
        return any(match_name(name.removesuffix(".weight"), t) for t in groups_of(export)[1])

    assert all(map(is_ignored, draft)) and not any(map(is_ignored, codes.tensors))


def test_stacks_that_a_checkpoint_has_transposed_are_read(tmp_path):
    checkpoint = saved(tmp_path, "qwen3_vl_moe")
    expected = {n: w.clone() for n, w in loading.load_mapped(checkpoint).state_dict().items()}
    stored = load_file(checkpoint / "model.safetensors")
    turned = {n: (w.mT if ".experts." in n else w).contiguous().clone() for n, w in stored.items()}
    save_file(turned, checkpoint / "model.safetensors", {"format": "pt"})
    for name, weight in loading.load_mapped(checkpoint).state_dict().items():
        assert torch.equal(weight, expected[name]), name


@pytest.mark.parametrize(
    ("kind", "settings", "said"),
    [
        ("gpt_oss", {}, "only in float or in the original's own MXFP4"),
        ("qwen3_moe", {"moe_intermediate_size": 48}, "no multiples of 32"),
        ("olmoe", {}, "has experts, and beside dense text models .* only for gemma3"),
    ],
)
def test_what_vllm_cannot_load_is_refused_by_its_config(tmp_path, kind, settings, said):
    config = transformers.AutoConfig.for_model(
        kind, **families.TEXT["qwen3_moe"][1] | settings | {"num_local_experts": 4}
    )
    config.save_pretrained(tmp_path)
    with pytest.raises(UserError, match=said):
        ENTRY.limits.require_family(ENTRY, tmp_path)


def test_experts_a_state_a_tower_and_a_draft_head_go_through_every_stage(project, tmp_path):
    draft = add_draft_head(checkpoint := saved(tmp_path, "qwen3_5_moe"), "mtp.layers.0.")
    project.set({"model": str(checkpoint), "export.formats": [ENTRY.name], "wwb.samples": 0})
    project.set({"compress.init": "gptq", "compress.calibration_samples": 8, "finetune.epochs": 1})
    project.run(*STAGES)
    metrics = json.loads(project.read("metrics/eval.json"))
    assert 0 < metrics["kl"] < metrics["baseline"]["kl"]
    assert unloaded.tensors(ENTRY.folder).keys() >= draft.keys()
    assert not in_transformers(ENTRY.folder, "auto")[1]["missing_keys"]


def test_nvfp4_is_refused_only_where_vllm_cannot_load_its_experts(tmp_path):
    def require(entry, family):
        kind, settings = families.TEXT[family]
        transformers.AutoConfig.for_model(kind, **settings).save_pretrained(tmp_path)
        formats.parse(entry).limits.require_family(formats.parse(entry), tmp_path)

    require("nvfp4", "granite_dense")
    require("nvfp4a16", "granite_hybrid")
    with pytest.raises(UserError, match="loads nvfp4a16 and fp8, but no scales of inputs"):
        require("nvfp4", "granite_hybrid")
