"""What the report says about the plan: each layer's scheme, and what other sizes would give."""

import re
from collections import defaultdict
from statistics import fmean
from typing import Any

import numpy as np

from stages.core.formats.format import Format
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


def ladder_chart(formats: dict[str, Any]) -> str:
    """Returns a chart of each format's KL against its size, given their metrics."""
    is_tuned = "kl_to_float" in next(iter(formats.values()))
    points = {
        name: (s["size_mb"], s["kl_to_float"] if is_tuned else fmean(s["kl_by_kind"].values()))
        for name, s in formats.items()
    }
    title = "KL from the tuned float model" if is_tuned else "Mean KL over the kinds of text"
    return charts.draw(title, "Size, MB", {"Exports": sorted(points.values())}, True, points)


def outlook(
    plan: dict[str, Any] | None, metrics: dict[str, Any], entry: Format
) -> dict[str, str] | None:
    """Returns the `chart` of the predicted KL against size, and a `sentence` on a larger size.

    The prediction is scaled to agree with this run's export before `finetune`. There is none
    for a plan that had no sensitivities.
    """
    untuned = metrics["initial"]
    size, kl = untuned["size_mb"], untuned.get("kl_to_original", untuned["kl"])
    if not plan or not plan["kl"]:
        return None
    kl, others = untuned.get("kl_to_float", kl), size - plan["size_bytes"] / 1e6
    curve = [
        (count / 1e6 + others, predicted * kl / plan["kl"]) for count, predicted in plan["curve"]
    ]
    larger = min(_MORE * size, curve[-1][0])
    at_size = "With compress.size_mb at {:.4g}" if entry.takes_budget else "At {:.4g} MB"
    sentence = "No mix of this format's grids is larger."
    if larger > size * 1.005:
        then = np.interp(larger, [x for x, _ in curve], [y for _, y in curve])
        sentence = (
            f"{at_size.format(larger)}, which is {larger / size - 1:.0%} more, the KL "
            f"divergence that rounding adds is predicted to go from {kl:.4f} to {then:.4f}."
        )
    lines = {"this run": [(size, kl)], "predicted": curve}
    chart = charts.draw("KL divergence that rounding adds", "Size, MB", lines, from_zero=True)
    return {"chart": chart, "sentence": sentence}
