"""Measures the error of each block of the untuned and the tuned student, for the report.

It also lists each weight's scheme, and what is not in 4 bits.
"""

from stages.core import paths, running
from stages.core.data import batches, examples
from stages.core.evaluation import layer_error
from stages.core.model import devices, loading, streaming
from stages.core.pipeline import artifacts, pins
from stages.core.quant import footprint, migration
from stages.core.quant.rotation import fusion

PARAMS = ""
_SEQUENCES, _TOKENS = 4, 256


def main() -> None:
    checkpoint = pins.fetch(pins.read(paths.MODEL_PIN))
    test = examples.read(paths.TOKENS, "test")
    chosen = batches.in_order(test, range(min(_SEQUENCES, len(test))), 1, devices.CPU.device)
    sequences = [batch.tokens[:, :_TOKENS] for batch in chosen]
    rotated = artifacts.read_manifest(paths.ROTATION)["method"] != "none"
    r1 = fusion.read(paths.ROTATION)[fusion.R1] if rotated else None
    expected = layer_error.trace(streaming.stream(loading.load_mapped(checkpoint)), sequences, r1)
    found = {}
    states = {"untuned": None, "tuned": paths.TUNED}
    if not artifacts.read_manifest(paths.TUNED)["epoch"]:
        del states["untuned"]
    for name, tuned in states.items():
        kept = migration.read(checkpoint, paths.COMPRESSED, tuned)
        student = streaming.stream(loading.load_mapped(checkpoint), kept.replacements())
        found[name] = layer_error.errors(student, sequences, expected)
        del student
    model = loading.load_mapped(checkpoint)
    loading.untie_if_named(model, kept.tensors)
    artifacts.write_manifest(
        paths.LAYERS,
        **found,
        above_four_bits=footprint.above_four_bits(model, kept.schemes()),
        schemes={n: t.scheme.label(t.shape[-1]) for n, t in kept.tensors.items()},
        experts=artifacts.read_manifest(paths.COMPRESSED).get("experts"),
    )


if __name__ == "__main__":
    running.run(main)
