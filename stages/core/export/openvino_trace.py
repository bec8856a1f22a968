"""Traces the float model once, in 16 bits, and records which constant holds which weight.

The constants of matrices keep their names. Those of norms and biases lose them, and may be
reshaped, merged with an equal one, or dropped if they are all 1. So the model is traced with random
markers in their place, by which they are found before their real values are put back.
"""

import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from stages.core.base import artifacts
from stages.core.data.settings import Chat
from stages.core.export import genai_template, openvino_graph, openvino_ir
from stages.core.model import generation_config, loading
from stages.core.quant.artifact import QuantizedModel

_OFFSETS = (0, 1)  # what tracing may have added to a vector


def write(
    folder: Path,
    checkpoint: Path,
    chat: Chat | None = None,
    generation: generation_config.Settings | None = None,
    **notes: Any,
) -> None:
    """Writes the float export. Its manifest has the `constants` that `openvino_graph` replaces."""
    tokenizer = genai_template.tokenizer_to_export(checkpoint, chat or Chat())
    generation = generation or generation_config.with_stops(
        generation_config.read(checkpoint), tokenizer, learns=False
    )
    unmarked: set[str] = set()
    folder.parent.mkdir(parents=True, exist_ok=True)
    while True:
        model = loading.load_mapped(checkpoint)
        head, aliases = loading.head_name(model), _aliases(model)
        values, markers = _mark(model, unmarked)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".trace") as name:
            draft = Path(name)
            openvino_ir.write(draft, model, tokenizer, in_16_bits=True)
            # optimum leaves the file out if it holds, say, a temperature and no `do_sample`.
            artifacts.write_json(draft / generation_config.FILE, generation)
            constants = _locate(draft, aliases, markers)
            located = {names[0] for names, _ in constants.values()}
            # One that was folded into something else must be traced with its real values.
            if lost := markers.keys() - located:
                unmarked |= lost
                continue
            artifacts.write_manifest(draft, constants=constants, head=head)
            openvino_graph.write(folder, draft, QuantizedModel(weights=values))
        artifacts.write_manifest(folder, **notes, constants=constants, head=head)
        return


def _aliases(model: PreTrainedModel) -> dict[str, list[str]]:
    """Returns, for each name of a weight, all its names. A tied one has two."""
    names = defaultdict(list)
    for name, weight in model.named_parameters(remove_duplicate=False):
        names[weight].append(name)
    return {name: own for own in names.values() for name in own}


def _mark(model: nn.Module, unmarked: set[str]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Readies the weights for tracing. Returns the vectors' real values, and their markers."""
    generator, values, markers = torch.Generator().manual_seed(0), {}, {}
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            weight.data = openvino_graph.as_stored(weight.data)
        elif name not in unmarked:
            values[name] = weight.data.float()
            # Multiples of 2⁻¹⁶ from 2 to 3, to which an offset adds without rounding.
            markers[name] = 2 + torch.randint(2**16, weight.shape, generator=generator) / 2**16
            weight.data = markers[name].clone()
    return values, markers


def _locate(
    folder: Path, aliases: dict[str, list[str]], markers: dict[str, Tensor]
) -> dict[str, tuple[list[str], int]]:
    """Returns its weight's names and offset for each constant that has one, by the node's name."""
    by_content = {
        (marker + offset).numpy().tobytes(): ([name], offset)
        for name, marker in markers.items()
        for offset in _OFFSETS
    }
    sizes = {marker.numel() for marker in markers.values()}
    found = {}
    for node in openvino_graph.read(folder).get_ordered_ops():
        if node.get_type_name() == "Constant":
            own = node.get_friendly_name()
            name = own.removeprefix("self.").replace("_openvino_orig_", "")
            small = np.prod(node.get_output_shape(0)) in sizes
            if small and (content := node.data.tobytes()) in by_content:
                found[own] = by_content[content]
            elif name in aliases and name not in markers:
                found[own] = aliases[name], 0
    return found
