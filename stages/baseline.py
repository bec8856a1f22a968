"""Scores the predictions of plain rounding: what the same size gives with no data at all."""

import shutil

from stages.core import params, paths, running
from stages.core.evaluation import export_scores
from stages.core.formats.openvino import ir
from stages.core.model import devices, loading, tuned_float
from stages.core.pipeline import artifacts, pins
from stages.core.quant import grid, planning
from stages.core.quant.artifact import QuantizedModel

PARAMS = "evaluate"


def main() -> None:
    p = params.load()
    artifacts.clear(paths.BASELINE)
    if not (schemes := planning.read_schemes(paths.PLAN_SCHEMES)):
        artifacts.write_manifest(paths.BASELINE, enabled=False)
        return
    model = loading.load_mapped(pins.fetch(pins.read(paths.MODEL_PIN)))
    tuned = tuned_float.to_round(paths.ADAPTER, model, devices.CPU.device)
    weights = {**{name: model.get_parameter(name).detach for name in schemes}, **tuned}
    rounded = {name: grid.round_to_nearest(weights[name](), s) for name, s in schemes.items()}
    floats = {name: make() for name, make in tuned.items() if name not in schemes}
    export = paths.BASELINE / "plain_rounding"
    ir.write(export, paths.ORIGINAL_MODEL, QuantizedModel(rounded, floats))
    artifacts.write_manifest(export)
    del model, tuned, weights, rounded, floats
    export_scores.write(paths.BASELINE, export, p.evaluate)
    shutil.rmtree(export)


if __name__ == "__main__":
    running.run(main, "Lower data.seqlen.")
