"""A PEFT adapter as `model`."""

import json
import shutil
from pathlib import Path

import families
import peft
import pytest
import tiny
import torch
from runs import STAGES

from stages.core import paths
from stages.core.base import pins
from stages.core.data import served
from stages.core.model import forward, loading
from stages.core.runner import pinning

TOKENS = torch.arange(5, 45)[None]


def adapter(project, base, named="base", **options):
    tiny.tokenizer().save_pretrained("base")
    base.save_pretrained("base")
    if grown := options.pop("tokens", 0):
        base.resize_token_embeddings(grown)
    config = peft.LoraConfig(r=4, lora_alpha=8, init_lora_weights=False, **options)
    tuned = peft.get_peft_model(base, config).eval()
    tuned.peft_config["default"].base_model_name_or_path = named
    tuned.save_pretrained("adapter", save_embedding_layers=bool(grown))
    project.set({"model": "adapter"})
    return tuned(TOKENS).logits.detach()


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear", "use_dora": True},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
        {"target_modules": ["v_proj"], "tokens": tiny.VOCABULARY + 8},
    ],
)
def test_the_merged_model_is_the_adapters(project, options):
    expected = adapter(project, families.varied(tiny.model()), **options)
    project.run("resolve", "merge")
    assert forward.relative_error(loading.load(paths.MERGED)(TOKENS).logits, expected) < 1e-4


def test_a_run_takes_its_template_and_pins_its_base(project):
    adapter(project, tiny.model(), target_modules=["q_proj"])
    tiny.tokenizer(tiny.TEMPLATE.replace("assistant", "robot")).save_pretrained("adapter")
    project.set({"finetune.epochs": 0, "wwb.samples": 0})
    project.run(*STAGES)
    assert "robot" in served.tokenizer().chat_template
    assert b"robot" in project.read("out/model/chat_template.jinja")
    assert b"merged into `base`" in project.read("out/model/README.md")
    assert all(map(pinning.is_current, pinned := pins.read_all(paths.MODEL_PIN)))
    tiny.model(num_hidden_layers=1).save_pretrained("base")
    assert not all(map(pinning.is_current, pinned))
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
