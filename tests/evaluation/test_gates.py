"""The gates' limits, defaults and advice. tests/pipeline/test_dvc.py runs them in DVC."""

import itertools
import math

import pytest

from stages.core import params
from stages.core.errors import UserError
from stages.core.evaluation import default_limits, gates, intervals
from stages.core.evaluation.gate_settings import Gates
from stages.core.pipeline.settings import Params

GOOD = {"kl": 0.05, "top1": 0.9, "similarity": 0.86, "size_mb": 86.0, "loss": 1.02}
GOOD |= {"original": {"loss": 0.96}, "kl_by_kind": {"chat": 0.05, "german": 0.1}, "worst_kl": 0.1}
GOOD |= {"tuning": {"kept_epoch": 1}, "runaway": 0.08, "prompts": 48, "test_sequences": 32}
GOOD |= {"bits_per_weight": 4.3125, "runtime_kl": 0.002}
FAR = GOOD | {"kl": 0.9, "top1": 0.5, "similarity": 0.4}
SFT = {"finetune.objective": "sft"}
TAUGHT = {"teacher.model": "another"}
TASK = "finetune: {objective: sft}\ndata: {source: a.csv}"
BOTH = "export: {formats: [gguf, openvino]}"


def parameters(recipe):
    sections = {}
    for name, value in recipe.items():
        section, key = name.split(".")
        sections.setdefault(section, {})[key] = value
    return Params(**sections)


def applied(metrics, recipe=None, **limits):
    """The limits skip the checks of `resolve`, as they do when a run lacks a score after all."""
    p = parameters(recipe or {}).model_copy(update={"gates": Gates(**limits)})
    return gates.apply(p, p.export.entries()[0], metrics)


def failed(*args, **limits):
    return [one.name.removeprefix("gates.") for one in applied(*args, **limits) if not one.holds]


def test_by_default_a_model_that_teaches_itself_must_stay_near_the_original():
    assert failed(GOOD) == []
    assert failed(FAR) == ["max_kl", "min_top1", "min_similarity"]


def test_one_bad_kind_of_text_fails_a_copy_and_is_named():
    bad = GOOD | {"kl_by_kind": {"chat": 0.05, "german": 0.28}, "worst_kl": 0.28}
    assert failed(bad) == ["max_worst_kl"] and failed(bad | {"loss": 0.9}, SFT) == []
    assert "on german text is 0.2800" in gates.described(applied(bad))["sentence"]


def at(bits, kl, worst, top1, head_bits=8.04):
    scores = {"bits_per_weight": bits, "head_bits": head_bits, "kl": kl, "top1": top1}
    return GOOD | scores | {"worst_kl": worst, "kl_by_kind": {"chat": worst}}


def test_the_default_has_the_documented_limits():
    limits = {gate.name: gate.limit for gate in applied(GOOD)}
    assert list(limits.values()) == [0.10, 0.20, 0.83, 0.75, 0.20, 0.02]


@pytest.mark.parametrize(
    ("good", "plain"),
    [
        (at(4.02, 0.136, 0.25, 0.84), at(4.02, 0.77, 1.27, 0.47)),  # whole rows, for an NPU
        (at(4.7, 0.12, 0.25, 0.83, 4.5), at(4.7, 0.6, 0.9, 0.65, 4.5)),  # Q3_K_M, with a large head
        (at(3.3, 0.28, 0.6, 0.75), at(3.3, 1.38, 2.81, 0.30)),
        (at(4.3125, 0.071, 0.11, 0.88), at(4.3125, 0.26, 0.55, 0.77)),
    ],
)
def test_the_limits_follow_the_bits_so_that_gptq_passes_and_plain_rounding_fails(good, plain):
    assert failed(good) == [] and failed(plain) == ["max_kl", "max_worst_kl", "min_top1"]


def test_more_bits_never_loosen_a_limit_and_tighten_only_those_on_the_kl():
    ladder = [default_limits.at(tenths / 10) for tenths in range(15, 161)]
    for coarse, fine in itertools.pairwise(ladder):
        assert fine.max_kl <= coarse.max_kl and fine.max_worst_kl <= coarse.max_worst_kl
        assert 0 <= coarse.min_top1 <= fine.min_top1 <= 0.83
        assert 0 <= coarse.min_similarity <= fine.min_similarity <= 0.75
        assert 1 >= coarse.max_runaway >= fine.max_runaway >= 0.20
    assert failed(at(8.5, 0.08, 0.09, 0.95)) == ["max_kl"]


def test_a_presets_limits_follow_the_bits_too():
    coarse = at(4.02, 0.3, 0.9, 0.76)
    assert failed(coarse, preset="qat") == []
    assert failed(coarse | {"bits_per_weight": 4.3125}, preset="qat") == [
        *("max_kl", "max_worst_kl", "min_top1")
    ]


def test_the_runtime_is_gated_in_any_run_but_only_for_a_format_that_has_one():
    broken = GOOD | {"runtime_kl": 0.3}
    assert failed(broken) == failed(broken | {"loss": 0.5}, SFT) == ["max_runtime_kl"]
    assert failed(broken, max_runtime_kl=0.3) == []
    in_torch = {key: value for key, value in GOOD.items() if key != "runtime_kl"}
    assert failed(in_torch, {"export.formats": ["gguf", "openvino"]}, max_runtime_kl=0) == []


def test_the_limit_on_the_similarity_is_the_same_however_noisy_that_is():
    for interval in (0.02, 0.06, 0.3):
        noisy = GOOD | {"similarity_ci95": interval}
        assert failed(noisy | {"similarity": 0.76}) == []
        assert failed(noisy | {"similarity": 0.74}) == ["min_similarity"]


def answered(prompts, similarity, runaways=0):
    """The answers' similarities spread by 0.2, as real ones do."""
    interval = intervals.half_width([0.2 * (-1) ** n for n in range(prompts)])
    share = runaways / prompts
    scores = {"similarity": similarity, "similarity_ci95": interval, "prompts": prompts}
    return GOOD | scores | {"runaway": share, "runaway_ci95": intervals.of_share(share, prompts)}


@pytest.mark.parametrize(
    ("similarity", "fewest"), [(0.70, None), (0.78, 48), (0.86, 17), (1.0, 16)]
)
def test_fewer_prompts_never_make_passing_easier(similarity, fewest):
    passing = [count for count in range(1, 60) if not failed(answered(count, similarity))]
    assert passing == list(range(fewest or 60, 60))


def test_too_few_prompts_fail_with_the_number_that_is_needed():
    verdict = gates.described(applied(answered(4, 0.9)))
    assert verdict["sentence"] == "FAILED: The number of prompts is 4, and should be at least 48."
    assert failed(answered(4, 0.9), max_runaway=None) == ["wwb.samples"]
    assert failed(answered(4, 0.9), max_runaway=1, min_similarity=0.1) == []


def test_a_copy_whose_answers_run_away_fails():
    assert failed(answered(48, 0.8, runaways=5)) == []
    assert failed(answered(48, 0.8, runaways=12)) == ["max_runaway"]
    assert failed(answered(48, 0.8, runaways=5), max_runaway=0.1) == ["max_runaway"]
    longer = answered(48, 0.8, runaways=12) | {"loss": 0.5}  # as a task's replies may be
    assert failed(longer, SFT) == [] and failed(longer, SFT, max_runaway=0.2) == ["max_runaway"]


@pytest.mark.parametrize(
    ("gate", "others", "cause", "mended"),
    [
        ("min_similarity", "wwb: {samples: 0}", "wwb.samples is 0", ""),
        ("max_runaway", "wwb: {samples: 0}", "wwb.samples is 0", ""),
        ("min_exact_match", "data: {source: a.csv}", "objective to sft", TASK),
        ("min_exact_match", "finetune: {objective: sft}", "data.source is self", TASK),
        ("min_task_score", "data: {source: a.csv}", "objective to sft", TASK),
        ("max_runtime_kl", "export: {formats: [gguf]}", "put openvino in", BOTH),
        ("min_gain_kept", "", "absorb to reround", "finetune: {absorb: reround}"),
        ("min_gain_kept", "finetune: {objective: sft, absorb: quantizer}", "in float", TASK),
        ("min_gain_kept", "finetune: {objective: sft, epochs: 0}", "in float", TASK),
        ("min_gain_kept", "finetune: {objective: sft, frozen_share: 1}", "in float", TASK),
    ],
)
def test_a_limit_on_a_score_that_will_not_be_measured_is_refused(gate, others, cause, mended):
    with pytest.raises(UserError, match=f"gates.{gate} is set, but .*{cause}"):
        params.parse(f"gates: {{{gate}: 0}}\n{others}", "f")
    assert getattr(params.parse(f"gates: {{{gate}: 0}}\n{mended}", "f").gates, gate) == 0
    assert getattr(params.parse(f"gates: {{{gate}: null}}\n{others}", "f").gates, gate) is None


@pytest.mark.parametrize(
    "gate", ["min_similarity", "max_runaway", "min_exact_match", "min_task_score", "min_gain_kept"]
)
def test_a_limit_of_the_users_without_its_score_fails(gate):
    metrics = {key: value for key, value in GOOD.items() if key not in ("similarity", "runaway")}
    metrics |= {"float_gain": -0.1, "rounding_cost": 0.01}
    assert failed(metrics) == [] and failed(metrics, **{gate: 0.5}) == [gate]
    assert "is not measured" in gates.described(applied(metrics, **{gate: 0.5}))["sentence"]


def scores(share, count):
    reach = intervals.of_share(share, count)
    return {"task_score": share, "task_score_ci95": reach, "exact_match": share, "loss": 1}


def replied(count, right, commonest, in_float=None, original=0, **kind):
    task = {"count": count, "scorer": "auto", "kinds": "short answers", "are_labels": True}
    task |= {"guessing": commonest / count} | kind
    others = {"original": original, "float": in_float or right}
    others = {name: scores(matches / count, count) for name, matches in others.items()}
    counts = {"loss": 0.5, "replies": task, "test_sequences": count}
    return GOOD | scores(right / count, count) | others | counts


@pytest.mark.parametrize(
    ("count", "right", "commonest", "needed"),
    [(2, 2, 1, 10), (2, 2, 2, 10), (12, 9, 6, 16), (20, 20, 18, 35)],
)
def test_a_score_that_may_be_luck_fails_with_the_rows_that_it_needs(
    count, right, commonest, needed
):
    verdict = gates.described(applied(replied(count, right, commonest), SFT))
    said = f"FAILED: The number of held-out replies is {count}, and should be at least {needed}."
    assert verdict["sentence"] == said and f"{needed} rows or more" in verdict["advice"][0]
    if commonest < count:
        assert (
            failed(replied(needed, needed * right / count, needed * commonest / count), SFT) == []
        )


def test_a_clear_result_on_a_small_task_passes_and_a_single_label_does_not():
    assert failed(replied(26, 21, 7), SFT) == failed(replied(15, 11, 5), SFT) == []
    assert failed(replied(30, 30, 30), SFT) == ["data.test"]
    assert failed(replied(30, 30, 30), SFT, min_exact_match=0.9) == []
    assert failed(replied(30, 30, 30), SFT, min_task_score=0.9) == []
    assert failed(replied(30, 26, 3), SFT, min_exact_match=0.9) == ["min_exact_match"]
    assert failed(replied(30, 3, 3), SFT, min_exact_match=None) == []
    assert failed(replied(2, 2, 1), SFT, min_exact_match=0.9) == ["data.test_samples"]


@pytest.mark.parametrize("count", [2, 5, 10, 11, 14, 20, 26, 40])
def test_tossing_a_coin_between_two_labels_hardly_ever_passes(count):
    chances = [math.comb(count, heads) / 2**count for heads in range(count + 1)]
    passing = sum(
        chances[right] * chances[heads]
        for right, heads in itertools.product(range(count + 1), repeat=2)
        if not failed(replied(count, right, max(heads, count - heads)), SFT)
    )
    assert passing < 0.02


@pytest.mark.parametrize("scale", [1, 10])
def test_fewer_rows_excuse_no_loss_against_the_float_model(scale):
    metrics = replied(20 * scale, 15 * scale, 4 * scale, in_float=20 * scale)
    assert failed(metrics, SFT) == ["min_task_score"]


def test_a_verdict_that_rests_on_the_test_data_needs_ten_sequences():
    few = GOOD | {"test_sequences": 9, "loss": 0.5}
    taught = few | {"kl_to_original": 0.2, "original": {"loss": 0.96, "kl": 0.85}}
    assert failed(few, SFT) == failed(taught, TAUGHT) == ["data.test_samples"]
    assert failed(few | {"test_sequences": 10}, SFT) == []
    assert failed(few) == [] and failed(few, max_worst_kl=None) == ["data.test_samples"]


def test_after_sft_the_export_must_beat_the_original_and_keep_what_was_learnt():
    learnt = FAR | {"loss": 0.6, "float_gain": 0.4, "rounding_cost": 0.04}
    assert failed(learnt, SFT) == []
    assert failed(learnt | {"loss": 0.97}, SFT) == ["max_loss_increase"]
    assert failed(learnt | {"loss": 0.86, "rounding_cost": 0.3}, SFT) == ["min_gain_kept"]
    assert failed(learnt | {"tuning": {"kept_epoch": 0}}, SFT) == ["finetune.epochs"]
    assert failed(GOOD | {"tuning": {"kept_epoch": 0}}, SFT | {"finetune.epochs": 0}) == []


def test_with_a_teacher_the_export_must_be_nearer_to_it_than_the_original():
    taught = FAR | {"kl": 0.8, "kl_to_original": 0.2, "original": {"loss": 0.96, "kl": 0.85}}
    assert failed(taught, TAUGHT) == [] and failed(taught | {"kl": 0.86}, TAUGHT) == ["max_kl"]


@pytest.mark.parametrize(
    ("original", "tuned", "export", "guessing", "kind", "against"),
    [
        (0, 194, 192, 20, {}, []),
        (0, 29, 29, 20, {}, ["guessing"]),
        (0, 180, 180, 180, {}, ["guessing"]),  # It always gives the commonest reply.
        (0, 194, 140, 20, {}, ["the tuned float model"]),
        (120, 122, 122, 1, {"are_labels": False}, ["the original"]),
        (0, 1, 1, 1, {"are_labels": False}, ["guessing", "the original"]),
        (0, 60, 58, 1, {"are_labels": False}, []),
        (120, 122, 118, 30, {"are_labels": False, "kinds": "free text"}, []),
        (120, 90, 90, 30, {"are_labels": False, "kinds": "free text"}, ["the original"]),
        (30, 32, 32, 30, {"are_labels": False, "kinds": "free text"}, ["guessing"]),
    ],
)
def test_the_task_is_held_against_guessing_the_original_and_the_tuned_float_model(
    original, tuned, export, guessing, kind, against
):
    judged = applied(replied(200, export, guessing, tuned, original, **kind), SFT)
    failing = [gate for gate in judged if not gate.holds]
    assert [gate.title for gate in failing] == [f"Task score against {name}" for name in against]
    for gate in failing:
        assert ("To lose less in the rounding" in gate.advice) == (tuned > export)


def test_after_sft_the_rounding_has_the_gates_of_a_copy_against_the_tuned_float_model():
    good = replied(200, 190, 20) | {"similarity": 0.1, "runaway": 0.9}
    rough = good | {"kl": 0.2, "top1": 0.7, "worst_kl": 0.5}
    assert failed(good, SFT) == [] and failed(rough, SFT) == ["max_kl", "max_worst_kl", "min_top1"]
    verdict = gates.described(applied(rough, SFT))
    assert "KL divergence from the tuned float model on german text is 0.5" in verdict["sentence"]
    assert "data.mix to 0.8" in verdict["advice"][0] and "lr" not in verdict["advice"][0]
    assert failed(rough | {"initial": good}, SFT | {"finetune.frozen_share": 0.5}) == []


def test_every_format_is_held_to_the_gates_and_named():
    p = parameters({"export.formats": ["gguf-Q6_K", "gguf-Q2_K"]})
    scores = zip(p.export.entries(), (GOOD, FAR), strict=True)
    judged = {entry.name: gates.apply(p, entry, metrics) for entry, metrics in scores}
    verdict = gates.described(gates.together(judged))
    assert verdict["sentence"].startswith("FAILED: gguf-Q2_K: KL")
    assert "Q6_K" not in verdict["sentence"] and "than gguf-Q2_K in" in verdict["advice"][0]


@pytest.mark.parametrize(
    ("entry", "fits"), [("gguf", False), ("gguf-Q8_0", True), ("gguf-90", True), ("gguf-85", False)]
)
def test_a_size_gates_only_the_formats_that_it_bounds(entry, fits):
    recipe = {"export.formats": [entry], "compress.size_mb": 80}
    assert failed(GOOD, recipe) == ["max_size_mb"] * (not fits)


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
        ({"export.formats": ["gguf-Q8_0"]}, {"max_size_mb": 80}, "in place of gguf-Q8_0"),
        (
            {"export.formats": ["gguf"], "compress.mode": "int8"},
            {"max_size_mb": 80},
            "set compress.size_mb to 80.",
        ),
        ({"compress.size_mb": 80}, {}, "set compress.size_mb to 80"),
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
