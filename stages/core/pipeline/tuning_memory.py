"""The bytes that a training step holds on its device, part by part."""

from typing import Literal

from stages.core.pipeline.model_sizes import Sizes
from stages.core.pipeline.settings import Params

Phase = Literal["float", "quantizer", "frozen"]  # each has a learner of its own
_LOGITS_AT_ONCE = {False: 2**24, True: 2**26}  # on a CPU, and on a GPU
_LOGIT_ARRAYS, _QUANTIZER_ARRAYS = 5, 5


def trained(sizes: Sizes, p: Params, phase: Phase) -> int:
    """Returns how many numbers the optimizer moves."""
    if phase == "frozen":
        return sizes.groups
    full = p.finetune.trainable == "full"
    if phase == "float":
        return sizes.weights if full else sizes.float_adapters
    ranges = sizes.groups * (1 if p.compress.mode == "int4_sym" else 2)
    return ranges + (sizes.weights if full else sizes.adapters)


def lasting(
    sizes: Sizes, p: Params, phase: Phase, compute_bytes: int, shards: int = 1
) -> dict[str, int]:
    """Returns what exists once a step has all its gradients."""
    per_tuned = 16 if p.finetune.epochs else 4  # fp32, with a gradient and AdamW's two moments
    parts = {
        "weights": compute_bytes * sizes.weights,
        "tuned": per_tuned * trained(sizes, p, phase),
    }
    if p.finetune.trainable == "full" and phase != "frozen":
        # A weight's gradient is freed as its master gets one. A float one in fp32 is its master.
        parts["weights"] *= phase == "quantizer" or compute_bytes < 4
    elif phase != "float":
        parts["weights"] += (
            compute_bytes * sizes.tuned * (-1 if _on_the_fly(p, phase, shards) else 1)
        )
        if phase == "frozen":
            parts["frozen weights"] = sizes.tuned + 4 * sizes.groups
        elif p.compress.init == "gptq":
            parts["frozen weights"] = sizes.code_bytes
        else:
            plain = p.compress.init == "rtn" and p.rotate.method == "none"
            parts["frozen weights"] = sizes.tuned * (sizes.stored_bytes if plain else 2)
    return {name: count // shards for name, count in parts.items()}


def passing(
    sizes: Sizes,
    p: Params,
    seqlen: int,
    phase: Phase,
    compute_bytes: int,
    gpu: bool,
    shards: int = 1,
) -> dict[str, int]:
    """Returns what a microbatch holds besides, at its peak."""
    settings = p.finetune
    tokens = min(settings.microbatch_size, settings.batch_size) * seqlen
    per_token = sizes.blocks * sizes.activations
    if settings.gradient_checkpointing or not settings.epochs:
        per_token = sizes.activations + sizes.blocks * sizes.width
    copies = 2 if settings.epochs else 1  # with its gradients
    one_block = copies * compute_bytes * sizes.block * (_on_the_fly(p, phase, shards) or shards > 1)
    return {
        "activations": compute_bytes * tokens * per_token,
        "logits": _LOGIT_ARRAYS * 4 * min(_LOGITS_AT_ONCE[gpu], tokens * sizes.vocabulary),
        "one block": one_block + _QUANTIZER_ARRAYS * 4 * sizes.matrix * (phase != "float"),
    }


def _on_the_fly(p: Params, phase: Phase, shards: int) -> bool:
    """Whether the student makes its blocks' quantized weights only while they run."""
    able = phase == "frozen" or (phase == "quantizer" and p.finetune.trainable == "adapters")
    return able and shards == 1 and (p.finetune.gradient_checkpointing or not p.finetune.epochs)
