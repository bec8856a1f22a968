"""Line charts as SVG, to go inside a page. Equal data gives equal text."""

import io
from pathlib import Path

from stages.core.pipeline import artifacts

Line = list[tuple[float, float]]
_COLOURS = ["#1f5fbf", "#c2571a", "#2b8a57"]  # The last line gets the first.
_MARKED_POINTS = 40
_CHARTED = ("loss", "similarity", "spearman", "accuracy")


def losses(training: Path, validation: Path) -> list[str]:
    """Returns a chart of the training loss, if there was a step, and of each validated score."""
    steps, checks = artifacts.read_curve(training), artifacts.read_curve(validation)
    keys = [k for k in (checks[0] if checks else ()) if k in _CHARTED or k.endswith("recall_at_1")]
    wanted = [
        ("Training loss", steps, "loss"),
        *((f"Validation: {k.replace('_', ' ')}", checks, k) for k in keys),
    ]
    return [draw(title, "Step", _lines(rows, key)) for title, rows, key in wanted if rows]


def _lines(rows: list[dict[str, float]], key: str) -> dict[str, Line]:
    """A run that learns unrounded validates two kinds of state, and each gets its own line."""
    lines: dict[str, Line] = {}
    for row in sorted(rows, key=lambda row: row.get("rounded", 1)):
        name = "rounded" if row.get("rounded", 1) else "float"
        lines.setdefault(name, []).append((row["step"], row[key]))
    return lines


def draw(
    title: str,
    x_label: str,
    lines: dict[str, Line],
    from_zero: bool = False,
    named: dict[str, tuple[float, float]] | None = None,
) -> str:
    """Returns a chart of `lines` as an SVG element, with a label at each `named` point."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(5.2, 2.7), layout="constrained")
    axes = figure.subplots()
    for number, (name, points) in enumerate(lines.items(), 1):
        marker = "o" if len(points) <= _MARKED_POINTS else None
        size = 3 if len(points) > 1 else 7
        colour = _COLOURS[len(lines) - number]
        axes.plot(
            *zip(*points, strict=True), label=name, color=colour, marker=marker, markersize=size
        )
    for name, point in (named or {}).items():
        axes.annotate(name, point, (4, 4), textcoords="offset points", fontsize=8)
    axes.set_title(title, loc="left", fontsize=11)
    axes.set_xlabel(x_label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.spines[["top", "right"]].set_visible(False)
    if from_zero:
        axes.set_ylim(bottom=0)
    if len(lines) > 1:
        axes.legend(frameon=False)
    text = io.StringIO()
    unsigned = dict.fromkeys(["Date", "Creator", "Format", "Type"])
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": title}):
        figure.savefig(text, format="svg", metadata=unsigned)
    return "<svg" + text.getvalue().partition("<svg")[2]
