"""The built-in texts, and what the rounding is calibrated on."""

import json
from collections import Counter
from pathlib import Path

import pytest
import tiny

from stages.core import paths
from stages.core.data import builtin_texts, examples
from stages.core.pipeline import artifacts


def rows(file):
    return [json.loads(line) for line in (tiny.ROOT / file).read_text("utf-8").splitlines()]


def test_the_mix_is_broad_and_shares_no_passage_with_the_test_text():
    def passages(file):
        texts = [
            turn.get("content") or turn.get("text", "")
            for row in rows(file)
            for turn in row.get("messages", [row])
        ]
        squeezed = [" ".join(text.split()) for text in texts]
        return {text[at : at + 48] for text in squeezed for at in range(len(text) - 47)}

    assert passages(paths.CALIBRATION_TEXTS) & passages(paths.TEST_TEXTS) == set()
    mixed, tested = (
        {r["kind"] for r in rows(f)} for f in (paths.CALIBRATION_TEXTS, paths.TEST_TEXTS)
    )
    assert {"chat", "prose", "code", "json", "tools", "math", "long"} <= tested <= mixed | {"long"}
    assert len(mixed) >= 6 + 12


@pytest.mark.parametrize(
    "template",
    [
        None,
        "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
        + tiny.TEMPLATE,
    ],
)
def test_no_text_is_lost_to_a_template(template):
    kinds = builtin_texts.read(paths.CALIBRATION_TEXTS, tiny.tokenizer(template))
    assert {kind: len(texts) for kind, texts in kinds.items()} == Counter(
        row["kind"] for row in rows(paths.CALIBRATION_TEXTS)
    )


KINDS = {
    "much": [builtin_texts.scored_whole([1] * 90)] * 6,
    "little": [builtin_texts.scored_whole([2] * 90)] * 2,
}


def tokens_by_kind(drawn):
    return Counter(int(token) for example in drawn for token in example.tokens)


def test_written_text_is_enough_for_a_small_calibration():
    drawn = builtin_texts.draw_mix(KINDS, 360, 50, [], continued=None)
    counts = tokens_by_kind(drawn)
    assert 360 <= counts.total() < 410 and counts[1] == 3 * counts[2]
    assert all(len(example.tokens) <= 50 and example.scored.all() for example in drawn)


def test_a_kind_keeps_its_share_though_the_model_ends_its_texts_early():
    def continued(openings, _):
        return [opening + opening[:1] * (10 if opening[0] == 2 else 170) for opening in openings]

    counts = tokens_by_kind(builtin_texts.draw_mix(KINDS, 8000, 200, [], continued))
    assert 8000 <= counts.total() < 8200 and counts[2] == pytest.approx(2000, rel=0.1)


def calibrated(project, values):
    project.set({"compress.init": "gptq", "data.mix": "auto"} | values)
    project.run("resolve", "preflight", "tokenize", "calibration")
    return artifacts.read_manifest(paths.CALIBRATION)


def test_the_users_data_leads_and_the_mix_fills_up(project):
    counts = calibrated(project, {"compress.calibration_samples": 20})
    assert (counts["own_sequences"], counts["own_tokens"]) == (12, 12 * 48)
    assert 8 * 48 <= counts["mix_tokens"] < 9 * 48
    first = examples.read(paths.CALIBRATION, "calibration")[0]
    assert (first.tokens == examples.read(paths.TOKENS, "train")[0].tokens).all()

    counts = calibrated(project, {"compress.calibration_samples": "auto"})
    assert counts["own_tokens"] == 24 * 48
    assert 0 <= counts["own_tokens"] + counts["mix_tokens"] - 40_000 < 48
    assert calibrated(project, {"data.mix": 0})["mix_tokens"] == 0


def test_a_tuned_models_data_displaces_none_of_the_written_mix(project):
    project.set({"data.mix": "auto", "compress.calibration_samples": "auto"})
    project.set({"finetune.objective": "sft"})
    project.run("resolve", "preflight", "tokenize", "calibration")
    counts = artifacts.read_manifest(paths.CALIBRATION)
    assert counts["own_tokens"] > 500 and counts["mix_tokens"] >= counts["suited_tokens"] == 40_000


def test_the_model_continues_the_texts_where_they_are_too_few(project, monkeypatch):
    few = Path("few.jsonl")
    tiny.write_jsonl(few, rows(paths.CALIBRATION_TEXTS)[::40])
    monkeypatch.setattr(paths, "CALIBRATION_TEXTS", few.resolve())
    values = {"data.source": "self", "data.samples": 4, "compress.calibration_samples": 120}
    counts = calibrated(project, values)
    assert counts["own_tokens"] == 0 and 120 * 48 <= counts["mix_tokens"] < 121 * 48
    drawn = [e.tokens.tobytes() for e in examples.read(paths.CALIBRATION, "calibration")]
    assert len(set(drawn)) > 0.95 * len(drawn)
