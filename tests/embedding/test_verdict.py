"""The embedding pipeline's gates."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import yaml
from tiny_embedding import STAGES

from stages.core import paths
from stages.core.embedding import cases, evaluation, report
from stages.core.embedding.cases import Cases
from stages.core.embedding.settings import Gates
from stages.core.embedding.verdict import apply
from stages.core.evaluation import gates
from stages.core.pipeline import artifacts, check


@pytest.fixture
def verdict(tmp_path, monkeypatch):
    """Gives the verdict on the untuned model's, the adapter's and the export's outcomes."""
    monkeypatch.chdir(tmp_path)

    def of(*models, weights="int4", step=5, epochs=1, **limits):
        folders = paths.INITIAL_EVALUATION, paths.ADAPTER_EVALUATION, paths.EVALUATION
        for folder, model in zip(folders, models, strict=True):
            details = {
                "cosines": [],
                "scores": [],
                "margins": [],
                "ranks": {},
                "chance": {},
            } | model
            scores = evaluation.summary(details, Cases(details["scores"], details["margins"]))
            artifacts.write_record(folder / paths.DETAILS, **details)
            artifacts.write_manifest(folder, metrics=scores, step=step)
        recipe = {"export.weights": weights, "finetune.epochs": epochs}
        return gates.described(apply(Gates(**limits), report.gather(), recipe))

    return of


def right(count, of):
    return {"margins": [1] * count + [-1] * (of - count)}


@pytest.mark.parametrize(
    ("counts", "of", "limits", "failed", "advice"),
    [
        ((777, 883, 878), 1000, {}, [], None),
        ((777, 883, 863), 1000, {}, [], None),  # just on the limit
        ((777, 883, 850), 1000, {}, ["max_export_loss"], "export.weights to int8"),
        ((777, 883, 850), 1000, {"max_export_loss": 0.05}, [], None),
        ((777, 883, 850), 1000, {"max_export_loss": None}, [], None),
        ((777, 760, 760), 1000, {}, ["max_tuning_loss"], "lower lr"),
        ((777, 778, 765), 1000, {}, ["max_tuning_loss"], "export.weights to int8"),
        ((777, 777, 765), 1000, {}, [], None),  # Nothing was tuned.
        ((13, 12, 11), 16, {}, [], None),
        ((10, 16, 13), 16, {}, ["max_export_loss"], "int8"),  # within noise, but too much
        ((16, 8, 8), 16, {}, ["max_tuning_loss"], "lower lr"),
        ((1, 1, 0), 1, {"min_accuracy": 0.5}, ["min_accuracy"], "int8"),
        ((777, 883, 878), 1000, {"min_accuracy": 0.9}, ["min_accuracy"], "add triplets"),
        ((777, 883, 878), 1000, {"min_spearman": 0.1}, ["min_spearman"], "evaluate.pairs"),
    ],
)
def test_a_real_loss_fails_and_noise_does_not(verdict, counts, of, limits, failed, advice):
    result = verdict(*(right(count, of) for count in counts), **limits)
    assert [row[3] for row in result["table"] if row[4] == "FAILS"] == [
        f"gates.{n}" for n in failed
    ]
    assert result["passed"] == (not failed) and all(advice in line for line in result["advice"])


def test_every_kind_of_score_is_guarded(verdict):
    scores, noise = list(range(24)), np.random.default_rng(0).normal(size=24).tolist()
    good = {"scores": scores, "cosines": scores, "ranks": {"text_to_image": [1] * 9}}
    assert verdict(good, good, good, min_recall_at_1=1)["passed"]
    assert "Spearman lost in the" in verdict(good, good, good | {"cosines": noise})["sentence"]
    blind = good | {"ranks": {"text_to_image": list(range(1, 10))}}
    result = verdict(good, good, blind, weights="int8", min_recall_at_10=1)
    assert result["sentence"].startswith("FAILED: Text to image, recall at 1 lost in the export")
    assert result["table"][-1][3:] == ["gates.min_recall_at_10", "holds"]
    assert "export.weights" not in result["advice"][0]


def guessing(**scores):
    """Takes for each kind its hits and cases. A search has one right answer in ten."""
    details = {"chance": {}, "ranks": {}}
    for kind, (hits, count) in scores.items():
        if kind == "accuracy":
            details |= right(hits, count)
            details["chance"][kind] = 0.5, count
        else:
            details["ranks"][kind] = [1] * hits + [2] * (count - hits)
            details["chance"][f"{kind}_recall_at_1"] = 0.1, count
    return details


@pytest.mark.parametrize(
    ("scores", "advice"),
    [
        ({"accuracy": (13, 16)}, None),
        ({"accuracy": (12, 16)}, "could be luck"),
        ({"accuracy": (2, 2)}, "it takes about 6 cases"),
        ({"accuracy": (500, 1000)}, "no better than that of random vectors"),
        ({"accuracy": (16, 16), "composed": (0, 3)}, None),  # Three cases say nothing,
        ({"accuracy": (16, 16), "composed": (10, 100)}, "random vectors"),  # and a hundred do.
    ],
)
def test_a_pass_must_beat_chance(verdict, scores, advice):
    result = verdict(*[guessing(**scores)] * 3)
    assert result["passed"] == (advice is None)
    assert all(advice in line for line in result["advice"])


@pytest.mark.parametrize("spread", [0, 1])
def test_equal_or_random_vectors_do_not_pass(embedding, verdict, spread):
    os.chdir(embedding.folder)
    embedding.run(*STAGES[:2])
    scored, draw = cases.read(paths.CASES), np.random.default_rng(0)
    embedder = SimpleNamespace(
        prompter=SimpleNamespace(sees=False),
        texts=lambda texts, _: 0.25 + spread * draw.normal(size=(len(texts), 16)),
        images=lambda _: np.zeros((0, 16)),
    )
    details = evaluation.outcomes(embedder, scored, 8)
    assert details["chance"] == {
        "spearman": (0, 24),
        "accuracy": (0.5, 16),
        "text_to_text_recall_at_1": (pytest.approx(1 / 12), 12),
    }
    result = verdict(details, details, details, min_accuracy=0)
    assert not result["passed"] and result["sentence"].count("against chance") == 3


def test_tuning_that_is_thrown_away_does_not_pass(verdict):
    models = [guessing(accuracy=(90, 100))] * 3
    assert "Tuned states that were kept is 0" in verdict(*models, step=0)["sentence"]
    assert verdict(*models, step=0, epochs=0)["passed"]


def test_a_run_that_scored_nothing_fails_even_without_gates(verdict):
    result = verdict({}, {}, {}, **dict.fromkeys(Gates.model_fields))
    assert not result["passed"] and "evaluate.pairs" in result["advice"][0]


def test_the_verdict_leads_and_check_follows_it(embedding, capsys):
    def checked():
        capsys.readouterr()
        return check.main(), "".join(capsys.readouterr())

    def finish():
        embedding.run(*STAGES[-2:])
        pages = [embedding.read(f"out/{n}").decode() for n in ("report.html", "model/README.md")]
        return json.loads(embedding.read("metrics/eval.json"))["passed"], pages

    def keys():
        embedding.run("embed.resolve")
        return {file.stem: file.read_bytes() for file in paths.KEYS.iterdir()}

    # A random model beats chance only by words that two texts share.
    rows = [f"Item {n} of {n * n}.,Item {n} of {n * n},Nothing like it at all" for n in range(16)]
    Path("data/test_triplets.csv").write_text("\n".join(["sent0,sent1,hard_neg", *rows]))
    older = yaml.safe_load(embedding.read("params.yaml"))
    del older["gates"]
    Path("params.yaml").write_text(yaml.safe_dump(older))
    assert checked()[0] == 2
    embedding.run(*STAGES[:-2])
    passed, pages = finish()
    assert passed and all("PASSED: every gate holds" in page for page in pages)
    assert capsys.readouterr().out.count("\nPASSED") == 1
    assert checked()[0] == 0

    before = keys()
    Path("params.yaml").write_text(yaml.safe_dump(older | {"gates": {"min_spearman": 1}}))
    status, said = checked()
    assert status == 2 and "changed: gates.min_spearman" in said
    renewed = {name for name, key in keys().items() if key != before[name]}
    assert renewed == {"export", "evaluate", "provenance"}
    passed, pages = finish()
    assert not passed and all("FAILED: Spearman is" in page for page in pages)
    status, said = checked()
    assert status == 1 and said.startswith("FAILED: Spearman is")
    Path("data/pairs.csv").write_text("a,b,1\nc,d,2")
    status, said = checked()
    assert status == 2 and "data/pairs.csv" in said
