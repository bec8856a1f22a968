"""Makes an export out of the traced float graph, by replacing the constants of its weights."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import openvino
import torch
from openvino import Type, opset13
from torch import Tensor

from stages.core.base import artifacts
from stages.core.base.errors import UserError
from stages.core.quant import tensor
from stages.core.quant.artifact import QuantizedModel
from stages.core.quant.tensor import QuantizedTensor

XML, BIN = "openvino_model.xml", "openvino_model.bin"
Node = Any
_INTEGERS = {(4, False): Type.u4, (4, True): Type.i4, (8, False): Type.u8, (8, True): Type.i8}


def write(folder: Path, traced: Path, model: QuantizedModel) -> None:
    """Writes to `folder` what `openvino_trace` wrote to `traced`, with the weights of `model`."""
    notes = artifacts.link(traced, folder, without=(XML, BIN))
    graph = read(traced)
    replace(graph, notes["constants"], notes["head"], model)
    if model.tensors and graph.has_rt_info(["runtime_options", "KV_CACHE_PRECISION"]):
        # As in optimum's quantized models, the runtime may then compress the KV cache too.
        options = graph.get_rt_info("runtime_options").value
        del options["KV_CACHE_PRECISION"]
        graph.set_rt_info(options, "runtime_options")
    openvino.save_model(graph, folder / XML, compress_to_fp16=False)
    if notes["head"] in model.tensors | model.weights:
        config = json.loads((folder / "config.json").read_bytes())
        (folder / "config.json").unlink()  # It is a link to the float model's.
        artifacts.write_json(folder / "config.json", config | {"tie_word_embeddings": False})


def read(folder: Path) -> Any:
    """Returns the graph, with its constants as maps of their file."""
    return openvino.Core().read_model(folder / XML)


def replace(graph: Any, constants: dict[str, Any], head: str, model: QuantizedModel) -> None:
    """Puts the weights of `model` into the graph.

    `constants` has, for the name of each node, the names of its weight and the number that tracing
    added to it, as Gemma's norms add 1. A tied weight has two names, of which one is the `head`.
    """
    wanted = model.tensors.keys() | model.weights.keys()
    placed: set[str] = set()
    for node in graph.get_ordered_ops():
        names, offset = constants.get(node.get_friendly_name(), ([], 0))
        made: dict[str, Node] = {}
        split = len(names) > 1 and head in wanted.intersection(names)
        for port in _consumers(node) if wanted.intersection(names) else ():
            reader = port.get_node()
            projects = reader.get_type_name() == "MatMul"
            name = head if split and projects else names[0]
            if name not in wanted:
                continue
            if name not in made and name in model.tensors:
                made[name] = _decoder(name, model.tensors[name])
            elif name not in made:
                made[name] = _float(node, name, model.weights[name] + offset, split)
            port.replace_source_output(made[name].output(0))
            if name in model.input_scales:
                factors = model.input_scales[name].float().numpy()
                scaled = opset13.multiply(reader.input_value(0), factors)
                reader.input(0).replace_source_output(scaled.output(0))
        placed |= made.keys()
    if missing := sorted(wanted - placed):
        raise UserError(
            f"the traced graph has no constant for {missing[0]}, so it cannot be replaced. "
            "Install the packages in requirements.txt, or choose another architecture."
        )


def as_stored(weight: Tensor) -> Tensor:
    """Returns a float weight as an export holds it: a matrix in 16 bits, and a vector unrounded."""
    return weight.half() if weight.ndim > 1 and weight.dtype == torch.float32 else weight


def four_bit_elements(folder: Path) -> int:
    """Returns how many numbers the IR stores in 4 bits."""
    return sum(
        math.prod(node.get_output_shape(0))
        for node in read(folder).get_ops()
        if node.get_type_name() == "Constant" and node.get_element_type() in (Type.u4, Type.i4)
    )


def size_bytes(folder: Path) -> int:
    """Returns the size of the IR's weights."""
    return (folder / BIN).stat().st_size


def _consumers(node: Node) -> list[Any]:
    """Returns the inputs that read the constant, past any conversion to fp32."""
    found = []
    for port in node.output(0).get_target_inputs():
        converts = port.get_node().get_type_name() == "Convert"
        found += _consumers(port.get_node()) if converts else [port]
    return found


def _decoder(name: str, weight: QuantizedTensor) -> Node:
    """Returns Convert → Subtract → Multiply → Reshape → Convert, which the runtime fuses."""
    scheme, (*leading, groups) = weight.scheme, weight.scales.shape
    kind = _INTEGERS[scheme.bits, scheme.symmetric]
    per_group = [*leading, groups] if groups > 1 else leading
    # Flipping the highest bit of a code subtracts the middle one, in two's complement.
    packed = (
        weight.packed ^ (0x88 if scheme.bits == 4 else 0x80) if scheme.symmetric else weight.packed
    )
    node = _integers(name, packed, [*per_group, scheme.group_size], kind)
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


def _integers(name: str, packed: Tensor, shape: list[int], kind: Any) -> Node:
    stored = openvino.Tensor(packed.contiguous().numpy().reshape(-1), openvino.Shape(shape), kind)
    constant = openvino.op.Constant(stored, shared_memory=False)
    constant.set_friendly_name(name)
    return opset13.convert(constant, Type.f16)


def _float(old: Node, name: str, weight: Tensor, shared: bool) -> Node:
    """Returns what replaces the constant `old`, which may be `shared` with another weight."""
    values = as_stored(weight.float()).numpy().reshape(tuple(old.get_output_shape(0)))
    constant = opset13.constant(values, name=old.get_friendly_name() if weight.ndim == 1 else name)
    if weight.ndim == 1:
        return constant
    widening, *others = (port.get_node() for port in old.output(0).get_target_inputs())
    if shared or others or widening.get_type_name() != "Convert":
        return opset13.convert(constant, Type.f32)
    # The traced Convert has a mark that keeps its constant in 16 bits at run time.
    widening.input(0).replace_source_output(constant.output(0))
    return widening
