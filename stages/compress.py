"""Fits NNCF's fake quantizers to the float model: the student before tuning."""

import torch

from stages.core import (
    artifacts,
    compressed,
    compression,
    errors,
    examples,
    models,
    params,
    paths,
    pins,
)


def main() -> None:
    p = params.load()
    artifacts.read_manifest(paths.ROTATION)
    # Ranges are fitted to the exact weights, whatever dtype the other stages compute in.
    where = models.Placement(models.placement(p.runtime).device, torch.float32)
    model = models.load(pins.fetch(pins.read(paths.MODEL_PIN)), where)
    calibration = examples.read(paths.TOKENS, "train")
    result, report = compression.compress(model, calibration, p.compress, p.seed)
    for fate, names in report.items():
        print(f"{len(names):4} matrices, such as {names[0]}: {fate}")
    compressed.write(paths.COMPRESSED, result, report=report)


if __name__ == "__main__":
    errors.run(main)
