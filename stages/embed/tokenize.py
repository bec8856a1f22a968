"""Downloads and checks the model, holds some triplets out, and turns all into tokens."""

from stages.core import params, paths, running
from stages.core.embedding import (
    base_models,
    cases,
    openvino_export,
    prompt_tokens,
    splitting,
    triplets,
)
from stages.core.embedding.settings import Params
from stages.core.model import loading, weight_files
from stages.core.pipeline import pins

PARAMS = "data prompts lora.target_modules"


def main() -> None:
    p = params.load_as(Params)
    pin = pins.read(paths.MODEL_PIN)
    checkpoint = pins.fetch(pin)
    pins.copy_notices(pin, paths.NOTICES)
    config = loading.load_config(checkpoint)
    base_models.targets(base_models.skeleton(config), p.lora.target_modules)
    weight_files.require_sound(checkpoint)
    data = p.data
    prompt_tokens.write_prompter(paths.PROMPTER, checkpoint, config, p.prompts)
    sources = pins.read_all(paths.DATA_PIN)
    rows = (row for source in sources for row in triplets.read(source, data.config, data.split))
    parts = splitting.split(rows, data, cases.read(paths.CASES))
    prompter = prompt_tokens.read_prompter(paths.PROMPTER)
    openvino_export.require_exportable(checkpoint, prompter)
    prompt_tokens.write_triplets(paths.TOKENS, prompter, parts, data.seqlen)
    print(", ".join(f"{len(rows):,} triplets for {part}" for part, rows in parts.items()))


if __name__ == "__main__":
    running.run(main)
