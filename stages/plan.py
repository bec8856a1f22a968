"""Chooses each weight's scheme, and predicts the size and the KL of that and of other choices."""

from collections import Counter

from stages.core import params, paths, running
from stages.core.pipeline import artifacts
from stages.core.quant import inventory, planning

PARAMS = "compress export.compressed_tensors"


def main() -> None:
    p = params.load()
    alike = p.compress.fused_alike or p.export.compressed_tensors  # vLLM loads nothing else.
    settings = p.compress.model_copy(update={"fused_alike": alike})
    measured = artifacts.read_manifest(paths.SENSITIVITY)
    matrices, sizes = inventory.parse(measured["matrices"]), planning.Sizes(measured["other_bytes"])
    if traced := artifacts.read_manifest(paths.SIZES)["traced"]:
        sizes = planning.sizes_after(traced, matrices)
    plan = planning.make(matrices, settings, sizes)
    planning.write(paths.PLAN_SCHEMES, plan)

    kinds = Counter(scheme.label(matrices[n].columns) for n, scheme in plan.schemes.items())
    for kind, count in sorted(kinds.items()):
        print(f"{count:4} matrices: {kind}")
    if plan.schemes:
        print(f"the language model's weights will take {plan.size_bytes / 1e6:.1f} MB")
    if settings.size_mb and plan.size_bytes < (1 - planning.SLACK) * settings.size_mb * 1e6:
        print(f"no mix of 4 and 8 bits comes nearer to compress.size_mb, {settings.size_mb:g}")


if __name__ == "__main__":
    running.run(main)
