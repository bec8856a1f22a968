"""Refuses a recipe that the model's family cannot take, and says what to set instead."""

from transformers import PreTrainedModel

from stages.core.errors import UserError
from stages.core.model import structure


def require_possible(
    skeleton: PreTrainedModel, rotates: bool, uses_awq: bool, shards: bool
) -> None:
    """Returns if the model can be rotated, given to AWQ and sharded, as far as those are asked."""
    if unknown := structure.unknown_experts(skeleton):
        raise UserError(
            f"the experts in {unknown} of this {skeleton.config.model_type} model are not "
            "gated MLPs as Transformers stacks them, so they cannot be rounded. "
            "Choose another model."
        )
    if not (traits := structure.unusual_traits(skeleton)):
        return
    model = f"this {skeleton.config.model_type} model {traits[0]}"
    if rotates:
        raise UserError(f"{model}, so it cannot be rotated. Set rotate.method to none.")
    if uses_awq:
        raise UserError(f"{model}, which NNCF's AWQ does not take here. Set compress.init to gptq.")
    if shards and structure.has_experts(skeleton):
        raise UserError(
            f"{model}, which cannot be sharded. Set finetune.sharding to ddp, and to save "
            "memory finetune.gradient_checkpointing to true."
        )
