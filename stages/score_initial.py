"""Scores what no new `lr` can move: one format's untuned rounding, and plain rounding to it."""

from functools import partial
from typing import Any

from transformers import PreTrainedModel

from stages.core import params, paths, running
from stages.core.data import examples, served
from stages.core.evaluation import predictions, scorer
from stages.core.formats.format import Export
from stages.core.model import accounting, loading, tuned_float
from stages.core.pipeline import artifacts, digests, gpus
from stages.core.quant import activations, artifact, footprint, migration, planning, schemes
from stages.core.quant.grid import Grid
from stages.core.quant.rotation import fusion

PARAMS = "runtime wwb rotate.method"
PARTS = "grids writer reader runtime activations"


def main() -> None:
    entry, p = running.entry(), params.load()
    model, where = served.read(paths.PREFLIGHT, paths.MODEL_PIN), gpus.placement(p.runtime)
    compressed, folder = paths.COMPRESSED / entry.name, paths.INITIAL_SCORES / entry.name
    export = Export(entry, paths.INITIAL_EXPORTS / entry.name, paths.PREPARED / entry.name, model)
    rounded = migration.read(model.checkpoint, compressed, None, entry.grids.grid)
    made_of = digests.of_all(compressed, export.prepared, paths.PREFLIGHT, paths.MODEL_PIN)
    artifacts.clear(export.folder)
    validation = examples.read(paths.TOKENS, "validation")
    notes = entry.writer.write(export, p, rounded, validation, where.device)
    notes = accounting.settled(model.checkpoint, notes, p.rotate.method != "none")
    artifacts.write_manifest(export.folder, **notes, made_of=made_of)

    on = predictions.benchmark(
        model,
        where,
        paths.TOKENS,
        paths.KINDS,
        paths.WWB_ENCODER_PIN,
        paths.ORIGINAL_EVALUATION,
        paths.TEACHER_TEST,
        paths.FLOAT_EVALUATION,
    )
    artifacts.clear(folder)
    source = fusion.source(paths.ADAPTER, paths.ROTATION, where.device)
    scores = scorer.of_export(folder, on, export, p, paths.REFERENCES, source)

    grids, shapes = rounded.schemes(), rounded.applied_to(loading.load_mapped(model.checkpoint))
    matrices, size = schemes.inventory_of(shapes), {"size_mb": scores["metrics"]["size_mb"]}
    scores["metrics"]["bits_per_weight"] = round(planning.bits_per_weight(grids, matrices), 4)
    scores["metrics"]["head_bits"] = round(_head_bits(shapes, grids), 4)
    if grids:
        tuned = partial(tuned_float.replacements, paths.ADAPTER, device=where.device)
        plain = partial(artifact.plainly_rounded, grids, tuned, where.device)
        scores["baseline"] = (
            scorer.of_weights(folder, on, activations.uncalibrated(plain, grids)) | size
        )
    planned = artifacts.read_manifest(compressed)
    rounding = {key: planned.get(key) for key in ("plan", "experts", "device")}
    is_measured = (rounding["plan"] or {}).get("kl") is not None
    rounding["calibrated"] = bool(grids) and (planned.get("init") != "rtn" or is_measured)
    rounding["schemes"] = planning.labels(grids, matrices)
    rounding["above_four_bits"] = footprint.above_four_bits(shapes, grids)
    artifacts.write_manifest(folder, **scores, rounding=rounding, made_of=made_of)


def _head_bits(model: PreTrainedModel, grids: dict[str, Grid[Any]]) -> float:
    """Returns the bits for each weight of the head, with its scales. In float they count as 16."""
    head = model.get_output_embeddings().weight
    name = next(name for name, weight in model.named_parameters() if weight is head)
    return 8 * grids[name].bytes(head.numel()) / head.numel() if name in grids else 16.0


if __name__ == "__main__":
    running.run(main, "Lower wwb.batch_size, wwb.max_new_tokens or data.seqlen.")
