"""The verdict: whether the export's scores are within the limits, and what would help if not."""

import math
from dataclasses import dataclass, replace
from typing import Any

from stages.core.evaluation import default_limits, evidence, task_scores
from stages.core.evaluation.default_limits import Limits
from stages.core.formats.format import Format
from stages.core.pipeline.settings import Params
from stages.core.quant.settings import Compress

_RUNTIME_KL = 0.02
_GAIN_KEPT = 0.5  # of the tuned float model's
_CALIBRATE_MORE = "raise compress.calibration_samples"
_TO_LEARN_MORE = "To learn more: raise lr, set finetune.epochs to auto, or add data."
_NONE_KEPT = (
    "No step lowered the validation loss, so this is the untuned model. If that loss rose, lower "
    "lr; if it stood still, raise lr; and check that the replies follow from the prompts."
)
_NO_GAIN = (
    "Tuning in float gained nothing on the test data, so there is no share of a gain to keep. "
    f"{_TO_LEARN_MORE}"
)
_NOT_MEASURED = "This run did not measure the score that gates.{} limits. Set that gate to auto."
_RUNS_OTHERWISE = (
    "The runtime predicts otherwise than the same weights do in torch. Set "
    "evaluate.kv_cache_precision to f16 and evaluate.dynamic_quantization_group_size to 0. If "
    "that mends it, deploy with those settings; if not, the runtime misreads this export."
)
_TO_STRAY_LESS = (
    "This run learns something new, and so moves away from the original. To move less, lower "
    "lr or finetune.epochs; or set the gates on that distance to auto."
)


@dataclass(frozen=True)
class Gate:
    """One limit, and the score that is held against it."""

    name: str  # of its parameter
    title: str
    value: float  # NaN if it was not measured, which no limit lets pass
    limit: float
    form: str  # in which to show both
    advice: str

    @property
    def holds(self) -> bool:
        """Whether the score is within the limit."""
        return bool(self.value <= self.limit if ".max_" in self.name else self.value >= self.limit)

    def cells(self) -> list[str]:
        """Returns its row of `table`."""
        side = "at most" if ".max_" in self.name else "at least"
        value = "not measured" if math.isnan(self.value) else format(self.value, self.form)
        shown = value, f"{side} {self.limit:{self.form}}"
        return [self.title, *shown, self.name, "holds" if self.holds else "FAILS"]


def apply(p: Params, entry: Format, metrics: dict[str, Any]) -> list[Gate]:
    """Returns each gate that is on, for one format's scores."""
    settings = p.gates
    limits = default_limits.of(entry, None if p.run.learns else settings.preset, metrics)
    gates = _of_the_task(p, entry, metrics) + _gates(p, entry, limits, metrics)
    measured = {
        gate.name.removeprefix("gates."): gate.limit for gate in gates if not math.isnan(gate.value)
    }
    must_beat_guessing = settings.min_task_score == "auto" and "min_task_score" in measured
    shortages = evidence.shortages(measured, metrics, not p.run.learns, must_beat_guessing)
    too_thin = [
        Gate(parameter, f"The number of {items}", count, needed, ",d", advice)
        for parameter, items, count, needed, advice in shortages
    ]
    return too_thin + gates


def together(judged: dict[str, list[Gate]]) -> list[Gate]:
    """Returns the gates of all formats. If there are several, each title names its format."""
    if len(judged) == 1:
        return next(iter(judged.values()))
    return [replace(g, title=f"{name}: {g.title}") for name, gates in judged.items() for g in gates]


def _of_the_task(p: Params, entry: Format, metrics: dict[str, Any]) -> list[Gate]:
    """Returns the gates that `gates.min_task_score: auto` stands for."""
    settings, task = p.gates, metrics.get("replies")
    if settings.min_task_score != "auto" or not task or not p.run.trains:
        return []
    is_exact_match = task["scorer"] == "auto" and "free text" not in task["kinds"]
    if is_exact_match and settings.min_exact_match != "auto":  # The user has spoken on this score.
        return []
    hurdles, gates = task_scores.hurdles(metrics), []
    tuned, finer = metrics.get("float", {}).get("task_score", 0), _to_round_finer(p.compress, entry)
    valid = metrics.get("task", {}).get("valid", 1)
    unread = f" Only {valid:.1%} of the replies parse." * (valid < 0.9)
    for title, value, limit, reason in hurdles:
        is_rounding = finer and tuned >= max(hurdle.limit for hurdle in hurdles)
        advice = f"To lose less in the rounding: {finer}." if is_rounding else _TO_LEARN_MORE
        gates.append(
            Gate("gates.min_task_score", title, value, limit, ".1%", f"{reason}{unread} {advice}")
        )
    return gates


def _gates(p: Params, entry: Format, limits: Limits, metrics: dict[str, Any]) -> list[Gate]:
    settings, run, original = p.gates, p.run, metrics["original"]
    finer, shrink = _to_round_finer(p.compress, entry), _to_shrink(p, entry)
    budget = entry.budget_mb(p.compress)
    has_learnt = run.learns and run.trains
    allowed, gain = 0.0 if has_learnt else limits.max_kl, metrics.get("float_gain", 0)
    kept = 1 - metrics["rounding_cost"] / gain if gain > 0 else None
    closer = better = f"To come closer: {finer}." if finer else "To come closer: lower lr."
    if has_learnt and (kept is None or kept >= _GAIN_KEPT or not finer):
        better = _TO_LEARN_MORE
    elif has_learnt:
        better = f"Rounding costs much of what was learnt. To lose less: {finer}. {_TO_LEARN_MORE}"
    # What has learnt in float is rounded like any other model, and the export is a copy of that.
    copies_float = run.learns and "float" in metrics
    is_copy = copies_float or not run.learns
    source = "the tuned float model" if copies_float else "the original"
    against = "the teacher" if run.has_other_teacher else source
    # What it goes on to learn after the rounding is no cost of the rounding.
    rounded = metrics["initial"] if copies_float and run.tunes_rounded else metrics
    tested = metrics if run.has_other_teacher else rounded
    nearer = better if run.has_other_teacher else closer if is_copy else _TO_STRAY_LESS
    nearer_to_original = _TO_STRAY_LESS if run.learns else closer
    worst = max(rounded["kl_by_kind"], key=rounded["kl_by_kind"].get)
    scores = {  # Each has its title, value, form, limit for `auto`, and advice.
        "min_task_score": ("Task score", metrics.get("task_score"), ".1%", None, better),
        "min_exact_match": ("Exact match", metrics.get("exact_match"), ".1%", None, better),
        "max_kl": (
            f"KL divergence from {against}", tested["kl"], ".4f",
            original.get("kl", 0) + allowed if run.has_other_teacher else limits.max_kl, nearer,
        ),
        "max_worst_kl": (
            f"KL divergence from {source} on {worst} text", rounded["worst_kl"], ".4f",
            limits.max_worst_kl, _to_cover(worst, p, entry) + closer if is_copy else _TO_STRAY_LESS,
        ),
        "min_top1": (
            f"Top-1 agreement with {against}", tested["top1"], ".1%", limits.min_top1, nearer,
        ),
        "min_similarity": (
            "Similarity to the original's answers", metrics.get("similarity"), ".3f",
            limits.min_similarity, nearer_to_original,
        ),
        "max_runaway": (
            "Share of answers that run away", metrics.get("runaway"), ".1%",
            limits.max_runaway, nearer_to_original,
        ),
        "max_runtime_kl": (
            "KL divergence that the runtime adds", metrics.get("runtime_kl"), ".4f",
            _RUNTIME_KL, _RUNS_OTHERWISE,
        ),
        "max_size_mb": ("Size, MB", metrics["size_mb"], ",.3f", budget, shrink),
        "max_loss_increase": (
            "Loss over the original's", metrics["loss"] - original["loss"], "+.4f", allowed, better,
        ),
        "min_gain_kept": ("Share of tuning's gain that is kept", kept, ".0%", _GAIN_KEPT, better),
    }  # fmt: skip
    if "runtime" not in entry.parts:
        del scores["max_runtime_kl"]
    suited = {
        "max_kl" if run.needs_teacher else "max_loss_increase",
        "max_runtime_kl",
        "max_size_mb",
    }
    suited |= {"min_gain_kept"} if has_learnt else set()
    if copies_float:
        suited |= (
            {"max_worst_kl"} if run.has_other_teacher else {"max_worst_kl", "max_kl", "min_top1"}
        )
    suited |= set() if run.learns else {"max_worst_kl", "min_top1", "min_similarity", "max_runaway"}
    gates = []
    if has_learnt and not metrics["tuning"]["kept_epoch"]:
        gates.append(Gate("finetune.epochs", "Tuned states that were kept", 0, 1, "d", _NONE_KEPT))
    for key, (title, value, form, automatic, advice) in scores.items():
        if (limit := getattr(settings, key)) == "auto":
            limit = automatic if key in suited and value is not None else None
        if value is None:
            value = math.nan
            advice = _NO_GAIN if key == "min_gain_kept" else _NOT_MEASURED.format(key)
        if limit is not None:
            gates.append(Gate(f"gates.{key}", title, value, limit, form, advice))
    return gates


def described(gates: list[Gate]) -> dict[str, Any]:
    """Returns `passed`, a `sentence` that says so, the `gates` and their `table`, and `advice`."""
    failed = [gate for gate in gates if not gate.holds]
    advice = dict.fromkeys(gate.advice for gate in failed).keys()
    if failed:
        rows = map(Gate.cells, failed)
        sentence = "FAILED: " + "; ".join(f"{r[0]} is {r[1]}, and should be {r[2]}" for r in rows)
    else:
        sentence = "PASSED: " + ("every gate holds" if gates else "no gate is switched on")
    return {
        "passed": not failed,
        "sentence": f"{sentence}.",
        "table": [["Gate", "Value", "Limit", "Parameter", ""], *map(Gate.cells, gates)],
        "gates": [
            {"name": g.name, "title": g.title, "value": None if math.isnan(g.value) else g.value}
            | {"limit": g.limit, "holds": g.holds}
            for g in gates
        ],
        "advice": [text for text in advice if not any(text in other for other in advice - {text})],
    }


def _to_cover(kind: str, p: Params, entry: Format) -> str:
    if kind == "long":
        cache = ", or deploy and score with a finer KV cache" * ("runtime" in entry.parts)
        return f"For long texts, raise data.seqlen{cache}. "
    if _reads_init(entry) and p.compress.init == "rtn":
        return ""
    fix = "add some to data.source" if p.data.mix == "auto" else "set data.mix to auto"
    if p.run.learns and p.data.mix == "auto":  # What is added to the source would be learnt.
        fix = "set data.mix to 0.8"
    return f"The calibration has too little {kind} text: {fix}. "


def _reads_init(entry: Format) -> bool:
    read = (part.parameters.split() for part in entry.parts.values())
    return entry.follows_compress or any("compress.init" in names for names in read)


def _to_round_finer(compress: Compress, entry: Format) -> str:
    if not entry.follows_compress:
        if _reads_init(entry) and compress.init != "gptq":
            return "set compress.init to gptq"
        larger = entry.finer or f"put a larger type or size than {entry.name} in export.formats"
        is_bounded = entry.takes_budget and compress.size_mb
        return f"{'raise compress.size_mb' if is_bounded else larger}; {_CALIBRATE_MORE}"
    if compress.mode == "none":
        return ""
    steps = [_CALIBRATE_MORE if compress.init == "gptq" else "set compress.init to gptq"]
    if compress.mode.startswith("int4"):
        budget = compress.size_mb
        steps.append("raise compress.size_mb" if budget else "allow more bytes in compress.size_mb")
    if compress.embedding_bits == 4:
        steps.append("set compress.embedding_bits to 8")
    return "; ".join(steps)


def _to_shrink(p: Params, entry: Format) -> str:
    is_set = p.gates.is_number("max_size_mb")
    megabytes = p.gates.max_size_mb if is_set else entry.budget_mb(p.compress)
    if not entry.takes_budget:
        return f"To make it smaller: in place of {entry.name}, list one of at most {megabytes} MB."
    is_fine = entry.follows_compress and not p.compress.mode.startswith("int4")
    mode = "compress.mode to int4_asym, " * is_fine
    embeddings = ", and compress.embedding_bits to auto" * entry.follows_compress
    return f"To make it smaller: set {mode}compress.size_mb to {megabytes}{embeddings}."
