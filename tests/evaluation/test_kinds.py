"""The scores on the built-in test text, and on answers that run away."""

import json

import numpy as np
import pytest
import tiny
import torch
from runs import STAGES

from stages.core import paths
from stages.core.data import builtin_texts, examples
from stages.core.evaluation import answers, kinds
from stages.core.formats.openvino import runtime
from stages.core.pipeline import artifacts


@pytest.mark.parametrize("kind", ["german", "code", "chinese"])
def test_the_kind_that_is_nearest_to_the_users_text_is_found(kind):
    tokenizer = tiny.tokenizer()
    tested = builtin_texts.read(tiny.ROOT / paths.TEST_TEXTS, tokenizer)
    names = [name for name, texts in tested.items() for _ in texts]
    pieces = examples.join(text for texts in tested.values() for text in texts)
    others = builtin_texts.read(tiny.ROOT / paths.CALIBRATION_TEXTS, tokenizer)[kind]
    assert kinds.nearest(names, pieces, examples.join(others)) == kind


def test_the_kl_by_kind_equals_its_definition_and_decides_the_verdict(project, capsys):
    project.set({"finetune.epochs": 0, "wwb.samples": 0, "gates.max_worst_kl": 1e-4})
    project.set({"compress.init": "gptq", "wwb.similarity_model": "no/such-model"})
    project.run(*STAGES)
    printed = capsys.readouterr().out
    assert printed.count("on the worst kind") == 1  # The tuned export is the untuned one.
    metrics = json.loads(project.read("metrics/eval.json"))

    export, original = runtime.compiled(paths.MODEL, runtime.EXACT), tiny.model()
    names, kl = artifacts.read_manifest(paths.KINDS)["kinds"], {}
    for name, text in zip(names, examples.read(paths.KINDS, kinds.PART), strict=True):
        tokens = torch.tensor(text.tokens[None].astype(np.int64))
        logits = original(tokens).logits[0], runtime.logits(export, tokens)
        p, q = (torch.distributions.Categorical(logits=each) for each in logits)
        kl.setdefault(name, []).extend(torch.distributions.kl_divergence(p, q).numpy()[text.scored])
    means = {name: np.mean(values) for name, values in kl.items()}
    assert metrics["kl_by_kind"] == pytest.approx(means, rel=0.01)
    assert metrics["worst_kl"] == max(metrics["kl_by_kind"].values())
    every = np.concatenate(list(kl.values()))
    assert metrics["kl_p99"] == pytest.approx(np.percentile(every, 99), rel=0.02)
    assert metrics["worst_kl"] < metrics["baseline"]["worst_kl"] and "similarity" not in metrics

    worst = max(metrics["kl_by_kind"], key=metrics["kl_by_kind"].get)
    pages = [project.read(f"out/{name}").decode() for name in ("report.html", "model/README.md")]
    assert "With compress.size_mb at" in pages[0]
    for text in (printed, *pages):
        assert f"from the original on {worst} text is" in text and "This result is rough." in text
        assert "export.formats." not in text and "llama.cpp" not in text
        assert text.index("KL from the original, by kind of text") < text.rindex("Perplexity")


@pytest.mark.parametrize("window", [256, 2048])
def test_the_long_text_is_scored_beyond_the_windows(tmp_path, window):
    kinds.write(tmp_path, paths.TEST_TEXTS, tiny.tokenizer(), window, 8192)
    place = artifacts.read_manifest(tmp_path)["kinds"].index("long")
    positions = np.flatnonzero(examples.read(tmp_path, kinds.PART)[place].scored)
    assert len(positions) == 512 and positions[0] >= window


SHORT, LONG, LOOP = list(range(20)), list(range(128)), [1, 2, 3, 4, 5, 6, 7, 8] * 16


@pytest.mark.parametrize(
    ("reference", "answer", "runs_away"),
    [
        (SHORT, LONG, True),
        (LONG, LOOP, True),
        (SHORT, SHORT[:5], False),
        (LONG[:100], LONG, False),
        (LOOP, LOOP, False),
        (SHORT, [], False),
    ],
)
def test_an_answer_runs_away_only_where_the_originals_does_not(reference, answer, runs_away):
    assert answers.runaway_share([reference, SHORT], [answer, SHORT], 128) == runs_away / 2
