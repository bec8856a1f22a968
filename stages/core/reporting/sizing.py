"""What the report says about the plan: each layer's scheme, and what other sizes would give."""

import re
from collections import defaultdict
from typing import Any

import numpy as np

from stages.core.reporting import charts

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


def outlook(plan: dict[str, Any], metrics: dict[str, Any]) -> dict[str, str] | None:
    """Returns the `chart` of the predicted KL against size, and a `sentence` on a larger size.

    The prediction is scaled to agree with this run's untuned export. There is none for a plan that
    had no sensitivities.
    """
    untuned = metrics["initial"]
    size, kl = untuned["size_mb"], untuned.get("kl_to_original", untuned["kl"])
    if not plan.get("kl"):
        return None
    curve = [(count / 1e6, predicted * kl / plan["kl"]) for count, predicted in plan["curve"]]
    larger = min(_MORE * size, curve[-1][0])
    sentence = "No mix of 4 and 8 bits is larger."
    if larger > size * 1.005:
        then = np.interp(larger, [x for x, _ in curve], [y for _, y in curve])
        sentence = (
            f"With compress.size_mb at {larger:.4g}, which is {larger / size - 1:.0%} more, the KL "
            f"divergence before tuning is predicted to go from {kl:.4f} to {then:.4f}."
        )
    lines = {"this run, before tuning": [(size, kl)], "predicted for compress.size_mb": curve}
    chart = charts.draw("KL divergence from the original", "Size, MB", lines, from_zero=True)
    return {"chart": chart, "sentence": sentence}
