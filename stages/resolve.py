"""Checks every parameter, and pins the models and data. It always runs, so it imports no torch."""

from pathlib import Path

from stages.core import errors, params, paths, pinning, pins, readers, wwb_package


def main() -> None:
    p = params.load()
    if p.wwb.engine == "whowhatbench":
        wwb_package.require()

    pins.write(paths.MODEL_PIN, pinning.pin_model("model", p.model))
    reported = _pin_prompts(paths.WWB_PROMPTS_PIN, "wwb.prompts", p.wwb.prompts)[: p.wwb.samples]
    encoder = pinning.pin_model("wwb.similarity_model", p.wwb.similarity_model)
    pins.write(paths.WWB_ENCODER_PIN, encoder)

    if p.data.source == "self":
        training = _pin_prompts(paths.DATA_PIN, "data.prompts", p.data.prompts)
        if shared := readers.shared_prompts(training, reported):
            print(f"warning: {_overlap('data.prompts', shared)}")
    else:
        source = pinning.pin_source("data.source", p.data.source)
        if source.kind == "local":
            next(readers.text_lines(pins.fetch(source)), None)  # A wrong kind of file fails here.
        pins.write(paths.DATA_PIN, source)

    if p.finetune.select_by == "similarity":
        key = "selection.prompts"
        selecting = _pin_prompts(paths.SELECTION_PROMPTS_PIN, key, p.selection.prompts)
        if shared := readers.shared_prompts(selecting[: p.selection.samples], reported):
            raise errors.UserError(_overlap(key, shared))
        encoder = pinning.pin_model("selection.similarity_model", p.selection.similarity_model)
        pins.write(paths.SELECTION_ENCODER_PIN, encoder)
    else:
        pins.write(paths.SELECTION_PROMPTS_PIN, pins.OFF)
        pins.write(paths.SELECTION_ENCODER_PIN, pins.OFF)


def _pin_prompts(destination: Path, key: str, name: str) -> list[str]:
    pin = pinning.pin_file(key, name)
    pins.write(destination, pin)
    return readers.prompts(pins.fetch(pin))


def _overlap(key: str, shared: list[str]) -> str:
    return (
        f"{key} shares {len(shared)} of its prompts with wwb.prompts, such as {shared[0]!r}, "
        "which flatters the reported similarity. Remove them from one of the two files."
    )


if __name__ == "__main__":
    errors.run(main)
