"""Plans one format's grids, and rounds the float model to them. It can resume at any block."""

import torch

from stages.core import params, paths, running
from stages.core.data import examples
from stages.core.model import devices, loading
from stages.core.pipeline import artifacts, gpus, pins, resuming
from stages.core.quant import artifact, compression, inventory, planning, schemes, sensitivity
from stages.core.quant.rotation import fusion

PARAMS = "seed runtime compress.device"
PARTS = "grids"


def main() -> None:
    inputs, entry, p = running.inputs(), running.entry(), params.load()
    device = (devices.CPU if p.compress.device == "cpu" else gpus.placement(p.runtime)).device
    checkpoint = pins.fetch(pins.read(paths.MODEL_PIN))
    source = fusion.source(paths.ADAPTER, paths.ROTATION, device)
    calibration = examples.read(paths.CALIBRATION, "calibration")
    sizes = artifacts.read_record(paths.PREPARED / entry.name / paths.SIZES)
    measured, shared = paths.SENSITIVITY, artifacts.read_manifest(paths.SENSITIVITY)

    changed = source(model := loading.load_mapped(checkpoint))
    matrices = (
        inventory.parse(shared["matrices"]) if shared["enabled"] else schemes.inventory_of(model)
    )
    menu = entry.grids.menu(entry, p, model, matrices, sizes)
    devices.keep_freed_memory()
    with resuming.working_folder(inputs) as work:
        if menu.needs_sensitivity and not shared["enabled"]:
            # `compress.*` needs none, and what the formats share may not depend on their list.
            twin, measured = loading.load_mapped(checkpoint), resuming.reopened(work / "measured")
            matrices = sensitivity.measured_inventory(
                twin, source(twin), calibration, p.seed, measured, device
            )
            del twin
        plan = planning.make(menu, matrices)
        print(planning.summary(plan, menu, matrices))
        method = compression.Method(menu.init, calibration, measured, p.compress, p.seed)
        rounding = resuming.reopened(work / "rounding")
        result = compression.quantize(model, changed, plan.grids, method, device, rounding)
        notes = artifacts.link(result, folder := paths.COMPRESSED / entry.name)
        predicted = {"size_bytes": plan.size_bytes, "kl": plan.kl, "curve": plan.curve}
        notes["device"] = torch.cuda.get_device_name(device) if device.type == "cuda" else "a CPU"
        artifacts.write_manifest(folder, format=artifact.FORMAT, **notes, plan=predicted)
    if experts := notes.get("experts"):
        print(f"{experts['too_few_tokens']} of {experts['total']} experts saw too few tokens")


if __name__ == "__main__":
    running.run(
        main,
        "On a GPU, set compress.device to cpu, which reruns nothing and keeps the finished blocks. "
        "Otherwise lower compress.calibration_samples or data.seqlen.",
    )
