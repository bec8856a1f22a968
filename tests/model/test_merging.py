"""A PEFT adapter as `model`."""

import json
import shutil
from pathlib import Path

import families
import peft
import pytest
import stored
import tiny
import torch
import transformers
from runs import STAGES

from stages.core import paths
from stages.core.data import served
from stages.core.model import (
    dequantizing,
    devices,
    forward,
    loading,
    streaming,
    tuned_float,
    unloaded,
)
from stages.core.pipeline import check, pins

pytestmark = pytest.mark.usefixtures("few_kinds")
TOKENS = torch.arange(5, 45)[None]
GROWN = tiny.VOCABULARY + 8
TABLES = ["embed_tokens", "lm_head"]


def adapter(project, base, named="base", step=0.05, **options):
    tiny.tokenizer().save_pretrained("base")
    base.save_pretrained("base")
    if grown := options.pop("tokens", 0):
        base.resize_token_embeddings(grown)
    config = options.pop("config", None) or peft.LoraConfig(r=4, lora_alpha=8, **options)
    tuned = peft.get_peft_model(base, config).eval()
    for weight in tuned.parameters():
        weight.data += step * weight.requires_grad * torch.randn_like(weight)
    tuned.peft_config["default"].base_model_name_or_path = named
    tuned.save_pretrained("adapter", save_embedding_layers=bool(grown))
    project.set({"model": "adapter"})
    return tuned(input_ids=TOKENS).logits.detach()


def model(name):
    if name in families.TEXT:
        return families.model(name)
    return families.varied(tiny.model(name))


def merged_error(project, expected):
    project.run("resolve", "merge")
    merged = transformers.AutoModelForCausalLM.from_pretrained(
        paths.MERGED, dtype=torch.float32, attn_implementation="eager"
    )
    return forward.relative_error(merged(TOKENS).logits.detach(), expected)


Q = {"target_modules": ["q_proj"]}
EXPERTS = {"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}
IA3 = {"target_modules": ["k_proj", "down_proj"], "feedforward_modules": ["down_proj"]}
# Each with its base, of which llama and gpt2 are tied, and whether the result is.
KINDS = {
    "dora": ("llama", {"target_modules": "all-linear", "use_dora": True}, True),
    "rslora": ("llama", Q | {"use_rslora": True, "rank_pattern": {"1.self_attn.q_proj": 2}}, True),
    "pissa": ("llama", Q | {"init_lora_weights": "pissa"}, True),
    "head": ("llama", {"target_modules": ["lm_head"]}, False),
    "embeddings": ("llama", {"target_modules": ["embed_tokens"]}, False),
    "both": ("llama", {"target_modules": TABLES}, False),
    "both, tied": ("llama", {"target_modules": TABLES, "ensure_weight_tying": True}, True),
    "both, grown": ("llama", {"target_modules": TABLES, "tokens": GROWN}, False),
    "both, scaled": ("gemma2", {"target_modules": TABLES}, False),
    "saved head": ("llama", Q | {"modules_to_save": ["lm_head"]}, False),
    "grown": ("llama", Q | {"tokens": GROWN}, True),
    "new tokens": ("llama", Q | {"modules_to_save": TABLES, "tokens": GROWN}, False),
    "new tokens, untied": ("qwen2", Q | {"modules_to_save": TABLES, "tokens": GROWN}, False),
    "rows": ("llama", Q | {"trainable_token_indices": [7, GROWN - 1], "tokens": GROWN}, True),
    "biases": ("qwen2", Q | {"lora_bias": True, "bias": "all"}, False),
    "new biases": ("llama", {"target_modules": ["q_proj", "up_proj"], "lora_bias": True}, True),
    "replicated": ("llama", Q | {"layer_replication": [(0, 2), (1, 2)]}, True),
    "conv1d": ("gpt2", {"target_modules": ["c_attn", "wte"], "fan_in_fan_out": True}, False),
    "experts": ("qwen3_moe", Q | EXPERTS, False),
    "ia3": ("llama", {"config": peft.IA3Config(**IA3)}, True),
    "lokr": ("llama", {"config": peft.LoKrConfig(**Q)}, True),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_merged_model_is_the_adapters(project, kind):
    base, options, tied = KINDS[kind]
    assert merged_error(project, adapter(project, model(base), **options)) < 1e-4
    merged = loading.load(paths.MERGED)
    assert (merged.get_output_embeddings().weight is merged.get_input_embeddings().weight) == tied


def test_a_small_update_of_a_16_bit_model_is_kept(project):
    base = tiny.model().bfloat16().float()
    base.model.rotary_emb = tiny.model().model.rotary_emb
    expected = adapter(project, base, step=1e-3, target_modules="all-linear")
    tiny.model().bfloat16().save_pretrained("base")
    assert merged_error(project, expected) < 1e-4


def test_a_config_beside_the_adapter_changes_nothing(project):
    expected = adapter(project, tiny.model(), **Q)
    config = json.loads(project.read("base/config.json"))
    config["quantization_config"] = {"quant_method": "bitsandbytes"}
    Path("adapter/config.json").write_text(json.dumps(config))
    assert merged_error(project, expected) < 1e-4
    project.run("preflight")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (
            {"config": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)},
            "learnt prompt",
        ),
        (Q | {"alora_invocation_tokens": [7], "task_type": "CAUSAL_LM"}, "invocation tokens"),
        ({"target_modules": ["lm_head"], "lora_bias": True}, "no bias"),
        ({"config": peft.LoraConfig(**Q), "step": float("inf")}, "NaN"),
    ],
)
def test_what_no_weights_can_hold_is_refused(project, options, reason):
    adapter(project, tiny.model(), **options)
    with pytest.raises(SystemExit, match=rf"cannot be merged.*{reason}.*plain LoRA"):
        project.run("resolve", "merge")


def test_a_merge_that_peft_gets_wrong_is_refused(project, monkeypatch):
    adapter(project, tiny.model(), **Q)
    monkeypatch.setattr(peft.tuners.lora.Linear, "merge", lambda *_, **__: None)
    with pytest.raises(SystemExit, match="logits differ from PEFT's"):
        project.run("resolve", "merge")


def test_an_adapter_tuned_on_top_of_another_loads_with_both(project):
    adapter(project, tiny.model(), target_modules="all-linear", use_dora=True)
    project.set({"finetune.objective": "sft", "finetune.epochs": 1})
    project.run(
        "resolve",
        "merge",
        "preflight",
        "tokenize",
        "calibration",
        "teacher",
        "references",
        "tune_float",
    )
    merged = loading.load_mapped(paths.MERGED)
    tuned = tuned_float.replacements(paths.ADAPTER, merged, devices.CPU.device)
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained("out/adapter")
    expected = streaming.stream(merged, tuned)(TOKENS).logits
    assert tuned and forward.relative_error(loaded(TOKENS).logits, expected) < 1e-4


def test_a_run_takes_its_template_and_pins_its_base(project):
    adapter(project, tiny.model(), target_modules=["q_proj"])
    tiny.tokenizer(tiny.TEMPLATE.replace("assistant", "robot")).save_pretrained("adapter")
    project.set({"finetune.epochs": 0, "wwb.samples": 0})
    project.run(*STAGES)
    assert "robot" in served.read(paths.PREFLIGHT, paths.MODEL_PIN).tokenizer().chat_template
    assert b"robot" in project.read("out/model/chat_template.jinja")
    assert b"merged into `base`" in project.read("out/model/README.md")
    assert check.outcome()["changed"] == []
    tiny.model(num_hidden_layers=1).save_pretrained("base")
    assert check.outcome()["changed"] == ["base"]
    with pytest.raises(SystemExit, match=r"cannot merge.*names the model it was tuned on"):
        project.run("resolve", "merge")


def test_an_adapter_of_unsloths_4_bit_copy_goes_into_the_float_model(project):
    adapter(project, tiny.model(), "base-unsloth-bnb-4bit", target_modules=["q_proj"])
    project.run("resolve")
    assert pins.read(paths.MODEL_PIN).base.name == "base"


def test_a_base_that_is_gone_or_quantized_is_named(project):
    adapter(project, tiny.model(), "/gone/base", target_modules=["q_proj"])
    with pytest.raises(SystemExit, match=r"adapter of /gone/base.*change base_model_name_or_path"):
        project.run("resolve")
    shutil.rmtree("adapter")
    adapter(project, tiny.model(), target_modules=["q_proj"])
    config = json.loads(Path("base/config.json").read_text())
    config["quantization_config"] = {"quant_method": "bitsandbytes"}
    Path("base/config.json").write_text(json.dumps(config))
    with pytest.raises(SystemExit, match=r"already quantized.*float original"):
        project.run("resolve", "merge")


def test_a_draft_head_outlives_the_merge_and_follows_the_vocabulary(project):
    base = model("llama")
    layer, width = f"model.layers.{base.config.num_hidden_layers}", base.config.hidden_size
    expected = adapter(project, base, tokens=GROWN, **Q)
    table = torch.ones(tiny.VOCABULARY, width)
    draft = {f"{layer}.eh_proj.weight": torch.eye(4), f"{layer}.embed_tokens.weight": table}
    unloaded.add_to(Path("base"), draft)
    assert merged_error(project, expected) < 1e-4
    kept = unloaded.draft_head(paths.MERGED, rotated=False)
    assert torch.equal(kept[f"{layer}.eh_proj.weight"], torch.eye(4))
    assert kept[f"{layer}.embed_tokens.weight"].shape == (GROWN, width)


def test_an_adapter_goes_into_a_base_in_mxfp4_which_keeps_its_experts(project):
    adapter(project, model("gpt_oss").bfloat16(), **Q)
    stored.as_mxfp4(Path("base"))
    base = transformers.AutoModelForCausalLM.from_pretrained(
        "base", quantization_config=transformers.Mxfp4Config(dequantize=True)
    )
    expected = peft.PeftModel.from_pretrained(base.float(), "adapter")(TOKENS).logits.detach()
    assert merged_error(project, expected) < 1e-4
    assert len(dequantizing.mxfp4(paths.MERGED)) == 16 and not (paths.MERGED / "base").exists()
