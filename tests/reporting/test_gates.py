"""The gates' limits, defaults and advice. tests/runner/test_dvc.py runs them in DVC."""

import pytest

from stages.core import params
from stages.core.errors import UserError
from stages.core.reporting import gates
from stages.core.reporting.settings import Gates
from stages.core.runner.settings import Params

GOOD = {"kl": 0.05, "top1": 0.9, "similarity": 0.86, "size_mb": 86.0, "loss": 1.02}
GOOD |= {"original": {"loss": 0.96}, "kl_by_kind": {"chat": 0.05, "german": 0.1}, "worst_kl": 0.1}
FAR = GOOD | {"kl": 0.9, "top1": 0.5, "similarity": 0.4}
SFT = {"finetune.objective": "sft"}


def applied(metrics, recipe=None, **limits):
    return gates.apply(Gates(**limits), metrics, Params().result_values() | (recipe or {}))


def failed(*args, **limits):
    return [one.name.removeprefix("gates.") for one in applied(*args, **limits) if not one.holds]


def test_by_default_a_model_that_teaches_itself_must_stay_near_the_original():
    assert failed(GOOD) == []
    assert failed(FAR) == ["max_kl", "min_top1", "min_similarity"]


def test_one_bad_kind_of_text_fails_a_copy_and_is_named():
    bad = GOOD | {"kl_by_kind": {"chat": 0.05, "german": 0.28}, "worst_kl": 0.28}
    assert failed(bad) == ["max_worst_kl"] and failed(bad, SFT) == []
    assert "on german text is 0.2800" in gates.described(applied(bad))["sentence"]


def test_the_noise_of_the_similarity_fails_no_model_by_default():
    noisy = GOOD | {"similarity": 0.76, "similarity_ci95": 0.06}
    assert failed(noisy) == [] and failed(noisy, min_similarity=0.8) == ["min_similarity"]
    assert failed(noisy | {"similarity_ci95": 0.02}) == ["min_similarity"]


def test_a_gate_on_answers_needs_answers():
    assert failed({key: value for key, value in GOOD.items() if key != "similarity"}) == []
    with pytest.raises(UserError, match=r"wwb\.samples is 0"):
        params.parse("wwb: {samples: 0}\ngates: {min_similarity: 0.8}", "f")


def test_after_sft_only_the_held_out_loss_counts():
    assert failed(FAR, SFT) == []
    assert failed(FAR | {"loss": 1.07}, SFT) == ["max_loss_increase"]
    assert failed(GOOD, SFT, max_loss_increase=0) == ["max_loss_increase"]


def test_with_a_teacher_the_kl_is_set_against_the_originals():
    taught = FAR | {"kl_to_original": 0.2, "original": {"loss": 0.96, "kl": 0.85}}
    assert failed(taught) == [] and failed(taught | {"kl": 0.96}) == ["max_kl"]


def test_a_limit_is_inclusive_and_null_switches_it_off():
    assert failed(GOOD, max_kl=0.05, min_top1=0.9, min_similarity=0.86, max_size_mb=86) == []
    assert failed(GOOD, {"compress.size_mb": 85.9}) == ["max_size_mb"]
    off = gates.described(applied(FAR, **dict.fromkeys(Gates.model_fields)))
    assert off["passed"] and off["sentence"] == "PASSED: no gate is switched on."


@pytest.mark.parametrize(
    ("recipe", "limits", "said"),
    [
        ({}, {"max_kl": 0.01}, "raise compress.calibration_samples; allow more bytes"),
        ({}, {"max_worst_kl": 0.01}, "too little german text: add some to data.source"),
        ({"data.mix": 0}, {"max_worst_kl": 0.01, "max_kl": 0.01}, "set data.mix to auto"),
        ({"compress.init": "rtn"}, {"max_kl": 0.01}, "set compress.init to gptq"),
        ({}, {"max_size_mb": 80}, "set compress.size_mb to 80"),
        (SFT, {"max_kl": 0.01}, "lower lr or finetune.epochs"),
        (SFT, {"max_loss_increase": 0}, "raise finetune.epochs"),
    ],
)
def test_a_failure_names_the_parameters_that_would_help(recipe, limits, said):
    verdict = gates.described(applied(GOOD, recipe, **limits))
    assert not verdict["passed"] and verdict["sentence"].startswith("FAILED: ")
    assert [said in one for one in verdict["advice"]] == [True]


def test_limits_are_read_as_written_and_a_percentage_is_refused():
    found = params.parse("gates: {max_kl: 5e-2, min_top1: null}", "params.yaml").gates
    assert (found.max_kl, found.min_top1, found.min_similarity) == (0.05, None, "auto")
    with pytest.raises(UserError, match=r"gates\.min_top1 is '90'.*from 0 to 1"):
        params.parse("gates: {min_top1: 90}", "params.yaml")
