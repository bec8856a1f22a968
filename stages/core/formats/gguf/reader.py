"""Reads a GGUF file back into the model's weights."""

from collections import defaultdict
from functools import partial
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from stages.core.formats.format import Export
from stages.core.formats.gguf import FILE, carried, packing, tensors
from stages.core.formats.gguf.grids import GRIDS
from stages.core.formats.gguf.tensors import Entry
from stages.core.model import loading
from stages.core.model.streaming import Replacements

_Piece = tuple[Entry, Any, Any]  # a tensor's entry, its bytes for one weight, and their type


class _TensorsAlone(gguf.GGUFReader):  # type: ignore[misc]
    """The package takes many seconds to make an array of each token, and none is needed."""

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        kinds = gguf.GGUFValueType
        if raw_type != kinds.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        data, end = memoryview(self.data), orig_offs + 12
        kind, count = kinds(data[orig_offs]), int.from_bytes(data[orig_offs + 4 : end], "little")
        if kind == kinds.STRING:
            for _ in range(count):
                end += 8 + int.from_bytes(data[end : end + 8], "little")
        else:
            end += count * np.dtype(self.gguf_scalar_to_np[kind]).itemsize
        return end - orig_offs, [], [], [kinds.ARRAY]


def weights(export: Export, model: PreTrainedModel, device: torch.device) -> Replacements:
    """Returns the means to compute each weight as the file holds it, in fp32."""
    stored = {tensor.name: tensor for tensor in _TensorsAlone(export.folder / FILE).tensors}
    if "output.weight" in stored:
        loading.untie(model)
    pieces: dict[str, list[_Piece]] = defaultdict(list)
    for name, entry in tensors.of(model).items():
        data, kind = stored[name].data, stored[name].tensor_type
        each = np.split(data.reshape(-1, data.shape[-1]), len(entry.sources))
        for source, held in zip(entry.sources, each, strict=True):
            pieces[source].append((entry, held, kind))
    # A buffer is never changed, and the file has it in fp32.
    return {
        name: partial(_weight, weight.shape, pieces[name], device)
        for name, weight in model.named_parameters()
    }


def size_bytes(export: Export) -> int:
    """Returns the size of the whole file."""
    return (export.folder / FILE).stat().st_size


def _weight(shape: torch.Size, pieces: list[_Piece], device: torch.device) -> Tensor:
    weight = torch.empty(shape, device=device)
    for entry, held, kind in pieces:
        data = torch.from_numpy(np.array(held)).view(torch.uint8).to(device)
        if kind.name in GRIDS:
            values = packing.decoded(data, GRIDS[kind.name])
        elif kind.name == carried.MXFP4:
            values = carried.decoded_mxfp4(data)
        else:
            values = data.view(tensors.FLOATS[kind.name]).float()
        weight[entry.rows] = entry.undone(values).view(-1, *shape[1:])
    return weight
