"""Logs a run to Weights & Biases, which is an optional extra. A fault there stops no stage."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stages.core import paths
from stages.core.errors import first_line
from stages.core.pipeline import artifacts, digests
from stages.core.train.settings import Wandb

Curves = tuple[Path, Path]  # of training and validation
Run = Any
Tracker = tuple[Wandb, dict[str, Any]]  # where to log, and the parameters
_UPLOAD_SECONDS = 120  # at the end of a run; `wandb sync` can send the rest
# By itself it would send the machine's name, the folder, the command and the git remote.
_PRIVATE: dict[str, Any] = {
    "host": "-",
    "disable_git": True,
    "disable_code": True,
    "x_disable_meta": True,
}


@contextmanager
def training(tracker: Tracker | None, curves: Curves) -> Iterator[Run | None]:
    """Leaves a note by which `conclude` finds this run from its curves."""
    with _opened(tracker, None) as run:
        yield run
        if run:
            _note(curves).write_text(run.id)


def log(run: Run, curve: str, step: int, values: dict[str, float]) -> None:
    """Adds a row of a curve to the run."""
    run.log({"step": step} | {f"{curve}/{key}": value for key, value in values.items()})


def conclude(tracker: Tracker, curves: Curves, scores: dict[str, Any]) -> None:
    """Adds the scores to the run that made these curves, or to a new one that gets them too."""
    earlier = _note(curves).read_text() if _note(curves).exists() else None
    with _opened(tracker, earlier) as run:
        if not run:
            return
        for curve, file in () if earlier else zip(("train", "validation"), curves, strict=True):
            for row in artifacts.read_curve(file):
                log(run, curve, int(row.pop("step")), row)
        run.summary.update(paths.shareable(scores))


def _note(curves: Curves) -> Path:
    return paths.workspace() / "logs/wandb" / f"{''.join(digests.of(f)[:8] for f in curves)}.id"


@contextmanager
def _opened(tracker: Tracker | None, earlier: str | None) -> Iterator[Run | None]:
    settings, config = tracker or (Wandb(), {})
    if not settings.project:
        yield None
        return
    os.environ["WANDB_ERROR_REPORTING"] = "false"
    import wandb

    folder = paths.workspace().resolve() / "logs"  # Its service may have another working directory.
    folder.mkdir(parents=True, exist_ok=True)
    try:
        run = wandb.init(
            project=settings.project,
            entity=settings.entity,
            mode="offline" if settings.offline else None,
            name=None if earlier else os.environ.get("DVC_EXP_NAME"),
            id=earlier,
            resume="allow" if earlier and not settings.offline else None,
            config=None if earlier else paths.shareable(config),
            dir=folder,
            settings=wandb.Settings(
                console="off",
                quiet=True,
                login_timeout=1,
                finish_timeout=_UPLOAD_SECONDS,
                **_PRIVATE,
            ),
        )
    except wandb.Error as error:
        print(
            f"warning: nothing is logged to Weights & Biases ({first_line(error)}). "
            "Run `wandb login`, or set wandb.offline to true."
        )
        run = None
    if run is None:
        yield None
        return
    with run:
        run.define_metric("*", step_metric="step")
        yield run
