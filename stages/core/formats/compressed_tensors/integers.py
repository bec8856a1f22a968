"""The layout `pack-quantized`, for even grids. It is our own packing, read as 32-bit words."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from stages.core.quant import tensor
from stages.core.quant.tensor import QuantizedTensor, Scheme


class Integers:
    """The `checkpoint.Layout` of the entry `compressed-tensors`."""

    def group(self, weight: QuantizedTensor) -> dict[str, Any]:
        scheme = weight.scheme
        size = None if scheme.group_size == weight.shape[1] else scheme.group_size
        weights = {"num_bits": scheme.bits, "type": "int", "symmetric": scheme.symmetric}
        weights |= {"strategy": "group" if size else "channel", "group_size": size}
        return {"format": "pack-quantized", "weights": weights}

    def tensors(self, name: str, weight: QuantizedTensor) -> dict[str, Tensor]:
        tensors = {
            "weight_packed": _words(weight.packed),
            "weight_scale": weight.scales,
            "weight_shape": torch.tensor(weight.shape),
        }
        if weight.zero_points is not None:  # They are packed down the columns.
            down = tensor.pack(weight.zero_points.T, weight.scheme.bits)
            tensors["weight_zero_point"] = _words(down).T
        return tensors

    def unpacked(self, tensors: Mapping[str, Tensor], group: dict[str, Any]) -> QuantizedTensor:
        (rows, columns), weights = tensors["weight_shape"].tolist(), group["weights"]
        scheme = Scheme(weights["num_bits"], weights["group_size"] or columns, weights["symmetric"])
        zero_points = None
        if not scheme.symmetric:
            down = tensors["weight_zero_point"].T.contiguous().flatten().view(torch.uint8)
            codes = tensor.unpack(down.view(columns // scheme.group_size, -1), scheme.bits)
            zero_points = codes[:, :rows].T
        packed = tensors["weight_packed"].view(torch.uint8)
        return QuantizedTensor(packed, tensors["weight_scale"], zero_points, scheme)


def shapes(rows: int, columns: int, scheme: Scheme) -> dict[str, tuple[tuple[int, ...], int]]:
    """Returns the shape of each of a layer's tensors, and the bytes of one of its elements."""
    groups = columns // scheme.group_size
    across, down = (-(-count * scheme.bits // 32) for count in (columns, rows))
    return {
        "weight_packed": ((rows, across), 4),
        "weight_scale": ((rows, groups), 2),
        "weight_shape": ((2,), 8),
        **({} if scheme.symmetric else {"weight_zero_point": ((down, groups), 4)}),
    }


def _words(packed: Tensor) -> Tensor:
    lacking = -packed.shape[1] % 4
    return (pad(packed, (0, lacking)) if lacking else packed).contiguous().view(torch.int32)
