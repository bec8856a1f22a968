"""Traces the float model. Every export is this graph with other weights, and `speed` times it."""

from stages.core import paths, running
from stages.core.data import served
from stages.core.errors import UserError
from stages.core.formats.openvino import genai_check, tracing, writer
from stages.core.pipeline import artifacts, pins
from stages.core.quant.artifact import QuantizedModel

PARAMS = ""


def main() -> None:
    if refusal := (settled := artifacts.read_manifest(paths.PREFLIGHT)).get("no_openvino"):
        raise UserError(refusal)
    folder, checkpoint = paths.ORIGINAL_MODEL, pins.fetch(pins.read(paths.MODEL_PIN))
    tracing.write(folder, checkpoint, settled["generation"], settled["chat_template"])
    in_torch = writer.torch_logits(checkpoint, QuantizedModel())
    traced = artifacts.read_manifest(folder)
    notes = genai_check.check(folder, checkpoint, served.chat(), in_torch)
    artifacts.write_manifest(folder, **traced, **notes)


if __name__ == "__main__":
    running.run(main)
