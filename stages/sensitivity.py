"""Measures how much each weight matters, once for every size and scheme. It can resume."""

from stages.core import params, paths, running
from stages.core.data import examples
from stages.core.model import devices, loading, spilling, streaming, tuned_float
from stages.core.pipeline import artifacts, gpus, pins, resuming
from stages.core.quant import footprint, inventory, schemes, sensitivity
from stages.core.quant.rotation import fusion

PARAMS = "seed runtime needs_sensitivity compress.device"


def main() -> None:
    inputs = running.inputs("sensitivity")
    p = params.load()
    needed = p.needs_sensitivity
    on_cpu = p.compress.device == "cpu" or not needed
    device = (devices.CPU if on_cpu else gpus.placement(p.runtime)).device
    model = loading.load_mapped(pins.fetch(pins.read(paths.MODEL_PIN)))
    tuned = tuned_float.to_round(paths.ADAPTER, model, device)
    rotated = fusion.stored_replacements(paths.ROTATION, model, device, tuned)
    matrices = schemes.inventory_of(model)
    floats = (weight for name, weight in model.named_parameters() if name not in matrices)
    notes = {"other_bytes": sum(footprint.exported_bytes(weight.shape, None) for weight in floats)}
    artifacts.clear(paths.SENSITIVITY)
    if not needed:
        artifacts.write_manifest(paths.SENSITIVITY, matrices=inventory.described(matrices), **notes)
        return

    calibration = examples.read(paths.CALIBRATION, "calibration")
    devices.keep_freed_memory()
    with resuming.working_folder(inputs) as work:
        spilling.drop_if_damaged(work)
        loaded = sensitivity.calibration(calibration, work, device)
        sensitivity.measure(
            streaming.stream(model, rotated, blocks_on=device), loaded, p.seed, work, device
        )
        matrices = sensitivity.with_predictions(matrices, model, loaded, work)
        artifacts.write_manifest(work)
        artifacts.link(work, paths.SENSITIVITY)
        artifacts.write_manifest(paths.SENSITIVITY, matrices=inventory.described(matrices), **notes)


if __name__ == "__main__":
    running.run(
        main,
        "On a GPU, set compress.device to cpu, which reruns nothing and keeps the finished blocks. "
        "Otherwise lower compress.calibration_samples or data.seqlen.",
    )
