"""The presets for a GPU, with only the model, the data and the sizes replaced."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import tiny_embedding
from runs import STAGES

from quantmill import cli

SIZES = {
    **{
        "data.samples": 16,
        "data.seqlen": 128,
        "data.validation_samples": 4,
        "data.test_samples": 4,
    },
    **{"finetune.batch_size": 8, "compress.lora_rank": 8, "rotate.steps": 2, "speed.new_tokens": 2},
    **{
        f"{name}.{key}": 4 for name in ("wwb", "selection") for key in ("samples", "max_new_tokens")
    },
}
ANTEATER = [
    {
        "system": "",
        "mask": "User",
        "conversations": [{"from": m["role"].title(), "value": m["content"]} for m in turns],
    }
    for turns in tiny.conversations(60)
]
ORCA = [
    {"id": "", "system_prompt": "Hi", "question": q["content"], "response": a["content"]}
    for q, a, *_ in tiny.conversations(60)
]


def use(preset, recipe):
    shutil.copytree(recipe / "presets", "presets")
    shutil.copy(recipe / "params.yaml", ".")
    cli.main(["use", preset])


@pytest.mark.parametrize(
    ("preset", "rows"),
    [("gpu", None), ("npu", None), ("chat", ANTEATER), ("distill", ORCA), ("spinquant", None)],
)
def test_a_preset_goes_through_every_stage(project, checkpoint, encoder, preset, rows):
    use(preset, tiny.ROOT)
    tiny.write_jsonl("rows.jsonl", rows or [])
    project.set({f"{name}.similarity_model": str(encoder) for name in ("wwb", "selection")})
    project.set(
        {
            "model": str(checkpoint),
            "data.source": "rows.jsonl" if rows else "data/train_prompts.txt",
        }
        | SIZES
    )
    if preset == "distill":
        project.set({"teacher.model": str(tiny.save(Path("teacher"), num_hidden_layers=3))})
    project.run(*STAGES)
    metrics, aim = (
        json.loads(project.read("metrics/eval.json")),
        "loss" if preset == "chat" else "kl",
    )
    assert 0 < metrics[aim] <= 1.02 * metrics["initial"][aim]
    steps = len(project.read("metrics/loss.csv").splitlines()) - 1
    assert steps == {"gpu": 20, "spinquant": 0}.get(preset, 2)


def test_e5v_goes_through_every_stage(embedding, tmp_path):
    use("e5v", tiny.ROOT / "embed")
    embedding.set({"model": str(tiny_embedding.save(tmp_path / "m", "llava"))})
    embedding.set(
        {"data.source": "data/triplets.csv", "data.samples": 32, "data.validation_samples": 8}
    )
    embedding.set({"finetune.batch_size": 16, "lora.rank": 4, "export.group_size": 32})
    embedding.run(*tiny_embedding.STAGES)
    assert len(embedding.read("metrics/loss.csv").splitlines()) == 3
    assert -1 <= json.loads(embedding.read("metrics/eval.json"))["spearman"] <= 1
