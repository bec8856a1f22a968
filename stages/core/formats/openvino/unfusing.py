"""Gives the experts' gate and up projections a product each, where the exporter has fused them.

Only then does the runtime know them as experts. Otherwise it widens all their weights to fp32, and
runs every expert on every token.
"""

from pathlib import Path

import openvino
from openvino import opset13
from torch import Tensor

from stages.core.formats.openvino import constants, ir
from stages.core.formats.openvino.constants import Node


def unfuse_experts(file: Path) -> None:
    """Rewrites the graph, if it has any such experts."""
    graph, kept = openvino.Core().read_model(file), list[Tensor]()
    for split in graph.get_ordered_ops():
        if (stack := _stack_before(split)) is None:
            continue
        inputs = split.input_value(0).get_node().input_value(0)
        for number, half in enumerate(constants.values(stack).chunk(2, 1)):
            weights = constants.floats(f"{stack.get_friendly_name()}/{number}", half, kept)
            split.output(number).replace(opset13.matmul(inputs, weights, False, True).output(0))
    if kept:
        ir.save_over(graph, file)


def _stack_before(split: Node) -> Node | None:
    """Returns the constant, [experts, rows, columns], of a product that this node halves."""
    if split.get_type_name() not in ("Split", "VariadicSplit") or split.get_output_size() != 2:
        return None
    product = split.input_value(0).get_node()
    if product.get_type_name() != "MatMul" or not product.get_attributes()["transpose_b"]:
        return None
    stack = product.input_value(1).get_node()
    while stack.get_type_name() == "Convert":
        stack = stack.input_value(0).get_node()
    if stack.get_type_name() != "Constant" or len(shape := stack.get_output_shape(0)) != 3:
        return None
    widths = (output.get_partial_shape()[2] for output in split.outputs())
    return stack if all(width == shape[1] // 2 for width in widths) else None
