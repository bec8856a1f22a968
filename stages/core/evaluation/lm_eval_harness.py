"""Everything that is asked of lm-evaluation-harness, which is an optional extra."""

import contextlib
import difflib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stages.core.errors import UserError, first_line
from stages.core.evaluation.settings import LmEval
from stages.core.pipeline import pins


def folder(pin: pins.Pin) -> Path | None:
    """Returns the folder of the user's own task files, if there is one."""
    return None if pin == pins.OFF else pins.fetch(pin).resolve()


def manager(names: tuple[str, ...], task_folder: Path | None) -> Any:
    """Returns the harness's index of tasks, once it is seen to have these."""
    from lm_eval.tasks import TaskManager

    index = TaskManager(include_path=task_folder, include_defaults=False)
    if not set(names) <= set(index.all_tasks):  # Listing the harness's own takes seconds.
        index = TaskManager(include_path=task_folder)
    for name in names:
        if name not in index.all_tasks:
            near = difflib.get_close_matches(name, index.all_tasks, n=1)
            guess = f"Did you mean {near[0]}? " if near else ""
            raise UserError(
                f"lm_eval.tasks: there is no task {name}. {guess}"
                "One of your own needs a valid YAML file in lm_eval.folder."
            )
    return index


def load(names: tuple[str, ...], task_folder: Path | None) -> Any:
    """Returns the index of tasks, once these have loaded with their data and are seen to run."""
    index = manager(names, task_folder)
    try:
        with contextlib.chdir(task_folder or "."):
            tasks = index.load(list(names))["tasks"]
    except Exception as error:  # A task's file can make the harness raise anything.
        raise UserError(
            f"lm_eval.tasks cannot be loaded ({type(error).__name__}: {first_line(error)}). "
            "Install any package that they lack, and check their files, and the connection if "
            "their data is on the hub. Tasks that run code, such as humaneval, cannot be used."
        ) from error
    if unsafe := [name for name, task in tasks.items() if getattr(task, "UNSAFE_CODE", False)]:
        raise UserError(
            f"lm_eval.tasks: {unsafe[0]} runs code that the model writes, which this pipeline does "
            "not allow. Remove it, and run it on the export in a sandbox."
        )
    return index


def score(
    model: Any,
    logits: Callable[[Any], Any],
    tokenizer: Any,
    settings: LmEval,
    task_folder: Path | None,
) -> dict[str, Any]:
    """Returns each task's metrics. A relative path in a task's file starts from `task_folder`.

    `model` generates, and `logits` takes sequences that are padded on the right.
    """
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM

    class Exported(HFLM):  # type: ignore[misc]
        def _model_call(self, inps: Any, *_: Any, **__: Any) -> Any:
            return logits(inps)

    model.generation_config.stop_strings = None  # A task has its own.
    index = load(settings.tasks, task_folder)
    with contextlib.chdir(task_folder or "."):
        evaluated = simple_evaluate(
            Exported(model, backend="causal", tokenizer=tokenizer, batch_size=settings.batch_size),
            tasks=list(settings.tasks),
            task_manager=index,
            num_fewshot=settings.num_fewshot,
            limit=settings.limit,
            apply_chat_template=settings.chat and bool(tokenizer.chat_template),
            log_samples=False,
        )
    return {task: _numbers(row) for task, row in evaluated["results"].items()}


def _numbers(row: dict[str, Any]) -> dict[str, float]:
    """The harness's keys are `metric,filter`."""
    return {
        key.removesuffix(",none").replace(",", "_"): round(float(value), 6)
        for key, value in row.items()
        if "," in key and not isinstance(value, str) and math.isfinite(value)
    }
