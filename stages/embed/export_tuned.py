"""Merges the adapter, and exports the model as OpenVINO IR with 8-bit or 4-bit weights."""

import shutil
from pathlib import Path

from stages.core import params, paths, running
from stages.core.embedding import base_models, embedder, openvino_export, prompt_tokens
from stages.core.embedding.settings import Params
from stages.core.pipeline import artifacts, pins

PARAMS = "export"


def main() -> None:
    p = params.load_as(Params)
    model = base_models.merged(pins.fetch(pins.read(paths.MODEL_PIN)), paths.ADAPTER)
    artifacts.link(paths.PROMPTER, paths.TUNED_MODEL)
    openvino_export.write(
        paths.TUNED_MODEL, model, prompt_tokens.read_prompter(paths.PROMPTER), p.export
    )
    shutil.copyfile(embedder.__file__, paths.TUNED_MODEL / Path(embedder.__file__).name)
    artifacts.write_manifest(paths.TUNED_MODEL, sees=hasattr(model.config, "vision_config"))


if __name__ == "__main__":
    running.run(main)
