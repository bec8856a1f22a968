"""Counts what each tensor of a GGUF file would take on each grid, from the model's shapes alone."""

import math
from collections import Counter, defaultdict
from itertools import chain
from pathlib import Path
from typing import Any

import gguf
from transformers import PreTrainedModel

from stages.core.data.served import Served
from stages.core.errors import UserError
from stages.core.formats.format import Format, Sizes
from stages.core.formats.gguf import (
    carried,
    families,
    projector,
    stock_types,
    tensors,
    writer,
)
from stages.core.formats.gguf.carried import Carried
from stages.core.formats.gguf.grids import GRIDS
from stages.core.formats.gguf.tensors import Entry
from stages.core.model import loading
from stages.core.pipeline.settings import Params
from stages.core.quant import schemes

# Gemma 4's. It is in no block, where GPTQ would reach it, and `llama-quantize` leaves it too.
_IN_FLOAT = "per_layer_model_proj.weight"


def prepare(entry: Format, p: Params, folder: Path, served: Served) -> Sizes:
    """Returns the counts for the model, whose head a rotation unties."""
    projector.prepare(served.checkpoint, folder)
    skeleton = loading.skeleton(loading.load_config(served.checkpoint))
    if p.rotate.method != "none":
        loading.untie(skeleton)
    extra = carried.of(served.checkpoint, tunes_experts(p))
    sizes = count(entry, skeleton, writer.header_of(served), extra)
    # Only a budget needs the header, and without it an edit to the writer rounds nothing again.
    is_bounded = p.compress.size_mb if entry.takes_budget else entry.size_mb
    return sizes if is_bounded else sizes | {"header_bytes": 0}


def tunes_experts(p: Params) -> bool:
    """Whether the experts that are to be rounded will no longer be the checkpoint's."""
    return p.run.tunes_in_float and p.finetune.trainable == "full"


def count(
    entry: Format, model: PreTrainedModel, header: writer.Header, extra: Carried = carried.NOTHING
) -> Sizes:
    """Returns the `units` that each get one grid, and the bytes of all else.

    With a type's name, it also has the size of llama.cpp's own file, and the weights of each type
    that a token is multiplied by there.
    """
    entries, weights = extra.entries(model), extra.weights(model)
    config = model.config.get_text_config()
    inventory, float_bytes, as_stored = schemes.inventory_of(model), 0, {}
    units: dict[str, dict[str, Entry]] = defaultdict(dict)
    for name, tensor in entries.items():
        matrix = None if name == _IN_FLOAT else inventory.get(tensor.sources[0])
        if (kind := extra.type_of(name, tensor, entry.variant or "")) == carried.MXFP4:
            as_stored[name] = kind
        if not kind and matrix and tensors.is_matrix(name, tensor) and entry.variant != "F16":
            units[matrix.stack][name] = tensor
        else:
            kind = kind or writer.float_type(name, tensor, weights[tensor.sources[0]])
            float_bytes += writer.tensor_bytes(tensor.shape, kind)
    used = _multiplied(entries, families.experts_per_token(config))
    sizes: Sizes = {
        "float_bytes": float_bytes,
        "header_bytes": writer.header_bytes(model, header, extra),
        "padding": gguf.GGUF_DEFAULT_ALIGNMENT * sum(map(len, units.values())),
        "units": [_described(unit, used) for unit in units.values()],
    }
    if entry.variant and units:
        stock = stock_types.of(entries, config, entry.variant) | as_stored
        stock_used = Counter[str]()
        for name in chain(*units.values()):
            stock_used[stock[name]] += used[name]
        stock_bytes = sum(writer.tensor_bytes(entries[n].shape, kind) for n, kind in stock.items())
        sizes |= {"stock_bytes": stock_bytes, "stock_used": stock_used}
    return sizes


def _multiplied(entries: dict[str, Entry], experts: int) -> dict[str, int]:
    """Returns how many of each tensor's weights one token is multiplied by."""
    looked_up = [
        "per_layer_token_embd.weight",
        *["token_embd.weight"] * ("output.weight" in entries),
    ]
    return {
        name: math.prod(entry.shape[-2:]) * (experts if len(entry.shape) == 3 else 1)
        for name, entry in entries.items()
    } | dict.fromkeys(looked_up, 0)


def _described(unit: dict[str, Entry], used: dict[str, int]) -> dict[str, Any]:
    """It has `bytes` for each grid that fits."""
    weights = list(dict.fromkeys(source for tensor in unit.values() for source in tensor.sources))
    sizes = {
        grid.name: sum(writer.tensor_bytes(tensor.shape, grid.name) for tensor in unit.values())
        for grid in GRIDS.values()
        if not any(tensor.run % grid.block for tensor in unit.values())
    }
    if not sizes:
        raise UserError(
            f"GGUF holds blocks of 32 weights, which do not divide the rows of {weights[0]}. "
            f"{families.WITHOUT}"
        )
    return {"weights": weights, "bytes": sizes, "used": sum(used[name] for name in unit)}
