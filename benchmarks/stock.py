"""The stock way to tune NNCF's FQ_LORA format: what the tuned step must equal, and outrun.

The quantizers are hooks that fire in every forward pass, and the loss is taken on full logits.
"""

from collections.abc import Sequence

import nncf
import torch
from nncf.quantization.advanced_parameters import AdvancedCompressionParameters
from nncf.torch.function_hook.hook_storage import decode_hook_name
from nncf.torch.function_hook.wrapper import get_hook_storage
from torch import Tensor, nn
from transformers import PreTrainedModel

from stages.core.quant import fq_lora
from stages.core.quant.settings import Compress


def compress(
    model: PreTrainedModel, tokens: Tensor, settings: Compress, fp32_adapters: bool
) -> dict[str, nn.Module]:
    """Hook quantizers onto `model`. Returns the 4-bit ones, which alone are left trainable."""
    nncf.compress_weights(
        model,
        mode=nncf.CompressWeightsMode(settings.mode),
        group_size=settings.group_size,
        dataset=nncf.Dataset([{"input_ids": tokens, "use_cache": False}]),
        compression_format=nncf.CompressionFormat.FQ_LORA,
        advanced_parameters=AdvancedCompressionParameters(lora_adapter_rank=settings.lora_rank),
    )
    hooks = get_hook_storage(model)
    if fp32_adapters:
        hooks.float()
    model.requires_grad_(False)
    tuned = {decode_hook_name(name)[1]: q for name, q in hooks.named_hooks() if q.num_bits == 4}
    for quantizer in tuned.values():
        quantizer.enable_gradients()
    return tuned


def make_optimizer(tuned: dict[str, nn.Module], lr: float) -> torch.optim.Optimizer:
    adapters = [getattr(q, key) for q in tuned.values() for key in fq_lora.ADAPTERS]
    ranges = [tensor for q in tuned.values() for tensor in fq_lora.ranges(q).values()]
    return torch.optim.AdamW([{"params": adapters, "lr": lr}, {"params": ranges, "lr": lr / 10}])


def accumulate(model: PreTrainedModel, microbatches: Sequence[tuple[Tensor, Tensor]]) -> float:
    """Backpropagate the mean KL over microbatches of (tokens, the teacher's hidden states)."""
    positions = sum(tokens.numel() for tokens, _ in microbatches)
    total = 0.0
    for tokens, hidden in microbatches:
        with torch.no_grad():
            # Called outside the model's `forward`, the head fires no hook and stays float.
            teacher = model.get_output_embeddings()(hidden)
            if cap := getattr(model.config, "final_logit_softcapping", None):
                teacher = cap * torch.tanh(teacher / cap)
        student = model(input_ids=tokens, use_cache=False).logits
        summed = nn.functional.kl_div(
            student.log_softmax(-1), teacher.log_softmax(-1), log_target=True, reduction="sum"
        )
        (summed / positions).backward()
        total += summed.item()
    return total / positions
