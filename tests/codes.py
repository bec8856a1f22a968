"""A tiny model's codes in every kind of scheme, and its logits."""

import re

import torch

from stages.core.model import loading, streaming
from stages.core.quant import grid, schemes
from stages.core.quant.artifact import QuantizedModel
from stages.core.quant.settings import Compress
from stages.core.quant.tensor import Scheme

TEXT = "Why is the sky blue? Tell me, in 12 words or less, what makes it so, and don't stop early."


def mixed(checkpoint):
    """Every kind of scheme, and a norm that differs from the checkpoint's."""
    model = loading.load_mapped(checkpoint)
    chosen = schemes.assign(model, Compress(group_size=32, keep_8bit=["*.1.self_attn.o_proj"]))
    for name, weight in model.named_parameters():
        if "down_proj" in name:
            chosen[name] = Scheme(4, weight.shape[1], symmetric=True)
        elif re.search(r"\.0\..*[qkv]_proj\.weight", name):
            chosen[name] = Scheme(4, 64, symmetric=False)
    tensors = {n: grid.round_to_nearest(model.get_parameter(n), s) for n, s in chosen.items()}
    norm = [name for name, weight in model.named_parameters() if weight.ndim == 1][-1]
    return QuantizedModel(tensors, {norm: 1.5 * model.get_parameter(norm).float()})


@torch.no_grad()
def logits(checkpoint, codes, tokens):
    model = streaming.stream(loading.load_mapped(checkpoint), codes.replacements())
    return model(torch.tensor([tokens]), use_cache=False).logits[0]
