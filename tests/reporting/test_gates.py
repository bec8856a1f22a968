"""The gates' limits, defaults and advice. tests/runner/test_dvc.py runs them in DVC."""

import pytest

from stages.core import params
from stages.core.errors import UserError
from stages.core.reporting import gates
from stages.core.reporting.settings import Gates
from stages.core.runner.settings import Params
from stages.core.scoring import intervals

GOOD = {"kl": 0.05, "top1": 0.9, "similarity": 0.86, "size_mb": 86.0, "loss": 1.02}
GOOD |= {"original": {"loss": 0.96}, "kl_by_kind": {"chat": 0.05, "german": 0.1}, "worst_kl": 0.1}
GOOD |= {"tuning": {"kept_epoch": 1}}
FAR = GOOD | {"kl": 0.9, "top1": 0.5, "similarity": 0.4}
SFT = {"finetune.objective": "sft"}


def applied(metrics, recipe=None, gguf=None, **limits):
    return gates.apply(
        Gates(**limits), metrics, Params().result_values() | (recipe or {}), gguf or {}
    )


def failed(*args, **limits):
    return [one.name.removeprefix("gates.") for one in applied(*args, **limits) if not one.holds]


def test_by_default_a_model_that_teaches_itself_must_stay_near_the_original():
    assert failed(GOOD) == []
    assert failed(FAR) == ["max_kl", "min_top1", "min_similarity"]


def test_one_bad_kind_of_text_fails_a_copy_and_is_named():
    bad = GOOD | {"kl_by_kind": {"chat": 0.05, "german": 0.28}, "worst_kl": 0.28}
    assert failed(bad) == ["max_worst_kl"] and failed(bad | {"loss": 0.9}, SFT) == []
    assert "on german text is 0.2800" in gates.described(applied(bad))["sentence"]


def test_only_the_export_that_an_npu_needs_may_be_coarser():
    coarse = GOOD | {"kl": 0.14, "top1": 0.82}
    rows, npu = {"compress.group_size": -1}, {"export.device": "npu"}
    assert failed(coarse, rows | npu) == []
    assert failed(coarse, rows) == failed(coarse, npu) == ["max_kl", "min_top1"]
    assert failed(GOOD, rows | npu, {"Q4_0": coarse}) == ["max_kl", "min_top1"]
    assert failed(GOOD | {"kl": 0.25, "top1": 0.77}, rows | npu) == ["max_kl", "min_top1"]


def test_the_noise_of_the_similarity_fails_no_model_by_default():
    noisy = GOOD | {"similarity": 0.76, "similarity_ci95": 0.06}
    assert failed(noisy) == [] and failed(noisy, min_similarity=0.8) == ["min_similarity"]
    assert failed(noisy | {"similarity_ci95": 0.02}) == ["min_similarity"]


def test_a_gate_on_answers_needs_answers():
    assert failed({key: value for key, value in GOOD.items() if key != "similarity"}) == []
    with pytest.raises(UserError, match=r"wwb\.samples is 0"):
        params.parse("wwb: {samples: 0}\ngates: {min_similarity: 0.8}", "f")


def test_after_sft_the_export_must_beat_the_original_and_keep_what_was_learnt():
    learnt = FAR | {"loss": 0.6, "float_gain": 0.4, "rounding_cost": 0.04}
    assert failed(learnt, SFT) == []
    assert failed(learnt | {"loss": 0.97}, SFT) == ["max_loss_increase"]
    assert failed(learnt | {"loss": 0.86, "rounding_cost": 0.3}, SFT) == ["min_gain_kept"]
    assert failed(learnt | {"tuning": {"kept_epoch": 0}}, SFT) == ["finetune.epochs"]
    assert failed(GOOD | {"tuning": {"kept_epoch": 0}}, SFT | {"finetune.epochs": 0}) == []


def test_with_a_teacher_the_export_must_be_nearer_to_it_than_the_original():
    taught = FAR | {"kl": 0.8, "kl_to_original": 0.2, "original": {"loss": 0.96, "kl": 0.85}}
    assert failed(taught) == [] and failed(taught | {"kl": 0.86}) == ["max_kl"]


@pytest.mark.parametrize(
    ("original", "tuned", "export", "commonest", "passes"),
    [
        (0, 0.97, 0.96, 0.1, True),
        (0, 0.005, 0.005, 0.1, False),
        (0, 0.145, 0.145, 0.1, False),
        (0, 0.9, 0.9, 0.9, False),  # It always gives the commonest reply.
        (0, 0.97, 0.7, 0.1, False),
        (0.6, 0.61, 0.61, None, False),
        (0, 0.005, 0.005, None, False),
        (0, 0.3, 0.29, None, True),
    ],
)
def test_short_replies_must_beat_guessing_and_the_original(
    original, tuned, export, commonest, passes
):
    def scores(share):
        return {"exact_match": share, "exact_match_ci95": intervals.of_share(share, 200), "loss": 1}

    metrics = (
        FAR | scores(export) | {"loss": 0.5, "original": scores(original), "float": scores(tuned)}
    )
    task = {"are_short": True, "commonest_share": commonest}
    assert failed(metrics | {"replies": task}, SFT) == ["min_exact_match"] * (not passes)
    assert failed(metrics | {"replies": {"are_short": False}}, SFT) == []
    lossy = metrics | {"replies": task, "float_gain": 0.1, "rounding_cost": 0.07}
    (advice,) = gates.described(applied(lossy, SFT))["advice"]
    assert ("Rounding costs" in advice) == (passes or tuned > export)


def test_the_first_gguf_file_alone_is_held_to_the_gates_too():
    assert failed(GOOD, {}, {"Q6_K": GOOD, "Q2_K": FAR}) == []
    verdict = gates.described(applied(GOOD, {}, {"Q2_K": FAR}))
    assert "Q2_K.gguf: KL" in verdict["sentence"] and "gguf.types" in verdict["advice"][0]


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
        (SFT, {"max_kl": 0.01, "max_loss_increase": 1}, "lower lr or finetune.epochs"),
        (SFT, {}, "raise lr, set finetune.epochs to auto"),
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
