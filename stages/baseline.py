"""Scores plain rounding to the planned schemes: what the same size gives with no data at all."""

import shutil

from stages.core import params, paths, running
from stages.core.base import artifacts, pins
from stages.core.export import openvino_graph
from stages.core.model import devices, loading
from stages.core.quant import grid, planning
from stages.core.quant.artifact import QuantizedModel
from stages.core.scoring import evaluation

PARAMS = "chat wwb evaluate"


def main() -> None:
    p = params.load()
    artifacts.clear(paths.BASELINE)
    if not (schemes := planning.read_schemes(paths.PLAN_SCHEMES)):
        artifacts.write_manifest(paths.BASELINE, enabled=False)
        return
    model = loading.load_mapped(pins.fetch(pins.read(paths.MODEL_PIN)))
    rounded = {n: grid.round_to_nearest(model.get_parameter(n), s) for n, s in schemes.items()}
    export = paths.BASELINE / "plain_rounding"
    openvino_graph.write(export, paths.ORIGINAL_MODEL, QuantizedModel(rounded))
    artifacts.write_manifest(export)
    del model, rounded
    evaluation.evaluate(paths.BASELINE, export, p.wwb, p.evaluate, devices.CPU, p.chat)
    shutil.rmtree(export)


if __name__ == "__main__":
    running.run(main, "Lower wwb.batch_size, wwb.max_new_tokens or data.seqlen.")
