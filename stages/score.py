"""Scores and times one format's export. One that tuning has not changed has its scores already."""

from typing import Any

from stages.core import params, paths, running
from stages.core.data import examples, served
from stages.core.evaluation import grading, predictions, scorer
from stages.core.formats.format import Export
from stages.core.pipeline import artifacts, gpus
from stages.core.pipeline.settings import Params
from stages.core.quant.rotation import fusion

PARAMS = "runtime wwb run.learns"
PARTS = "reader runtime timer activations"


def main() -> None:
    entry, p = running.entry(), params.load()
    model = served.read(paths.PREFLIGHT, paths.MODEL_PIN)
    export = Export(entry, paths.EXPORTS / entry.name, paths.PREPARED / entry.name, model)
    folder, before = paths.SCORES / entry.name, paths.INITIAL_SCORES / entry.name
    initial = artifacts.read_manifest(before)
    layers = {"untuned": initial.pop("layers")}
    if artifacts.read_manifest(export.folder).get("made_of") == initial.pop("made_of"):
        artifacts.link(before, folder)
        scores, layers = initial, {"tuned": layers["untuned"]}
    else:
        artifacts.clear(folder)
        scores = initial | _scored(export, p)
        for key in ("bits_per_weight", "head_bits"):
            scores["metrics"][key] = initial["metrics"][key]
        layers |= {"tuned": scores.pop("layers")} if "layers" in scores else {}
    artifacts.share(before / paths.DETAILS, folder / paths.INITIAL_DETAILS)
    if (before / paths.REPLIES).exists():
        artifacts.share(before / paths.REPLIES, folder / grading.INITIAL_REPLIES)
    text = examples.read(paths.TOKENS, "test")
    speed = entry.timer.speed(export, p, text) if entry.timer else {"metrics": {}}
    artifacts.write_manifest(
        folder, **scores, initial=initial["metrics"], layers=layers, speed=speed
    )


def _scored(export: Export, p: Params) -> dict[str, Any]:
    on = predictions.benchmark(
        export.served,
        gpus.placement(p.runtime),
        paths.TOKENS,
        paths.KINDS,
        paths.WWB_ENCODER_PIN,
        paths.ORIGINAL_EVALUATION,
        paths.TEACHER_TEST,
        paths.FLOAT_EVALUATION,
    )
    # What a model has learnt since it was rounded is no error of its layers.
    source = None if p.run.learns else fusion.source(paths.ADAPTER, paths.ROTATION, on.where.device)
    folder = paths.SCORES / export.entry.name
    return scorer.of_export(folder, on, export, p, paths.REFERENCES, source)


if __name__ == "__main__":
    running.run(main, "Lower wwb.batch_size, wwb.max_new_tokens or data.seqlen.")
