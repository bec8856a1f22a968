"""Measures how much each weight matters, once for every format and size. It can resume."""

from stages.core import params, paths, running
from stages.core.pipeline import artifacts, pins, resuming

PARAMS = "seed runtime compress.needs_sensitivity compress.device"


def main() -> None:
    inputs, p = running.inputs(), params.load()
    artifacts.clear(paths.SENSITIVITY)
    if not p.compress.needs_sensitivity:
        artifacts.write_manifest(paths.SENSITIVITY, enabled=False)
        return
    from stages.core.data import examples
    from stages.core.model import devices, loading
    from stages.core.pipeline import gpus
    from stages.core.quant import inventory, sensitivity
    from stages.core.quant.rotation import fusion

    device = (devices.CPU if p.compress.device == "cpu" else gpus.placement(p.runtime)).device
    model = loading.load_mapped(pins.fetch(pins.read(paths.MODEL_PIN)))
    changed = fusion.source(paths.ADAPTER, paths.ROTATION, device)(model)
    calibration = examples.read(paths.CALIBRATION, "calibration")
    devices.keep_freed_memory()
    with resuming.working_folder(inputs) as work:
        matrices = sensitivity.measured_inventory(model, changed, calibration, p.seed, work, device)
        artifacts.write_manifest(work)
        artifacts.link(work, paths.SENSITIVITY)
        described = inventory.described(matrices)
        artifacts.write_manifest(paths.SENSITIVITY, enabled=True, matrices=described)


if __name__ == "__main__":
    running.run(
        main,
        "On a GPU, set compress.device to cpu, which reruns nothing and keeps the finished blocks. "
        "Otherwise lower compress.calibration_samples or data.seqlen.",
    )
