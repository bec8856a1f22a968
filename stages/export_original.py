"""Traces the float model. Every export is this graph with other weights, and `speed` times it."""

from stages.core import params, paths, running
from stages.core.base import artifacts, pins
from stages.core.export import genai_check, openvino_trace, verification
from stages.core.quant.artifact import QuantizedModel

PARAMS = "chat"


def main() -> None:
    p = params.load()
    served = artifacts.read_manifest(paths.PREFLIGHT)
    folder, checkpoint = paths.ORIGINAL_MODEL, pins.fetch(pins.read(paths.MODEL_PIN))
    openvino_trace.write(folder, checkpoint, served["generation"], served["chat_template"])
    in_torch = verification.torch_logits(checkpoint, QuantizedModel())
    traced = artifacts.read_manifest(folder)
    notes = genai_check.check(folder, checkpoint, p.chat, in_torch)
    sizes = openvino_trace.count_bytes(folder, traced)
    artifacts.write_manifest(folder, **traced, **notes, sizes=sizes)


if __name__ == "__main__":
    running.run(main)
