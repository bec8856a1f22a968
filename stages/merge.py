"""Makes a float checkpoint of a PEFT adapter, or of a model or a teacher in FP8 or MXFP4."""

from stages.core import params, paths, running
from stages.core.pipeline import artifacts, pins
from stages.core.pipeline.settings import Params

PARAMS = ""


def main() -> None:
    model, teacher = pins.read(paths.MODEL_PIN), pins.read(paths.TEACHER_PIN)
    artifacts.clear(paths.MERGED)
    if model.base:
        from stages.core.model import merging

        merging.write(paths.MERGED, pins.fetch_adapter(model), model.base)
        print(f"merged {model.name} into {model.base.name}")
    if quantized := [pin for pin in dict.fromkeys([model, teacher]) if pin.float_copy]:
        from stages.core.model import dequantizing

        # `preflight` would refuse the family only after a download of hours.
        for entry in params.load_all(Params).export.entries():
            entry.limits.require_family(entry, pins.fetch_config(pins.as_stored(model)))
        for pin in quantized:
            dequantizing.fetch(pins.fetch(pin), pins.as_stored(pin))
            print(f"wrote {pin.name} in float to {pins.fetch(pin)}")
    artifacts.write_manifest(paths.MERGED, enabled=bool(model.base or quantized))


if __name__ == "__main__":
    running.run(main, "Merging holds the whole model in fp32, so use a machine with more.")
