"""The bytes that a training step holds on its device, part by part."""

from stages.core.runner.model_sizes import Sizes
from stages.core.runner.settings import Params

_LOGITS_AT_ONCE = {False: 2**24, True: 2**26}  # on a CPU, and on a GPU
_LOGIT_ARRAYS, _QUANTIZER_ARRAYS = 5, 5


def lasting(
    sizes: Sizes, p: Params, compute_bytes: int, frozen: bool, teacher_head: int, shards: int = 1
) -> dict[str, int]:
    """Returns what exists once a step has all its gradients, with the codes `frozen` or not."""
    n, learns = sizes.four_bit, bool(p.finetune.epochs)
    per_tuned = 16 if learns else 4  # fp32, with a gradient and AdamW's two moments
    ranges = sizes.groups * (1 if p.compress.mode == "int4_sym" else 2)
    full = p.finetune.trainable == "full"
    if not n and not full:
        parts = {"weights": compute_bytes * sizes.weights, "adapters": per_tuned * sizes.adapters}
    else:
        kept = sizes.weights - (n if on_the_fly(p, shards) else 0)
        gradients = 0 if on_the_fly(p, shards) else sizes.weights if full and not frozen else n
        parts = {
            "weights": compute_bytes * (kept + gradients),
            "adapters": 4 * sizes.adapters * bool(n),
        }
        if frozen:
            parts |= {"frozen weights": n, "scales": 4 * ranges + (8 + per_tuned) * sizes.groups}
        elif full:
            own_masters = n if compute_bytes == 4 else sizes.weights
            parts |= {"masters": 4 * own_masters + 8 * sizes.weights, "scales": per_tuned * ranges}
        else:
            packed = p.compress.init == "gptq"
            plain = p.compress.init == "rtn" and p.rotate.method == "none"
            floats = n * (sizes.stored_bytes if plain else 2)
            parts |= {"frozen weights": n // 2 + 3 * sizes.groups if packed else floats}
            parts |= {"adapters": per_tuned * sizes.adapters, "scales": per_tuned * ranges}
    heads = 4 * teacher_head + (4 * sizes.head if compute_bytes < 4 else 0)
    return {name: count // shards for name, count in parts.items()} | {"heads": heads}


def passing(
    sizes: Sizes, p: Params, compute_bytes: int, gpu: bool, shards: int = 1
) -> dict[str, int]:
    """Returns what a microbatch holds besides, at its peak."""
    settings = p.finetune
    tokens = min(settings.microbatch_size, settings.batch_size) * p.data.seqlen
    per_token = sizes.blocks * sizes.activations
    if settings.gradient_checkpointing or not settings.epochs:
        per_token = sizes.activations + sizes.blocks * sizes.width
    copies = 2 if settings.epochs else 1  # with its gradients
    one_block = copies * compute_bytes * sizes.block if on_the_fly(p, shards) or shards > 1 else 0
    return {
        "activations": compute_bytes * tokens * per_token,
        "logits": _LOGIT_ARRAYS * 4 * min(_LOGITS_AT_ONCE[gpu], tokens * sizes.vocabulary),
        "one block": one_block + _QUANTIZER_ARRAYS * 4 * sizes.matrix * bool(sizes.four_bit),
    }


def on_the_fly(p: Params, shards: int) -> bool:
    """Whether the student makes its blocks' quantized weights only while they run."""
    settings = p.finetune
    asked = settings.gradient_checkpointing or not settings.epochs
    return asked and settings.trainable == "adapters" and shards == 1 and p.compress.mode != "none"


def phases(p: Params) -> list[bool]:
    """Returns, for each phase that takes steps, whether its codes are frozen."""
    if p.compress.mode == "none" or not p.finetune.epochs:
        return [False]
    share = p.finetune.frozen(p.compress.init == "gptq", _learns_anew(p), rerounds=False)
    return [frozen for frozen, part in [(False, 1 - share), (True, share)] if part]


def parts_of_rerounding(p: Params) -> list[Params]:
    """Returns two runs that need what the trainings of `reround` need, if that is used."""
    if p.compress.mode == "none" or not p.finetune.rerounds(_learns_anew(p)):
        return []
    frozen = p.finetune.frozen(True, True, rerounds=True)
    second = {"trainable": "adapters", "frozen_share": 1.0, "epochs": int(bool(frozen))}
    return [
        p.model_copy(update={"compress": p.compress.model_copy(update={"mode": "none"})}),
        p.model_copy(
            update={
                "compress": p.compress.model_copy(update={"init": "gptq"}),
                "finetune": p.finetune.model_copy(update=second),
            }
        ),
    ]


def _learns_anew(p: Params) -> bool:
    return p.finetune.aim.learns_anew(p.teacher.model not in (None, p.model))
