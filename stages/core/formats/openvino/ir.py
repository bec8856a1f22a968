"""Makes an export out of the traced float graphs, by replacing the constants of their weights.

A text model is one graph. A multimodal one has several for its language model, and its towers'.
"""

import json
import math
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import openvino
import torch
from openvino import Type, opset13
from torch import Tensor

from stages.core.errors import UserError
from stages.core.formats.openvino import constants as nodes
from stages.core.formats.openvino.constants import Node
from stages.core.model.experts import Names
from stages.core.pipeline import artifacts
from stages.core.quant import grid
from stages.core.quant.artifact import QuantizedModel
from stages.core.quant.tensor import Scheme

TRACE = "float"  # the folder of the float export, among what is prepared
XML = "openvino_model.xml"
_LANGUAGE_MODEL = "openvino_language_model.xml"
_OF_THE_TEXT = (XML, _LANGUAGE_MODEL, "openvino_text_embeddings")


def files(folder: Path) -> list[Path]:
    """Returns the graphs of the model, without those of its tokenizer. The main one is first."""
    graphs = sorted(folder.glob("openvino*_model.xml"))
    return sorted(graphs, key=lambda file: file.name not in (XML, _LANGUAGE_MODEL))


def is_tower(file: Path) -> bool:
    """Whether the graph serves only images or sound."""
    return not file.name.startswith(_OF_THE_TEXT)


def is_multimodal(folder: Path) -> bool:
    """Whether the export takes images too."""
    return (folder / _LANGUAGE_MODEL).exists()


def key(file: Path, node: Node) -> str:
    """Returns the name of a constant among those of all graphs."""
    prefix = "" if file.name in (XML, _LANGUAGE_MODEL) else f"{file.stem}:"
    return prefix + str(node.get_friendly_name())


def write(folder: Path, traced: Path, model: QuantizedModel) -> None:
    """Writes to `folder` what `tracing` wrote to `traced`, with the weights of `model`.

    If any of those are quantized, the towers go out in 8 bits.
    """
    changed = [file for file in files(traced) if model.tensors or not is_tower(file)]
    names = [file.with_suffix(suffix).name for file in changed for suffix in (".xml", ".bin")]
    notes = artifacts.link(traced, folder, without=tuple(names))
    graphs = {file: openvino.Core().read_model(file) for file in changed}
    shared = replace(graphs, notes, model, folder)
    for file, graph in graphs.items():
        if is_tower(file):
            round_tower(graph)
        if model.tensors and graph.has_rt_info(["runtime_options", "KV_CACHE_PRECISION"]):
            # As in optimum's quantized models, the runtime may then compress the KV cache too.
            options = graph.get_rt_info("runtime_options").value
            del options["KV_CACHE_PRECISION"]
            graph.set_rt_info(options, "runtime_options")
        graph.validate_nodes_and_infer_types()
        openvino.save_model(graph, folder / file.name, compress_to_fp16=False)
    del shared
    if notes["head"] in model.tensors | model.weights:
        config = json.loads((folder / "config.json").read_bytes())
        (folder / "config.json").unlink()  # It is a link to the float model's.
        artifacts.write_json(folder / "config.json", config | {"tie_word_embeddings": False})


def read(folder: Path) -> Any:
    """Returns the language model's graph, with its constants as maps of their file."""
    return openvino.Core().read_model(files(folder)[0])


def forbid_paging(folder: Path) -> None:
    """Makes GenAI run the model with its own attention, as it does with any that it cannot page.

    Paging removes the attention mask, which it cannot do once an output depends on that.
    """
    graph, file = read(folder), files(folder)[0]
    length = opset13.reduce_sum(graph.input("attention_mask"), np.array([1]))
    length.output(0).get_tensor().set_names({"attended_tokens"})
    graph.add_results([opset13.result(length)])
    save_over(graph, file)


def save_over(graph: Any, file: Path) -> None:
    """Replaces the IR that `graph` was read from, and whose weights it still maps."""
    with tempfile.TemporaryDirectory(dir=file.parent, prefix=".") as draft:
        openvino.save_model(graph, Path(draft, file.name), compress_to_fp16=False)
        for written in Path(draft).iterdir():
            written.replace(file.with_name(written.name))


def replace(
    graphs: dict[Path, Any], notes: dict[str, Any], model: QuantizedModel, scratch: Path
) -> list[Tensor]:
    """Puts the weights of `model` into the graphs. Returns the tensors whose memory they share.

    For the `key` of each node, the trace's `notes` have `constants`: the names of its weight, and
    the number that tracing added to it, as Gemma's norms add 1. A tied weight has two names, of
    which one is the `head`. Or they have `stacks`: the names of the experts' weights in it.
    """
    wanted, head = model.tensors.keys() | model.weights.keys(), notes["head"]
    kept: list[Tensor] = []
    placed: set[str] = set()
    for file, node in [(f, n) for f, graph in graphs.items() for n in nodes.find(graph)]:
        if (stack := notes.get("stacks", {}).get(key(file, node))) and stack[0][0] in wanted:
            new = _stack(node, stack, model, kept, scratch)
            for port in nodes.consumers(node):
                port.replace_source_output(new.output(0))
            placed.update(*stack)
        names, offset = notes["constants"].get(key(file, node), ([], 0))
        made: dict[str, Node] = {}
        split = len(names) > 1 and head in wanted.intersection(names)
        for port in nodes.consumers(node) if wanted.intersection(names) else ():
            reader = port.get_node()
            name = head if split and reader.get_type_name() == "MatMul" else names[0]
            if name not in wanted:
                continue
            if name not in made and name in model.tensors:
                made[name] = nodes.decoder(name, model.tensors[name])
            elif name not in made:
                weight = model.weights[name]
                weight = as_stored(weight) if weight.ndim > 1 else weight.float() + offset
                shaped = weight.reshape(tuple(node.get_output_shape(0)))
                made[name] = nodes.floats(name if split else node.get_friendly_name(), shaped, kept)
            port.replace_source_output(made[name].output(0))
            if name in model.input_scales:
                factors = model.input_scales[name].float().numpy()
                factors = opset13.constant(factors, name=f"{name}/input_scale")
                scaled = opset13.multiply(reader.input_value(0), factors)
                reader.input(0).replace_source_output(scaled.output(0))
        placed |= made.keys()
    if missing := sorted(wanted - placed):
        raise UserError(
            f"the traced graph has no constant for {missing[0]}, so it cannot be replaced. "
            "Install the packages in requirements.txt, or choose another architecture."
        )
    return kept


def _stack(
    old: Node, names: Names, model: QuantizedModel, kept: list[Tensor], scratch: Path
) -> Node:
    """Returns the experts' weights or biases as one constant, with the leading axes of `old`."""
    flat, shape = [name for expert in names for name in expert], list(old.get_output_shape(0))
    if flat[0] in model.tensors:
        stacked = grid.joined([model.tensors[name] for name in flat])
        return nodes.decoder(flat[0], stacked.map(lambda t: t.unflatten(0, (*shape[:-2], -1))))
    first = model.weights[flat[0]]
    if first.ndim == 1:
        whole = torch.cat([model.weights[name].float() for name in flat]).view(*shape[:-1], -1)
        return nodes.floats(old.get_friendly_name(), whole, kept)
    # All float experts together are nearly the whole model, so they wait in a file.
    with tempfile.NamedTemporaryFile(dir=scratch, prefix=".") as file:
        size, dtype = len(flat) * first.numel(), as_stored(first).dtype
        os.posix_fallocate(file.fileno(), 0, size * dtype.itemsize)  # A full disk kills a mapper.
        whole = torch.from_file(file.name, shared=True, size=size, dtype=dtype)
    for place, name in zip(whole.view(-1, *first.shape), flat, strict=True):
        place.copy_(model.weights[name])
    return nodes.floats(old.get_friendly_name(), whole.view(*shape[:-2], -1, first.shape[1]), kept)


def round_tower(graph: Any) -> None:
    """Rounds the matrices of linear layers and embeddings to 8 bits, with a scale for each row."""

    def by_rows(port: Any) -> bool:
        reader = port.get_node()
        if reader.get_type_name() == "MatMul":
            return bool(port.get_index() == 1 and reader.get_attributes()["transpose_b"])
        return bool(reader.get_type_name() == "Gather" and port.get_index() == 0)

    for node, weight in nodes.find_floats(graph):
        if weight.ndim == 2 and all(map(by_rows, ports := nodes.consumers(node))):
            rounded = grid.round_to_nearest(weight, Scheme(8, weight.shape[1], symmetric=False))
            new = nodes.decoder(node.get_friendly_name(), rounded)
            for port in ports:
                port.replace_source_output(new.output(0))


def as_stored(weight: Tensor) -> Tensor:
    """Returns a float weight as an export holds it: a matrix in 16 bits, and a vector unrounded."""
    return weight.half() if weight.ndim > 1 and weight.dtype == torch.float32 else weight


def four_bit_elements(folder: Path) -> int:
    """Returns how many numbers the IR stores in 4 bits."""
    narrow = (n for n in nodes.find(read(folder)) if n.get_element_type() in (Type.u4, Type.i4))
    return sum(math.prod(node.get_output_shape(0)) for node in narrow)


def size_bytes(folder: Path) -> int:
    """Returns the size of the model's weights, with those of any towers."""
    return sum(file.with_suffix(".bin").stat().st_size for file in files(folder))


def tower_bytes(folder: Path) -> int:
    """Returns the size of the weights that serve only images or sound."""
    return sum(file.with_suffix(".bin").stat().st_size for file in filter(is_tower, files(folder)))
