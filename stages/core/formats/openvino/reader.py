"""Reads an OpenVINO export's constants back into the model's weights, without compiling it."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, filterfalse
from operator import itemgetter

import openvino
import torch
from torch import Tensor
from transformers import PreTrainedModel

from stages.core.formats.format import Export
from stages.core.formats.openvino import constants, ir
from stages.core.formats.openvino.constants import Node
from stages.core.model.streaming import Replacements
from stages.core.pipeline import artifacts
from stages.core.quant.artifact import QuantizedModel


def weights(export: Export, model: PreTrainedModel, device: torch.device) -> Replacements:
    """Returns the means to compute each weight that the graphs hold as a constant, in fp32."""
    trace = artifacts.read_manifest(export.prepared / ir.TRACE)
    by_key: dict[str, Node] = {}
    for file in filterfalse(ir.is_tower, ir.files(export.folder)):
        for node in constants.find(openvino.Core().read_model(file)):
            by_key[ir.key(file, node)] = node
    by_name = {node.get_friendly_name(): node for node in by_key.values()}
    quantized, floats = QuantizedModel(), dict[str, Callable[[], Tensor]]()
    shapes = {name: w.shape for name, w in model.named_parameters(remove_duplicate=False)}

    for key, (names, offset) in trace["constants"].items():
        for name in names:
            if f"{name}/scales" in by_name:
                quantized.tensors[name] = constants.decoded(by_name, name, shapes[name][-1])
            elif node := by_name.get(name) or (name == names[0] and by_key.get(key)):
                floats[name] = partial(_floats, node, shapes[name], offset)
            if scale := by_name.get(f"{name}/input_scale"):
                quantized.input_scales[name] = constants.values(scale)
    for key, stack in trace["stacks"].items():
        names = list(chain(*stack))
        rows = [shapes[name][0] for name in names]
        if f"{names[0]}/scales" in by_name:
            whole = constants.decoded(by_name, names[0], shapes[names[0]][-1])
            for name, part in zip(names, _slices(rows), strict=True):
                quantized.tensors[name] = whole.map(itemgetter(part))
        else:
            for name, part in zip(names, _slices(rows), strict=True):
                floats[name] = partial(_floats, by_key[key], shapes[name], 0, part)
    return {**floats, **quantized.replacements(device)}


def size_bytes(export: Export) -> int:
    """Returns the size of the weights, with those of any towers."""
    return ir.size_bytes(export.folder)


def _floats(node: Node, shape: torch.Size, offset: int, rows: slice = slice(None)) -> Tensor:
    return constants.values(node).view(-1, *shape[1:])[rows].float() - offset


def _slices(lengths: list[int]) -> Iterator[slice]:
    start = 0
    for length in lengths:
        yield slice(start, start := start + length)
