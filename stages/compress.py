"""Quantizes the float model, one block at a time. After an interruption it goes on where it was."""

from stages.core import params, paths, running
from stages.core.data import examples
from stages.core.model import devices, loading, tuned_float
from stages.core.pipeline import artifacts, gpus, pins, resuming
from stages.core.quant import artifact, compression, planning
from stages.core.quant.rotation import fusion

PARAMS = "seed runtime compress"


def main() -> None:
    inputs = running.inputs("compress")
    p = params.load()
    device = (devices.CPU if p.compress.device == "cpu" else gpus.placement(p.runtime)).device
    model = loading.load_mapped(pins.fetch(pins.read(paths.MODEL_PIN)))
    tuned = tuned_float.to_round(paths.ADAPTER, model, device)
    rotated = fusion.stored_replacements(paths.ROTATION, model, device, tuned)
    calibration = examples.read(paths.CALIBRATION, "calibration")
    planned, measured = planning.read_schemes(paths.PLAN_SCHEMES), paths.SENSITIVITY
    artifacts.read_manifest(measured)
    devices.keep_freed_memory()
    with resuming.working_folder(inputs) as work:
        result = compression.quantize(
            model, rotated, calibration, p.compress, p.seed, device, work, planned, measured
        )
        notes = artifacts.link(result, paths.COMPRESSED)
        artifacts.write_manifest(paths.COMPRESSED, format=artifact.FORMAT, **notes)
    for outcome, names in notes["report"].items():
        print(f"{len(names):4} matrices, such as {names[0]}: {outcome}")
    if experts := notes.get("experts"):
        print(f"{experts['too_few_tokens']} of {experts['total']} experts saw too few tokens")


if __name__ == "__main__":
    running.run(
        main,
        "On a GPU, set compress.device to cpu, which reruns nothing and keeps the finished blocks. "
        "Otherwise lower compress.calibration_samples or data.seqlen.",
    )
