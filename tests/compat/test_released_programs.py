"""Programs written against the first release, whose functions have been replaced since."""

from pathlib import Path

import pytest
import tiny
import torch
from runs import BEFORE

from stages.core import (
    artifacts,
    batches,
    blocks,
    compressed,
    compression,
    exporting,
    gptq,
    heads,
    ir,
    models,
    quantizers,
    rotations,
    schema,
    student,
    wiring,
)

DATA = tiny.random_examples([32] * 8)
BATCH = batches.collate(DATA, range(8), models.CPU.device)


def exported_logits(folder):
    return ir.logits(ir.load(folder, ir.EXACT), BATCH.tokens[:1])


@pytest.mark.parametrize("init", ["rtn", "gptq", "awq"])
def test_compress_freeze_store_and_export_by_hand(tmp_path, checkpoint, init):
    settings = schema.Compress(init=init, group_size=32)
    start, report = compression.compress(models.load(checkpoint), DATA, settings, 0)
    compressed.write(tmp_path / "start", start, report=report)
    tuned = student.Student(models.load(checkpoint), compressed.read(tmp_path / "start"))
    tuned.freeze_codes(tuned.state())
    assert tuned.state().weights["model.layers.0.mlp.up_proj.weight"].dtype == torch.float16

    compressed.write_state(tmp_path / "tuned", tuned.state())
    both = compressed.read(tmp_path / "start", tmp_path / "tuned")
    exporting.export(tmp_path / "export", checkpoint, both, DATA)
    expected = tuned.model(BATCH.tokens[:1]).logits[0].detach()
    assert models.relative_error(exported_logits(tmp_path / "export"), expected) < 1e-3
    assert ir.four_bit_elements(tmp_path / "export") >= 73_728


def test_the_released_stages_alone_make_artifacts_that_the_released_reader_opens(
    project, checkpoint
):
    project.run(*BEFORE, "selection", "references", "finetune", "export_tuned", "evaluate_tuned")
    assert 0 < artifacts.read_manifest(Path("out/evaluation"))["metrics"]["kl"] < 0.1
    both = compressed.read(Path("out/compressed"), Path("out/tuned"))
    with torch.no_grad():
        found = student.packed(models.load(checkpoint), both)(BATCH.tokens[:1]).logits[0]
    assert models.relative_error(found, exported_logits(Path("out/tuned_model"))) < 3e-3


def test_fit_gptq_and_rotations_on_a_model_in_memory():
    layouts, fitted, _ = quantizers.fit(tiny.model(), [BATCH.tokens], schema.Compress(init="rtn"))
    model = tiny.model()
    stack = blocks.take_apart(model, [BATCH])
    rounded = gptq.quantize(stack, heads.of_model(model, BATCH), layouts, None)
    assert len(fitted) == 15 and len(rounded) == 14
    for name, one in rounded.items():
        assert models.relative_error(one.weight(), model.get_parameter(name)) < 0.3
    matrices = rotations.random(wiring.of(model), 0)
    assert rotations.check(model, matrices, BATCH.tokens, model.device) < 1e-4
