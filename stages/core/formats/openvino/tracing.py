"""Traces the float model once, in 16 bits, and records which constant holds which weight.

The constants of matrices keep their names. Those of norms and biases lose them, and may be
reshaped, merged with an equal one, or dropped if they are all 1. So the model is traced with random
markers in their place, by which they are found before their real values are put back.

Experts lose their names too, and tracing would hold them all in fp32. Their markers are therefore
thin, wherever the graph does not depend on their width.
"""

import re
import shutil
from collections import defaultdict
from itertools import chain, filterfalse
from pathlib import Path
from typing import Any

import openvino
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from stages.core.data import tokenization
from stages.core.data.served import Served
from stages.core.formats.format import Format, Sizes
from stages.core.formats.openvino import (
    constants,
    exporter,
    genai_check,
    genai_template,
    ir,
    unfusing,
    writer,
)
from stages.core.model import experts, generation_config, huggingface, loading, structure
from stages.core.model.experts import Names
from stages.core.pipeline import artifacts, gpus
from stages.core.pipeline.settings import Params
from stages.core.quant.artifact import QuantizedModel

_OFFSETS = (0, 1)  # what tracing may have added to a vector
_THIN = 16  # the inner width of an expert's marker
# A decoder's Reshape has a constant of at most three numbers, and equal constants are stored once.
_SHAPE_BYTES = 24
Fingerprint = tuple[int, bytes]


def prepare(entry: Format, p: Params, folder: Path, served: Served) -> Sizes:
    """Traces the model into `folder`, and holds that against torch. Returns its `count_bytes`."""
    traced, checkpoint = folder / ir.TRACE, served.checkpoint
    write(traced, checkpoint, served.generation, genai_template.to_export(served))
    notes = artifacts.read_manifest(traced)
    in_torch = writer.torch_logits(checkpoint, QuantizedModel(), gpus.placement(p.runtime).device)
    notes |= genai_check.check(traced, checkpoint, served.chat, in_torch)
    artifacts.write_manifest(traced, **notes)
    return count_bytes(traced, notes)


def write(
    folder: Path,
    checkpoint: Path,
    generation: generation_config.Settings | None = None,
    chat_template: str | dict[str, str] | None = None,
) -> None:
    """Writes the float export. Its manifest has what `ir.replace` needs.

    The generation settings and the chat template are the checkpoint's, unless others are given.
    """
    tokenizer = tokenization.load_tokenizer(checkpoint)
    tokenizer.chat_template = chat_template or tokenizer.chat_template
    generation = generation or generation_config.read(checkpoint)
    # Drafts lie within the output, so that whatever a killed run leaves goes away with that.
    marked, whole = folder / ".marked", folder / ".whole"
    skeleton = loading.skeleton(loading.load_config(checkpoint))
    of_text = structure.tunable(skeleton)
    unmarked: set[str] = set()
    thin = True
    while True:
        model = loading.load_mapped(checkpoint, towers=True)
        head, aliases = loading.head_name(model), _aliases(model, of_text)
        values = {}
        for name, weight in model.named_parameters():
            values[name] = weight.data = ir.as_stored(weight.data)
        stacks = _mark_experts(model, thin)
        markers = _mark_vectors(model, of_text - unmarked)
        artifacts.clear(folder)
        exporter.write(marked, model, tokenizer, in_16_bits=True, checkpoint=checkpoint)
        if stacks:
            unfusing.unfuse_experts(ir.files(marked)[0])
        located, widened = _locate(marked, aliases, markers, stacks)
        # One that was folded into something else must be traced with its real values.
        if lost := markers.keys() - {names[0] for names, _ in located["constants"].values()}:
            unmarked |= lost
            continue
        artifacts.write_manifest(marked, **located, head=head)
        stacked = {name for names in stacks.values() for name in chain(*names)}
        real = QuantizedModel(weights={n: values[n] for n in {*markers, *stacked, *widened}})
        try:
            ir.write(whole, marked, real)
            break
        except RuntimeError:
            if not (stacks and thin):
                raise
            thin = False
    shutil.rmtree(marked)
    for file in list(whole.iterdir()):
        file.replace(folder / file.name)
    whole.rmdir()
    if structure.has_state(skeleton):  # With paging, GenAI recalls a wrong state for some prompts.
        ir.forbid_paging(folder)
    # optimum leaves the file out if it holds, say, a temperature and no `do_sample`.
    artifacts.write_json(folder / generation_config.FILE, generation)
    huggingface.make_portable(folder, checkpoint)
    artifacts.write_manifest(folder, **located, head=head)


def count_bytes(folder: Path, notes: dict[str, Any]) -> dict[str, Any]:
    """Returns the bytes of the export, with any towers in 8 bits, and those of each matrix in it.

    `matrices` has each one's bytes, and the number of constants that hold it. Vectors count each,
    since even equal ones may come to differ. So no export is larger than these figures imply.
    """
    total, matrices = 0, dict[str, list[int]]()
    for file in ir.files(folder):
        graph = openvino.Core().read_model(file)
        if ir.is_tower(file):
            ir.round_tower(graph)
        shapes, unnamed = set(), {}
        for node in constants.find(graph):
            key, size = ir.key(file, node), node.get_byte_size()
            names = notes["constants"].get(key, [[]])[0][:1]
            names += [name for expert in notes["stacks"].get(key, ()) for name in expert]
            if not names:
                unnamed[str(node.get_element_type()), hash(node.data.tobytes())] = size
                continue
            total += size
            if sum(length > 1 for length in node.get_output_shape(0)) > 1:
                shapes.add(tuple(node.get_output_shape(0)))
                for name in names:
                    bytes_, copies = matrices.get(name, (0, 0))
                    matrices[name] = [bytes_ + size // len(names), copies + 1]
        total += sum(unnamed.values()) + _SHAPE_BYTES * len(shapes)
    return {"bytes": total, "matrices": matrices}


def _aliases(model: PreTrainedModel, of_text: set[str]) -> dict[str, list[str]]:
    """Returns each matrix's names, two if it is tied, by any name that its constant may have."""
    names = defaultdict(list)
    for name, weight in model.named_parameters(remove_duplicate=False):
        if weight.ndim > 1 and name in of_text:
            names[weight].append(name)
    aliases = {_bare(name): tied for tied in names.values() for name in tied}
    return aliases | {"weight": names[model.get_input_embeddings().weight]}  # traced on their own


def _bare(name: str) -> str:
    """Returns the name without the modules that the exporter puts around a model, or takes off."""
    return re.sub(r"^((self|model|language_model)\.)+|_openvino_orig_", "", name)


def _mark_vectors(model: nn.Module, names: set[str]) -> dict[str, Tensor]:
    """Puts markers in place of the named vectors, and returns them."""
    generator, markers = torch.Generator().manual_seed(0), {}
    for name, weight in model.named_parameters():
        if weight.ndim == 1 and name in names:
            # Multiples of 2⁻¹⁶ from 2 to 3, to which an offset adds without rounding.
            markers[name] = 2 + torch.randint(2**16, weight.shape, generator=generator) / 2**16
            weight.data = markers[name].clone()
    return markers


def _mark_experts(model: PreTrainedModel, thin: bool) -> dict[Fingerprint, Names]:
    """Stacks markers in place of the experts. Returns what each constant from them would hold."""
    generator, contents = torch.Generator().manual_seed(0), {}
    stacks = [names for *_, names in experts.stacks(model)]
    matrices = [names for names in stacks if names[0][0].endswith("weight")]
    # An expert's layers widen and narrow in turn.
    for up, down in zip(matrices[::2], matrices[1::2], strict=True) if thin else ():
        inner = model.get_parameter(down[0][0]).shape[1]
        for axis, names in enumerate((up, down)):
            for name in chain(*names):
                for weight in model.get_submodule(name.removesuffix(".weight")).parameters():
                    shape = list(weight.shape)
                    if axis < weight.ndim:
                        shape[axis] = shape[axis] * _THIN // inner
                    weight.data = weight.data.new_empty(shape)
    for names in stacks:
        for weight in map(model.get_parameter, chain(*names)):
            weight.data = torch.randn(weight.shape, generator=generator).to(weight.dtype)
        # The exporter may split a stack by its layers, or by its experts.
        for columns in [slice(None), *(slice(n, n + 1) for n in range(len(names[0])))]:
            chosen = [expert[columns] for expert in names]
            for part in [chosen, *([expert] for expert in chosen)]:
                contents[_fingerprint([model.get_parameter(n).data for n in chain(*part)])] = part
    experts.join(model)
    return contents


def _fingerprint(parts: list[Tensor]) -> Fingerprint:
    """Returns what tells the parts, end to end, from any other constant."""
    ends = torch.cat([parts[0].reshape(-1)[:_THIN], parts[-1].reshape(-1)[-_THIN:]])
    return sum(part.numel() for part in parts), ends.float().numpy().tobytes()


def _locate(
    folder: Path,
    aliases: dict[str, list[str]],
    markers: dict[str, Tensor],
    stacks: dict[Fingerprint, Names],
) -> tuple[dict[str, Any], set[str]]:
    """Returns the manifest's `constants` and `stacks`, and the matrices that are now fp32."""
    by_content = {
        (marker + offset).numpy().tobytes(): ([name], offset)
        for name, marker in markers.items()
        for offset in _OFFSETS
    }
    sizes = {marker.numel() for marker in markers.values()}
    located: dict[str, Any] = {"constants": {}, "stacks": {}}
    widened = set()
    for file in filterfalse(ir.is_tower, ir.files(folder)):
        for node, held in constants.find_floats(openvino.Core().read_model(file)):
            key = ir.key(file, node)
            if held.numel() in sizes and (content := node.data.tobytes()) in by_content:
                located["constants"][key] = by_content[content]
            elif stack := stacks.get(_fingerprint([held])):
                located["stacks"][key] = stack
            elif names := aliases.get(_bare(node.get_friendly_name())):
                located["constants"][key] = names, 0
                widened |= {names[0]} if held.dtype == torch.float32 else set()
    return located, widened
