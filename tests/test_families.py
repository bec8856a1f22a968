"""Experts, hybrids and multimodal models go through every stage.

A family that needs another version of Transformers is skipped. `make test-families` runs those.
"""

import json
import re
from pathlib import Path

import families
import pytest
import tiny
from runs import STAGES, column

from stages.core.formats.openvino import runtime
from stages.core.model import generation, loading
from stages.core.quant import artifact

pytestmark = pytest.mark.usefixtures("few_kinds")
PROMPTS = ["Hi", "Why is the sky blue? " * 4, "Tell me why", "Ho"]
# GPTQ leaves too little for a few steps of distillation to gain, and plain rounding does not.
DISTIL = {"compress.init": "rtn", "finetune.epochs": 2, "finetune.scale_lr": 4e-3, "lr": 1e-3}
FROZEN = DISTIL | {"finetune.frozen_share": 1.0}
REROUND = {"finetune.objective": "sft", "lr": 5e-3, "finetune.epochs": 3}
ADAPTERS = DISTIL | {"finetune.frozen_share": 0.5, "finetune.gradient_checkpointing": True}
FULL = {"finetune.objective": "sft", "finetune.trainable": "full", "lr": 2e-4}
SMALL_GAIN = {"data.validation_samples": 16}  # On four, the noise would be as large.
# Between them, each kind of family learns in each way.
RECIPES = {
    "qwen3_moe": ADAPTERS | {"compress.mode": "int4_sym"},
    "mixtral": FULL,
    "gpt_oss": FROZEN | {"data.source": "self", "data.seqlen": 128},
    "lfm2": REROUND,
    "qwen3_5_text": ADAPTERS | SMALL_GAIN,
    "granite_dense": FROZEN,
    "granite_hybrid": REROUND | {"finetune.frozen_share": 0.5},
    "gemma3": FULL,
    "qwen3_vl": FROZEN,
    "qwen3_5": REROUND,
    "gemma4": ADAPTERS | SMALL_GAIN | {"data.samples": 128},  # It is deep, and needs more steps.
}


@pytest.mark.parametrize("family", families.ALL)
def test_a_family_goes_through_every_stage(project, tmp_path, family):
    model = families.save(tmp_path / "model", families.or_skip(family))
    project.set({"model": str(model), "compress.init": "gptq", "compress.calibration_samples": 24})
    project.set(
        {"finetune.epochs": 1, "speed.enabled": True, "speed.runs": 1, "speed.new_tokens": 2}
    )
    project.set({"data.samples": 32} | RECIPES[family])
    project.run(*STAGES)  # The writer holds each export's logits and GenAI's answer against torch.

    metrics = json.loads(project.read("metrics/eval.json"))
    assert 0 < metrics["initial"]["kl"] < 0.1 and metrics["initial"]["similarity"] > 0.5
    assert metrics["runtime_kl"] < 1e-6 and metrics["initial"]["runtime_kl"] < 1e-6
    assert metrics["tuning"]["kept_epoch"] > 0
    untuned, *tuned = column("validation", "loss")
    assert min(tuned) < (0.98 if "finetune.objective" not in RECIPES[family] else 1) * untuned
    assert metrics["size_mb"] < 0.4 * metrics["original"]["size_mb"]
    card, said = project.read("out/model/README.md").decode(), []
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], {"print": said.append})
    assert str(said[0]) and ("VLMPipeline" in card) == (family in families.MULTIMODAL)

    four_bit = {
        n
        for n, one in artifact.read(Path("out/compressed/openvino")).schemes().items()
        if one.bits == 4
    }
    spared = re.compile(r"router|\.gate\.|conv(1d)?\.weight|in_proj_[ab]\.|embed_tokens|lm_head")
    page, original = project.read("out/report.html").decode(), loading.load(model)
    for name, weight in original.named_parameters():
        assert (name in four_bit) == (weight.ndim > 1 and not spared.search(name)), name
        assert (f"<td>{re.sub(r'[.][0-9]+(?=[.])', '.*', name)}</td>" in page) != (name in four_bit)

    tokenizer = tiny.tokenizer()
    for one in (original, runtime.compiled(Path("out/model"), runtime.EXACT)):
        together, alone = (generation.answer(one, tokenizer, PROMPTS, 6, size) for size in (4, 1))
        assert together == alone
