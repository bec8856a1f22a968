"""Checks every parameter, and pins the model and data. It always runs, so it imports no torch."""

from itertools import islice

from stages.core import extras, params, paths, pinning, pins, processes, running
from stages.core.embedding import paths as own
from stages.core.embedding import schema, searches, triplets


def main() -> None:
    p = params.load_as(schema.Params)
    if p.wandb.project:
        extras.require("wandb", "wandb.project")
    processes.count(p.finetune.processes, p.runtime, processes.visible_gpus())
    model = pinning.pin_model("model", p.model, p.runtime.trust_remote_code)
    pins.write(paths.MODEL_PIN, model)
    data = [pinning.pin_source("data.source", name) for name in p.data.source]
    for pin in (pin for pin in data if pin.kind == "local"):
        list(islice(triplets.read(pin), 1000))  # A file of the wrong kind fails on its first rows.
    pins.write_all(paths.DATA_PIN, data)

    named = [("evaluate.pairs", p.evaluate.pairs), ("evaluate.triplets", p.evaluate.triplets)]
    if p.evaluate.retrieval:
        found, files = searches.read(p.evaluate.retrieval, p.evaluate.fashioniq_split)
        images = dict.fromkeys(name for search in found for name in search.images())
        named += [("evaluate.retrieval", name) for name in (*files, *images)]
    pins.write_all(own.CASES_PIN, [pinning.pin_file(key, name) for key, name in named if name])


if __name__ == "__main__":
    running.run(main)
