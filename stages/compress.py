"""Fits NNCF's fake quantizers to the float model: the student before tuning."""

from stages.core import allocator, artifacts, examples, params, paths, pins, running


def main() -> None:
    p = params.load()
    rotated = artifacts.read_manifest(paths.ROTATION)["method"] != "none"
    if p.compress.mode == "none" and not rotated:
        artifacts.write_manifest(paths.COMPRESSED, layouts={})
        return

    from stages.core import compressed, compression, models, rotations

    # In fp32: ranges are fitted to the exact weights, whatever dtype the other stages compute in.
    model = models.load(pins.fetch(pins.read(paths.MODEL_PIN)))
    device = models.placement(p.runtime).device
    weights = rotations.merge(model, rotations.read(paths.ROTATION), device) if rotated else {}
    if p.compress.mode == "none":
        compressed.write(paths.COMPRESSED, compressed.Compressed({}, {}, weights, {}))
        return
    calibration = examples.read(paths.TOKENS, "train")
    allocator.keep_freed_memory()
    # Working files go inside the output, which DVC clears if the stage is killed and run again.
    paths.COMPRESSED.mkdir(parents=True, exist_ok=True)
    result, report = compression.compress(
        model, calibration, p.compress, p.seed, device, paths.COMPRESSED
    )
    result.weights.update(weights | result.weights)
    for fate, names in report.items():
        print(f"{len(names):4} matrices, such as {names[0]}: {fate}")
    compressed.write(paths.COMPRESSED, result, init=p.compress.init, report=report)


if __name__ == "__main__":
    running.run(
        main, "Lower compress.calibration_samples or data.seqlen, or set runtime.device to cpu."
    )
