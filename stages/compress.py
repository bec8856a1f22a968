"""Fits NNCF's fake quantizers to the float model: the student before tuning."""

from stages.core.base import artifacts, paths, pins
from stages.core.data import examples
from stages.core.model import devices
from stages.core.runner import params, stage


def main() -> None:
    p = params.load()
    rotated = artifacts.read_manifest(paths.ROTATION)["method"] != "none"
    if p.compress.mode == "none" and not rotated:
        artifacts.write_manifest(paths.COMPRESSED, layouts={})
        return

    from stages.core.model import loading
    from stages.core.quant import artifact, compression
    from stages.core.rotation import fusion

    # In fp32: ranges are fitted to the exact weights, whatever dtype the other stages compute in.
    model = loading.load(pins.fetch(pins.read(paths.MODEL_PIN)))
    device = devices.placement(p.runtime).device
    weights = fusion.fuse(model, fusion.read(paths.ROTATION), device) if rotated else {}
    if p.compress.mode == "none":
        artifact.write(paths.COMPRESSED, artifact.Compressed({}, {}, weights, {}))
        return
    calibration = examples.read(paths.TOKENS, "train")
    devices.keep_freed_memory()
    # Working files go inside the output, which DVC clears if the stage is killed and run again.
    paths.COMPRESSED.mkdir(parents=True, exist_ok=True)
    result, report = compression.compress(
        model, calibration, p.compress, p.seed, device, paths.COMPRESSED
    )
    result.weights.update(weights | result.weights)
    for fate, names in report.items():
        print(f"{len(names):4} matrices, such as {names[0]}: {fate}")
    artifact.write(paths.COMPRESSED, result, init=p.compress.init, report=report)


if __name__ == "__main__":
    stage.run(
        main, "Lower compress.calibration_samples or data.seqlen, or set runtime.device to cpu."
    )
