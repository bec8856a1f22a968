"""What the report says about the plan: each layer's scheme, and what other sizes would give."""

import re
from collections import defaultdict
from statistics import fmean
from typing import Any

import numpy as np

from stages.core.report import charts

_MORE = 1.1


def scheme_grid(labels: dict[str, str]) -> dict[str, Any]:
    """Lays out the weights' labels as `rows`, by kind, with a cell for each of the `blocks`.

    A block's experts of one kind have one scheme, and one cell. The `others` are in no block.
    """
    rows: dict[str, dict[int, str]] = defaultdict(dict)
    others = {}
    for name, label in labels.items():
        if match := re.fullmatch(r".*?\.(\d+)\.(.*)\.weight", name):
            rows[re.sub(r"\.\d+", "", match[2])][int(match[1])] = label
        else:
            others[name] = label
    blocks = sorted({number for cells in rows.values() for number in cells})
    return {"rows": dict(sorted(rows.items())), "blocks": blocks, "others": others}


def ladder_chart(files: dict[str, Any], export: dict[str, Any] | None = None) -> str:
    """Returns a chart of the GGUF files' KL against their size, beside the OpenVINO `export`."""
    is_tuned = "kl_to_float" in next(iter(files.values()))

    def point(scores: dict[str, Any]) -> tuple[float, float]:
        kl = scores["kl_to_float"] if is_tuned else fmean(scores["kl_by_kind"].values())
        return scores["size_mb"], kl

    lines = {"OpenVINO": [point(export)]} if export and is_tuned == ("float" in export) else {}
    title = "KL from the tuned float model" if is_tuned else "Mean KL over the kinds of text"
    lines["GGUF"] = sorted(map(point, files.values()))
    return charts.draw(title, "Size, MB", lines, True, {n: point(s) for n, s in files.items()})


def outlook(plan: dict[str, Any], metrics: dict[str, Any]) -> dict[str, str] | None:
    """Returns the `chart` of the predicted KL against size, and a `sentence` on a larger size.

    The prediction is scaled to agree with this run's export before `finetune`. There is none
    for a plan that had no sensitivities.
    """
    untuned = metrics["initial"]
    size, kl = untuned["size_mb"], untuned.get("kl_to_original", untuned["kl"])
    if not plan.get("kl"):
        return None
    kl, others = untuned.get("kl_to_float", kl), size - plan["size_bytes"] / 1e6
    curve = [
        (count / 1e6 + others, predicted * kl / plan["kl"]) for count, predicted in plan["curve"]
    ]
    larger = min(_MORE * size, curve[-1][0])
    sentence = "No mix of 4 and 8 bits is larger."
    if larger > size * 1.005:
        then = np.interp(larger, [x for x, _ in curve], [y for _, y in curve])
        sentence = (
            f"With compress.size_mb at {larger:.4g}, which is {larger / size - 1:.0%} more, the KL "
            f"divergence that rounding adds is predicted to go from {kl:.4f} to {then:.4f}."
        )
    lines = {"this run": [(size, kl)], "predicted for compress.size_mb": curve}
    chart = charts.draw("KL divergence that rounding adds", "Size, MB", lines, from_zero=True)
    return {"chart": chart, "sentence": sentence}
