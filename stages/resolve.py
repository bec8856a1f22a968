"""Checks every parameter, pins the models and data, and writes each stage's key.

It always runs, so it imports no torch.
"""

import shutil
from functools import partial
from itertools import islice
from pathlib import Path

from stages.core import errors, params, paths, running
from stages.core.data.readers import prompt_files, sources
from stages.core.data.settings import Data, Source, source_of_test
from stages.core.evaluation import grading, lm_eval_harness, wwb_package
from stages.core.evaluation.settings import LmEval
from stages.core.pipeline import checks, pinning, pins, provenance
from stages.core.pipeline.settings import Params


def main() -> None:
    p = params.load()
    if p.wwb.engine == "whowhatbench":
        wwb_package.require()
    if p.wandb.project:
        checks.require_extra("wandb", "wandb.project")
    for entry in p.export.entries():
        if entry.package:
            checks.require_extra(entry.package.replace("-", "_"), f"{entry.name} in export.formats")
    count = checks.process_count(p.finetune.processes, p.runtime, checks.visible_gpus())
    checks.require_even_split("finetune.batch_size", p.finetune.batch_size, count)
    if p.rotate.method == "learned":
        checks.require_even_split("rotate.batch_size", p.rotate.batch_size, count)
    provenance.resolve("evaluate", p, partial(_pin_inputs, p))
    _remove_unlisted(p.export.formats)
    print(p.run.described())


def _pin_inputs(p: Params) -> None:
    _pin_tasks(p.lm_eval)
    model = pinning.pin_with_base("model", p.model, p.runtime.trust_remote_code)
    model = teacher = pins.with_float_copy(model, "model")
    if p.teacher.model and p.run.has_other_teacher:
        teacher = pinning.pin_model("teacher.model", p.teacher.model, model.remote_code)
        teacher = pins.with_float_copy(teacher, "teacher")
        if teacher.version == model.version:
            raise errors.UserError(
                "teacher.model has the same files as `model`. Leave it empty to distil from the "
                "original, unquantized model."
            )
    pins.write(paths.MODEL_PIN, model)
    pins.write_all(paths.NOTICES_PIN, pinning.pin_notices(model))
    pins.write(paths.TEACHER_PIN, teacher)
    reported = _pin_prompts(paths.WWB_PROMPTS_PIN, "wwb.prompts", p.wwb.prompts)[: p.wwb.samples]
    encoder = pins.OFF
    if p.wwb.samples or not p.run.needs_teacher:  # It also judges replies in free text.
        encoder = pinning.pin_model("wwb.similarity_model", p.wwb.similarity_model)
    pins.write(paths.WWB_ENCODER_PIN, encoder)

    _pin_data(p.data, p.keeps_documents)
    scorer = pins.OFF
    if p.task.scorer != "auto":
        scorer = pinning.pin_file("task.scorer", p.task.scorer.rpartition(":")[0])
        grading.load_scorer(p.task.scorer)  # A fault in it shows now.
    pins.write(paths.SCORER_PIN, scorer)

    if p.finetune.select_by == "similarity":
        key = "selection.prompts"
        selecting = _pin_prompts(paths.SELECTION_PROMPTS_PIN, key, p.selection.prompts)
        if shared := prompt_files.shared_prompts(selecting[: p.selection.samples], reported):
            raise errors.UserError(
                f"{key} shares {len(shared)} of its prompts with wwb.prompts, such as "
                f"{shared[0]!r}, which flatters the similarity. Remove them from one of the files."
            )
        encoder = pinning.pin_model("selection.similarity_model", p.selection.similarity_model)
        pins.write(paths.SELECTION_ENCODER_PIN, encoder)
    else:
        pins.write(paths.SELECTION_PROMPTS_PIN, pins.OFF)
        pins.write(paths.SELECTION_ENCODER_PIN, pins.OFF)


def _remove_unlisted(entries: tuple[str, ...]) -> None:
    """`evaluate` depends on these whole folders, which must be the same in a clone.

    DVC's cache keeps what a dropped entry had, for when it is put back.
    """
    for parent in (paths.TUNED, paths.EXPORTS, paths.SCORES, paths.LM_EVAL):
        for folder in list(parent.glob("*/")):
            if folder.name not in entries:
                shutil.rmtree(folder)


def _pin_tasks(settings: LmEval) -> None:
    pin = pins.OFF
    if settings.tasks:
        checks.require_extra("lm_eval", "lm_eval.tasks")
        if settings.folder:
            pin = pinning.pin_folder("lm_eval.folder", settings.folder)
        lm_eval_harness.manager(settings.tasks, lm_eval_harness.folder(pin))
    pins.write(paths.LM_EVAL_PIN, pin)


def _pin_data(data: Data, documents: bool) -> None:
    def checked(key: str, source: Source, pin: pins.Pin) -> pins.Pin:
        # A file of the wrong kind fails on its first rows.
        if pin.kind == "local" and not list(islice(sources.read(pin, source, documents), 1000)):
            raise errors.UserError(f"{key}: {source.source} is empty. Name one that holds data.")
        return pin

    pinned = [
        pinning.pin_file("data.prompts", data.prompts)
        if entry.source == "self"
        else checked("data.source", entry, pinning.pin_source("data.source", entry.source))
        for entry in data.sources()
    ]
    pins.write_all(paths.DATA_PIN, pinned)
    test = pins.OFF
    if data.test:
        pin = pinning.pin_folder if paths.locate(data.test).is_dir() else pinning.pin_file
        entry = source_of_test(data.test, data.sources())
        test = checked("data.test", entry, pin("data.test", data.test))
    pins.write(paths.TEST_PIN, test)


def _pin_prompts(destination: Path, key: str, name: str) -> list[str]:
    pin = pinning.pin_file(key, name)
    pins.write(destination, pin)
    return prompt_files.read(pins.fetch(pin))


if __name__ == "__main__":
    running.run(main)
