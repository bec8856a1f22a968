"""Downloads and checks the model, holds some triplets out, and turns all into tokens."""

from stages.core import models, params, paths, pins, running
from stages.core.embedding import bases, prompting, schema, triplets
from stages.core.embedding import paths as own


def main() -> None:
    p = params.load_as(schema.Params)
    pin = pins.read(paths.MODEL_PIN)
    checkpoint = pins.fetch(pin)
    pins.notices(pin)  # The model card needs them, perhaps offline.
    config = models.load_config(checkpoint)
    bases.targets(bases.skeleton(config), p.lora.target_modules)
    data = p.data
    prompting.write_prompter(own.PROMPTER, checkpoint, config, p.prompts, data.seqlen)
    sources = pins.read_all(paths.DATA_PIN)
    parts = triplets.split(
        (row for one in sources for row in triplets.read(one, data.config, data.split)), data
    )
    prompting.write_triplets(paths.TOKENS, prompting.read_prompter(own.PROMPTER), parts)
    print(", ".join(f"{len(rows):,} triplets for {part}" for part, rows in parts.items()))


if __name__ == "__main__":
    running.run(main)
