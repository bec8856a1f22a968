"""Large tensors with shapes and no values, so that real code runs at real sizes on a small machine.

An operator with a large input or output is not computed. Its large outputs are maps of zeros that
nothing touches, and its small ones hold what lets the code go on as it would with real values.
"""

import json
import math
import mmap
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_MOST_VALUES, _MOST_INDICES = 2**12, 2**23  # in a tensor that is still small
_INDICES = torch.int64, torch.int32, torch.bool
_RESHAPING = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "set_", "lift_fresh"}
_UNRESERVED = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000  # Linux's MAP_NORESERVE
_STORED = {"bfloat16": "BF16", "float16": "F16", "float32": "F32", "float64": "F64", "bool": "BOOL"}
_STORED |= {"uint8": "U8", "int8": "I8", "int32": "I32", "int64": "I64"}
_aten, _frombuffer = torch.ops.aten, torch.frombuffer  # An emulated GPU replaces torch's factories.


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


def _is_large(value: Any) -> bool:
    if isinstance(value, Tensor | _Layout):
        return math.prod(value.shape) > (_MOST_INDICES if value.dtype in _INDICES else _MOST_VALUES)
    return isinstance(value, tuple | list) and any(map(_is_large, value))


def _described(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _Layout(tuple(value.shape), value.stride(), value.dtype)
    return tuple(map(_described, value)) if isinstance(value, tuple | list) else value


def _on_meta(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _aten.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    if isinstance(value, torch.device):
        return torch.device("meta")
    return list(map(_on_meta, value)) if isinstance(value, tuple | list) else value


def _made(layout: Any) -> Any:
    """Returns zeros, but ones in a small float tensor, which may be a divisor."""
    if not isinstance(layout, _Layout):
        return tuple(map(_made, layout)) if isinstance(layout, tuple) else layout
    shape, strides, dtype = layout
    if math.prod(shape) <= _MOST_VALUES:
        return _aten.empty_strided(shape, strides, dtype=dtype).fill_(dtype.is_floating_point)
    size = dtype.itemsize * (
        1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
    )
    storage = _frombuffer(mmap.mmap(-1, size, _UNRESERVED), dtype=torch.uint8).untyped_storage()
    return _aten.empty([0], dtype=dtype).set_(storage, 0, shape, strides)


def empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Returns a tensor that takes no memory if it is large."""
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    made: Tensor = _made(_Layout(tuple(shape), strides, dtype))
    return made


def _stand_in(name: str, given: Tensor, *others: Any) -> Any:
    """Returns the result of an operator whose values decide what the code does next, or None."""
    if name == "equal":
        return True
    if name == "count_nonzero":
        return _aten.full([], given.numel())
    if name == "histc":  # Every expert gets as many tokens.
        return _aten.full([others[0]], given.numel() // others[0], dtype=given.dtype)
    if name == "_grouped_mm":  # Torch works its shape out only for 16 bits.
        groups = [len(others[1])] * (others[0].ndim == 2)
        return empty((*groups, len(given), others[0].shape[-1]), given.dtype)
    if name == "topk" and given.ndim == 2 and (others[1:2] or [-1])[0] in (-1, 1):
        shape = len(given), others[0]
        chosen = _aten.arange(math.prod(shape)).view(shape) % given.shape[1]
        return empty(shape, given.dtype), chosen
    if name == "index" and (mask := others[0][-1]) is not None and mask.dtype == torch.bool:
        side = math.isqrt(mask.numel())  # The only large mask is that of a matrix's triangle.
        count = side * (side + 1) // 2 if _is_large(mask) else int(mask.count_nonzero())
        axis = len(others[0]) - 1
        return empty((*given.shape[:axis], count, *given.shape[axis + mask.ndim :]), given.dtype)
    return None


class Hollow(TorchDispatchMode):
    """Enter it before the mode that counts, which then sees every operator with its real shapes."""

    def __init__(self) -> None:
        super().__init__()
        self._layouts: dict[Any, Any] = {}

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        first = args[0] if args else None
        is_meta = getattr(first, "is_meta", False) or str(kwargs.get("device")) == "meta"
        is_view = operator.is_view or name in _RESHAPING or torch.Tag.inplace_view in operator.tags
        if name == "to":  # Another mode can call it whole. It counts as a view, but may copy.
            with self:
                return operator.decompose(*args, **kwargs)
        if is_meta or is_view:
            return operator(*args, **kwargs)
        if operator is _aten.all.default:  # Values are finite.
            return _aten.full([], True)
        if is_large := _is_large(args) and not name.startswith("new_"):
            if name.endswith("_") or "out" in kwargs:
                return kwargs.get("out", first) if operator._schema.returns else None
            if (result := _stand_in(name, *args)) is not None:
                return result
        key = operator, _described(args), _described(list(kwargs.items()))
        if key not in self._layouts:
            try:
                options = {option: _on_meta(value) for option, value in kwargs.items()}
                self._layouts[key] = _described(operator(*_on_meta(args), **options))
            except (NotImplementedError, RuntimeError):  # Its result's size depends on the values.
                if is_large:
                    raise
                self._layouts[key] = None
        if is_large or _is_large(self._layouts[key]):
            return _made(self._layouts[key])
        return operator(*args, **kwargs)


def save_file(tensors: dict[str, Tensor], file: Path) -> None:
    """Writes a safetensors file of the true size, with holes for the large tensors."""
    header, end = dict[str, dict[str, Any]](), 0
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize):
        dtype, span = _STORED[str(tensor.dtype).removeprefix("torch.")], [end, end + tensor.nbytes]
        header[name], end = {"dtype": dtype, "shape": tensor.shape, "data_offsets": span}, span[1]
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with Path(file).open("wb") as stream:
        start = stream.write(len(text).to_bytes(8, "little") + text)
        for name, tensor in tensors.items():
            if not _is_large(tensor):
                stream.seek(start + header[name]["data_offsets"][0])
                stream.write(tensor.reshape(-1).view(torch.uint8).numpy(force=True).tobytes())
        stream.truncate(start + end)
