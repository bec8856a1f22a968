"""Builds the nodes that hold a weight in an OpenVINO graph."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import openvino
import torch
from openvino import Type, opset13
from openvino._offline_transformations import compress_model_transformation
from torch import Tensor

from stages.core.quant import tensor
from stages.core.quant.tensor import QuantizedTensor, Scheme

Node = Any
_INTEGERS = {(4, False): Type.u4, (4, True): Type.i4, (8, False): Type.u8, (8, True): Type.i8}
_FLOATS = {torch.float32: Type.f32, torch.float16: Type.f16, torch.bfloat16: Type.bf16}


def decoder(name: str, weight: QuantizedTensor) -> Node:
    """Returns Convert → Subtract → Multiply → Reshape → Convert, which the runtime fuses."""
    scheme, (*leading, groups) = weight.scheme, weight.scales.shape
    kind = _INTEGERS[scheme.bits, scheme.symmetric]
    per_group = [*leading, groups] if groups > 1 else leading
    node = _integers(name, _signed(weight.packed, scheme), [*per_group, scheme.group_size], kind)
    if weight.zero_points is not None:
        zeros = tensor.pack(weight.zero_points.flatten(), scheme.bits)
        node = opset13.subtract(
            node, _integers(f"{name}/zero_points", zeros, [*per_group, 1], kind)
        )
    scales = opset13.constant(weight.scales.numpy().reshape(*per_group, 1), name=f"{name}/scales")
    node = opset13.multiply(node, scales)
    if groups > 1:
        node = opset13.reshape(node, np.array(weight.shape, np.int64), special_zero=False)
    return opset13.convert(node, Type.f32)


def decoded(nodes: dict[str, Node], name: str, columns: int) -> QuantizedTensor:
    """Undoes `decoder`, given the constants by their names. A stack's rows come end to end."""
    codes = nodes[name]
    bits, symmetric = next(key for key in _INTEGERS if _INTEGERS[key] == codes.get_element_type())
    scheme = Scheme(bits, list(codes.get_output_shape(0))[-1], symmetric)
    scales = values(nodes[f"{name}/scales"]).view(-1, columns // scheme.group_size)
    zero_points = None
    if not symmetric:
        zeros = tensor.unpack(values(nodes[f"{name}/zero_points"]).flatten(), bits)
        zero_points = zeros[: scales.numel()].view_as(scales)
    packed = _signed(values(codes).view(len(scales), -1), scheme)
    return QuantizedTensor(packed, scales, zero_points, scheme)


def _signed(packed: Tensor, scheme: Scheme) -> Tensor:
    """Flipping the highest bit of a code subtracts the middle one in two's complement, and back."""
    return packed ^ (0x88 if scheme.bits == 4 else 0x80) if scheme.symmetric else packed


def _integers(name: str, packed: Tensor, shape: list[int], kind: Any) -> Node:
    stored = openvino.Tensor(packed.contiguous().numpy().reshape(-1), openvino.Shape(shape), kind)
    constant = openvino.op.Constant(stored, shared_memory=False)
    constant.set_friendly_name(name)
    return opset13.convert(constant, Type.f16)


def floats(name: str, weight: Tensor, kept: list[Tensor]) -> Node:
    """Returns `weight` as a constant, widened to fp32 if it is in 16 bits.

    It shares the memory of a tensor that is added to `kept`, which must outlive the graph.
    """
    kept.append(weight.contiguous())
    memory = kept[-1].reshape(-1).view(torch.uint8).numpy()
    stored = openvino.Tensor(memory, openvino.Shape(list(weight.shape)), _FLOATS[weight.dtype])
    constant = openvino.op.Constant(stored, shared_memory=True)
    constant.set_friendly_name(name)
    if weight.dtype == torch.float32:
        return constant
    # Only OpenVINO's own pass can mark a Convert so that its constant stays narrow at run time.
    given = opset13.parameter([2, 2], Type.f32)
    product = opset13.matmul(given, np.ones((2, 2), np.float32), False, True)
    compress_model_transformation(openvino.Model([product], [given]))
    widened = product.input_value(1).get_node()
    widened.input(0).replace_source_output(constant.output(0))
    widened.validate_and_infer_types()
    return widened


def find(graph: Any) -> list[Node]:
    """Returns the graph's constants."""
    return [node for node in graph.get_ordered_ops() if node.get_type_name() == "Constant"]


def find_floats(graph: Any) -> Iterator[tuple[Node, Tensor]]:
    """Yields each constant that is an array of floats, with its numbers in their own memory."""
    for node in find(graph):
        if node.get_element_type() in _FLOATS.values() and node.data.ndim:
            yield node, values(node)


def values(node: Node) -> Tensor:
    """Returns a constant's floats, or the bytes of its integers, in their own memory."""
    with warnings.catch_warnings(action="ignore"):  # Torch warns that they are read-only.
        held = torch.from_numpy(node.data)
    kind = node.get_element_type()
    return held.view(next((dtype for dtype in _FLOATS if _FLOATS[dtype] == kind), torch.uint8))


def consumers(node: Node) -> list[Any]:
    """Returns the inputs that read the constant, past any conversion to fp32."""
    ports = []
    for port in node.output(0).get_target_inputs():
        converts = port.get_node().get_type_name() == "Convert"
        ports += consumers(port.get_node()) if converts else [port]
    return ports
