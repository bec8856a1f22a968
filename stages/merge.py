"""Merges a PEFT adapter into its base model, if `model` is one, or writes a marker."""

from stages.core import paths, running
from stages.core.pipeline import artifacts, pins

PARAMS = ""


def main() -> None:
    model = pins.read(paths.MODEL_PIN)
    artifacts.clear(paths.MERGED)
    if model.base:
        from stages.core.model import merging

        merging.write(paths.MERGED, pins.fetch_adapter(model), model.base)
        print(f"merged {model.name} into {model.base.name}")
    artifacts.write_manifest(paths.MERGED, enabled=bool(model.base))


if __name__ == "__main__":
    running.run(main, "Merging holds the whole model in fp32, so use a machine with more.")
