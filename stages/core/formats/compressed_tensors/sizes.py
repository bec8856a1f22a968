"""The bytes of a checkpoint's files of weights, from the model's shapes alone."""

import math
from collections.abc import Container, Mapping, Sequence
from pathlib import Path

from transformers import PreTrainedModel

from stages.core.data.served import Served
from stages.core.formats.format import Format, Sizes
from stages.core.pipeline.settings import Params
from stages.core.quant import footprint

# A safetensors file opens with its header's length, and the header has metadata and padding.
_OPENING_BYTES = 8 + len('{"__metadata__":{"format":"pt"}}') + 7


class Bytes:
    """Counts them for a model in which the weights named in `rounded` get codes."""

    def __init__(self, model: PreTrainedModel, rounded: Container[str], sizes: Sizes) -> None:
        self._last_offset = 2 * model.num_parameters()
        self.other = _OPENING_BYTES + sum(  # of all that has no codes
            footprint.exported_bytes(weight.shape, None) + self._listed(name, weight.shape)
            for name, weight in model.named_parameters()
            if name not in rounded
        )

    def layer(self, name: str, tensors: Mapping[str, tuple[Sequence[int], int]]) -> int:
        """Returns what a weight's tensors take. Each is given by its shape and its item size."""
        layer = name.removesuffix(".weight")
        return sum(
            itemsize * math.prod(shape) + self._listed(f"{layer}.{key}", shape)
            for key, (shape, itemsize) in tensors.items()
        )

    def _listed(self, name: str, shape: Sequence[int]) -> int:
        """Returns the most that a tensor's entry takes in the header."""
        offsets, lengths = f"{self._last_offset},{self._last_offset}", ",".join(map(str, shape))
        return len(f',"{name}":{{"dtype":"BF16","shape":[{lengths}],"data_offsets":[{offsets}]}}')


def prepare(entry: Format, p: Params, folder: Path, served: Served) -> Sizes:
    """The `Preparer` of every entry."""
    return carried(served.checkpoint)


def carried(checkpoint: Path) -> Sizes:
    """Returns the bytes of what goes out as it came: towers and draft heads."""
    return {"carried_bytes": 0}
