"""Sentences on how the tuning went, and on what to change."""

from statistics import fmean
from typing import Any

_ROUGH = 0.5  # of the tokens that suit the model
_NOTICEABLE = 0.01  # of the validation loss


def of_calibration(counts: dict[str, int], rounding: dict[str, Any]) -> str:
    """Returns what the rounding was calibrated on, if on anything, given the manifest of that."""
    source, mix, suited = counts["own_tokens"], counts["mix_tokens"], counts["suited_tokens"]
    if not rounding["calibrated"]:
        return ""
    said = f"It was calibrated on {source:,} tokens of data.source and {mix:,} of the built-in mix."
    if source + mix >= _ROUGH * suited:
        return said
    return (
        f"This result is rough. {said} With data.mix and compress.calibration_samples at auto it "
        f"gets {suited:,}, and comes closer to the original."
    )


def of_rounding(metrics: dict[str, Any], aim: str) -> list[str]:
    """Returns what was gained in float and what rounding cost, if the model was rounded again."""
    if "float" not in metrics:
        return []
    gain = metrics["float_gain"]
    return [
        f"In float, tuning {'lowered' if gain >= 0 else 'raised'} the {aim} by {abs(gain):.4f}. "
        f"The export's differs from that by {metrics['rounding_cost']:+.4f}, and its KL divergence "
        f"from the tuned float model is {metrics['kl_to_float']:.4f}."
    ]


def learnt_kinds(replies: set[str], nearest: str) -> set[str]:
    """Returns the kinds of built-in text that are the user's own, given those of the `replies`.

    `nearest` is the kind with the most similar tokens, which says nothing of labels.
    """
    like = {"tool calls": {"tools"}, "JSON": {"json"}, "free text": {"chat", nearest}}
    return {kind for name in replies for kind in like.get(name, ())} if replies else {nearest}


def of_forgetting(moved: dict[str, float], learnt: set[str]) -> str:
    """Takes the tuned float model's KL from the original on each kind of text."""
    others = {kind: kl for kind, kl in moved.items() if kind not in learnt}
    worst = max(others, key=others.__getitem__)
    return (
        f"On kinds of text unlike your data, tuning alone moved the model from the original by a "
        f"KL of {fmean(others.values()):.3f}, and most on {worst} text, by {others[worst]:.3f}. If "
        "you need such text, lower lr, or add some to data.source."
    )


def of_training(tuning: dict[str, Any], recipe: dict[str, Any], teaches_itself: bool) -> list[str]:
    """Returns a line if tuning kept no state or changed little, with what would help."""
    if not tuning.get("loss_before") or "loss_after" not in tuning:
        return []
    change, steps = tuning["loss_after"] / tuning["loss_before"] - 1, tuning["steps"]
    if change <= -_NOTICEABLE and tuning["kept_epoch"]:
        return []
    advice = "Raise lr, finetune.epochs or data.samples."
    if change >= _NOTICEABLE:
        advice = "Lower lr."
    elif teaches_itself and recipe.get("compress.init", "gptq") == "gptq":
        advice = "After GPTQ, raising compress.calibration_samples or the size gains more."
    outcome = "the run was too short, or its rate too low, to matter"
    return [
        f"{steps} step{'s' * (steps > 1)} at lr {recipe['lr']:g} changed the validation loss by "
        f"{change:+.2%}: {outcome if tuning['kept_epoch'] else 'no tuned state was kept'}. {advice}"
    ]
