"""Sentences on how the tuning went, and on what to change."""

from pathlib import Path
from typing import Any

from stages.core.base import curve_files

_ROUGH = 0.5  # of the tokens that suit the model
_NOTICEABLE = 0.01  # of the validation loss


def of_calibration(counts: dict[str, int]) -> str:
    """Returns what the rounding was calibrated on, given the manifest of that."""
    own, mix, suited = counts["own_tokens"], counts["mix_tokens"], counts["suited_tokens"]
    if not suited:
        return ""
    said = f"It was calibrated on {own:,} tokens of data.source and {mix:,} of the built-in mix."
    if own + mix >= _ROUGH * suited:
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


def of_training(validation: Path, recipe: dict[str, Any], teaches_itself: bool) -> list[str]:
    """Returns advice if the steps left the validation loss as it was, or only raised it."""
    rows = curve_files.read(validation)
    first, *later = [row for row in rows if not row.get("rounded")]
    if not later or not first["loss"]:
        return []
    change = min(row["loss"] for row in later) / first["loss"] - 1
    steps = int(later[-1]["step"])
    run = f"{steps} step{'s' * (steps > 1)} at lr {recipe['lr']:g}"
    if change >= _NOTICEABLE:
        return [f"{run} raised the validation loss by {change:.1%}. Lower lr."]
    if change <= -_NOTICEABLE:
        return []
    longer = "Raise lr, finetune.epochs or data.samples."
    calibrate = "After GPTQ, raising compress.calibration_samples gains more."
    advice = calibrate if teaches_itself and recipe["compress.init"] == "gptq" else longer
    return [
        f"{run} changed the validation loss by only {change:+.2%}: the run was too short, or its "
        f"rate too low, to matter. {advice}"
    ]
