"""A tiny model's codes in every kind of scheme, its logits, and its files in each format."""

import re

import tiny
import torch

from stages.core.data import served_template
from stages.core.data.served import Served
from stages.core.data.settings import Chat
from stages.core.formats import settings as formats
from stages.core.formats.format import Export
from stages.core.formats.openvino import ir
from stages.core.model import devices, generation_config, loading, streaming
from stages.core.pipeline.settings import Params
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
        if name.endswith("down_proj.weight"):
            chosen[name] = Scheme(4, weight.shape[1], symmetric=True)
        elif re.search(r"\.0\..*[qkv]_proj\.weight", name):
            chosen[name] = Scheme(4, 64, symmetric=False)
    tensors = {n: grid.round_to_nearest(model.get_parameter(n), s) for n, s in chosen.items()}
    norm = [name for name, weight in model.named_parameters() if weight.ndim == 1][-1]
    return QuantizedModel(tensors, {norm: 1.5 * model.get_parameter(norm).float()})


def of_layers(codes):
    """Returns them without the embeddings' and the head's, as compressed-tensors takes them."""
    tensors = {name: weight for name, weight in codes.tensors.items() if ".layers." in name}
    return QuantizedModel(tensors, codes.weights)


def as_served(checkpoint, chat=None, with_tools=False):
    """Returns what `preflight` would settle."""
    templates = served_template.candidates(checkpoint, chat := chat or Chat(), with_tools)
    return Served("tiny", checkpoint, chat, generation_config.read(checkpoint), templates)


def export_in(folder, entry, checkpoint, traced=None):
    """Returns an export that is yet to be written, in `folder`/export."""
    (folder / "export").mkdir(parents=True)
    if traced:
        (folder / ir.TRACE).symlink_to(traced.resolve())
    return Export(formats.parse(entry), folder / "export", folder, as_served(checkpoint))


def write(export, codes):
    """Returns the writer's notes."""
    examples = tiny.random_examples([40, 25])
    return export.entry.writer.write(export, Params(), codes, examples, devices.CPU.device)


@torch.no_grad()
def logits(checkpoint, codes, tokens):
    model = streaming.stream(loading.load_mapped(checkpoint), codes.replacements())
    return model(torch.tensor([tokens]), use_cache=False).logits[0]
