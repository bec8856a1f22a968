"""What a model that teaches itself after GPTQ spends on tuning, by the bits of each entry."""

import re
from pathlib import Path

import pytest
import tiny
import torch
from runs import BEFORE, column, stopped_after

from benchmarks import in_memory
from stages.core.data import examples
from stages.core.model import loading
from stages.core.pipeline import artifacts
from stages.core.train import refining


def test_fewer_bits_learn_from_more_text_and_fine_ones_take_no_step(project, steps, capsys):
    wide = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    project.set({"model": str(tiny.save(Path("m"), **wide)), "compress.init": "gptq"})
    project.set({"export.formats": ["gguf-IQ2_XXS", "gguf-Q4_K_M", "gguf-Q8_0", "nvfp4"]})
    project.set({"finetune.epochs": "auto", "finetune.skip_calibrated": "auto", "data.samples": 8})
    project.set({"data.mix": 1, "compress.calibration_samples": 16, "wwb.samples": 0})
    project.set({"lr": 4e-4})
    project.run(*BEFORE)
    shared = project.read("out/teacher/manifest.json")
    stopped_after(project, steps, 2)
    Path("out/checkpoints/given-up").mkdir()
    capsys.readouterr()
    project.run("finetune")
    assert set(re.findall(r"holds (\d+) other", capsys.readouterr().out)) == {"1"}

    sequences = 8 + len(examples.read(Path("out/calibration"), "calibration"))
    taken = [len(column("loss", "step", entry)) for entry in project.formats()]
    assert taken == [2 * -(-sequences // 8), 1, 0, 0]
    coarse_lr, usual_lr = (max(column("loss", "lr", entry)) for entry in project.formats()[:2])
    assert 6 < coarse_lr / usual_lr < 12 and usual_lr == 4e-4
    assert project.read("out/teacher/manifest.json") == shared
    assert not list(Path("out/checkpoints").rglob("*.npy"))

    kept = artifacts.read_manifest(Path("out/tuned/gguf-IQ2_XXS"))
    assert kept["epoch"]
    original, tuned = loading.load(Path("m")), in_memory.dequantized(True, "gguf-IQ2_XXS")
    kls = []
    for example in examples.read(Path("out/tokens"), "validation"):
        tokens = torch.tensor(example.tokens)[None]
        log_p, log_q = (m(tokens).logits[0].log_softmax(-1) for m in (original, tuned))
        kls += (log_p.exp() * (log_p - log_q)).sum(-1)[example.scored.copy()].tolist()
    assert kept["validation"]["loss"] == pytest.approx(sum(kls) / len(kls), rel=2e-3)


def test_the_calibration_is_added_only_to_less_text_and_no_sequence_comes_twice():
    train, calibration = tiny.random_examples([5, 6, 7, 8]), tiny.random_examples([5, 6, 9])
    more = refining.with_calibration(train, calibration, 2)
    assert [len(example.tokens) for example in more] == [5, 6, 9, 7, 8]
    assert refining.with_calibration(train, calibration, 0) is None
