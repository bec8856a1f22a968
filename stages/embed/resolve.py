"""Checks every parameter, pins the model and data, and writes each stage's key.

It always runs, so it imports no torch.
"""

from functools import partial
from itertools import islice

from stages.core import params, paths, running
from stages.core.embedding import retrieval, triplets
from stages.core.embedding.settings import Params
from stages.core.pipeline import checks, pinning, pins, provenance


def main() -> None:
    p = params.load_as(Params)
    if p.wandb.project:
        checks.require_extra("wandb", "wandb.project")
    checks.process_count(p.finetune.processes, p.runtime, checks.visible_gpus())
    provenance.resolve("embed.evaluate", p, partial(_pin_inputs, p))


def _pin_inputs(p: Params) -> None:
    model = pinning.pin_model("model", p.model, p.runtime.trust_remote_code)
    pins.write(paths.MODEL_PIN, model)
    pins.write_all(paths.NOTICES_PIN, pinning.pin_notices(model))
    data = [pinning.pin_source("data.source", name) for name in p.data.source]
    for pin in (pin for pin in data if pin.kind == "local"):
        list(islice(triplets.read(pin), 1000))  # A file of the wrong kind fails on its first rows.
    pins.write_all(paths.DATA_PIN, data)

    named = [("evaluate.pairs", p.evaluate.pairs), ("evaluate.triplets", p.evaluate.triplets)]
    if p.evaluate.retrieval:
        searches, files = retrieval.read(p.evaluate.retrieval, p.evaluate.fashioniq_split)
        images = dict.fromkeys(name for search in searches for name in search.images())
        named += [("evaluate.retrieval", name) for name in (*files, *images)]
    pins.write_all(paths.CASES_PIN, [pinning.pin_file(key, name) for key, name in named if name])


if __name__ == "__main__":
    running.run(main)
