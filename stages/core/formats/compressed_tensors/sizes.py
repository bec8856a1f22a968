"""The bytes of a checkpoint's files of weights, before they are written."""

import math
from collections.abc import Container, Mapping, Sequence
from pathlib import Path

from torch import Tensor
from transformers import PreTrainedModel

from stages.core.data.served import Served
from stages.core.formats.compressed_tensors import families, floats
from stages.core.formats.format import Format, Sizes
from stages.core.model import loading, unloaded
from stages.core.pipeline.settings import Params

# A safetensors file opens with its header's length, and the header has metadata and padding.
_OPENING_BYTES = 8 + len('{"__metadata__":{"format":"pt"}}') + 7
_LAST_OFFSET = 10**12


class Bytes:
    """Counts them for a model in which the weights named in `rounded` get codes."""

    def __init__(self, model: PreTrainedModel, rounded: Container[str], sizes: Sizes) -> None:
        self._family, carried_bytes = families.of(model.config), sizes.get("carried_bytes", 0)
        self._last_offset = 2 * model.num_parameters() + carried_bytes
        self.other: int = _OPENING_BYTES + carried_bytes  # of all that has no codes
        for name, weight in floats.of_text(model, rounded).items():
            dtype = floats.dtype_for(name, weight, self._family)
            # A skeleton does not show which vectors the checkpoint has in fp32.
            self.other += self._stored(name, weight.shape, dtype.itemsize if weight.ndim > 1 else 4)

    def layer(self, name: str, tensors: Mapping[str, tuple[Sequence[int], int]]) -> int:
        """Returns what a weight's tensors take. Each is given by its shape and its item size."""
        layer = name.removesuffix(".weight")
        return sum(self._stored(f"{layer}.{key}", *tensor) for key, tensor in tensors.items())

    def _stored(self, name: str, shape: Sequence[int], itemsize: int) -> int:
        return _at_most(self._family.stored_name(name), shape, itemsize, self._last_offset)


def prepare(entry: Format, p: Params, folder: Path, served: Served) -> Sizes:
    """Returns the bytes of what goes out as it came: the towers and any draft head."""
    towers = floats.of_towers(loading.load_mapped(served.checkpoint, towers=True))
    return _carried(towers | unloaded.draft_head(served.checkpoint, rotated=False))


def carried(checkpoint: Path) -> Sizes:
    """Returns as much of that as the config shows, before the weights are fetched."""
    return _carried(floats.of_towers(loading.on_meta(loading.load_config(checkpoint))))


def _carried(tensors: Mapping[str, Tensor]) -> Sizes:
    counts = (_at_most(name, t.shape, t.itemsize, _LAST_OFFSET) for name, t in tensors.items())
    return {"carried_bytes": sum(counts)}


def _at_most(name: str, shape: Sequence[int], itemsize: int, last_offset: int) -> int:
    """Returns the most that a tensor takes, with its entry in the header."""
    dtype, lengths = "F8_E4M3" if itemsize == 1 else "BF16", ",".join(map(str, shape))
    fields = f'"dtype":"{dtype}","shape":[{lengths}],"data_offsets":[{last_offset},{last_offset}]'
    return itemsize * math.prod(shape) + len(f',"{name}":{{{fields}}}')
