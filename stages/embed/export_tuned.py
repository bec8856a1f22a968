"""Merges the adapter, and exports the model as OpenVINO IR with 8-bit or 4-bit weights."""

import shutil
from pathlib import Path

from stages.core import artifacts, params, paths, pins, running
from stages.core.embedding import bases, converting, embedder, prompting, schema
from stages.core.embedding import paths as own


def main() -> None:
    p = params.load_as(schema.Params)
    model = bases.merged(pins.fetch(pins.read(paths.MODEL_PIN)), own.ADAPTER)
    artifacts.link(own.PROMPTER, paths.TUNED_MODEL)
    converting.write(paths.TUNED_MODEL, model, prompting.read_prompter(own.PROMPTER), p.export)
    shutil.copyfile(embedder.__file__, paths.TUNED_MODEL / Path(embedder.__file__).name)
    artifacts.write_manifest(paths.TUNED_MODEL, sees=hasattr(model.config, "vision_config"))


if __name__ == "__main__":
    running.run(main)
