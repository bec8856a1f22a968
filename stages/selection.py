"""Records the references by which `select_by: similarity` chooses, or a marker when it is off."""

from dataclasses import asdict

from stages.core import params, paths, running
from stages.core.data.readers import prompt_files
from stages.core.evaluation import answers
from stages.core.pipeline import artifacts, pins

PARAMS = "runtime selection.samples selection.max_new_tokens selection.batch_size"


def main() -> None:
    p = params.load()
    source = pins.read(paths.SELECTION_PROMPTS_PIN)
    if source == pins.OFF:
        artifacts.write_manifest(paths.SELECTION, enabled=False)
        return

    from stages.core.data import served
    from stages.core.model import generation, original_model
    from stages.core.pipeline import gpus

    checkpoint = pins.fetch(pins.read(paths.MODEL_PIN))
    prompts = prompt_files.read(pins.fetch(source), p.selection.samples)
    tokenizer = served.tokenizer()
    given = generation.answer(
        original_model.load(checkpoint, gpus.placement(p.runtime)),
        tokenizer,
        prompts,
        p.selection.max_new_tokens,
        p.selection.batch_size,
    )
    answers.write(paths.SELECTION / answers.FILE, answers.Answers(prompts, given))
    # Tuning takes its settings from here, so they retrain only while selection is on.
    artifacts.write_manifest(
        paths.SELECTION,
        enabled=True,
        max_new_tokens=p.selection.max_new_tokens,
        encoder=asdict(pins.read(paths.SELECTION_ENCODER_PIN)),
    )


if __name__ == "__main__":
    running.run(main, "Lower selection.batch_size or selection.max_new_tokens.")
