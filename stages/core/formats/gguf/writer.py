"""Writes a model as a GGUF file for llama.cpp, one tensor at a time."""

import math
import re
import tempfile
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from stages.core.data.examples import Examples
from stages.core.data.served import Served
from stages.core.formats.format import Export
from stages.core.formats.gguf import (
    FILE,
    architecture,
    carried,
    families,
    ollama,
    packing,
    projector,
    tensors,
    vocabulary,
)
from stages.core.formats.gguf.carried import Carried
from stages.core.formats.gguf.tensors import Entry
from stages.core.formats.gguf.tensors import is_matrix as is_matrix
from stages.core.model import devices, generation_config, loading
from stages.core.pipeline.settings import Params
from stages.core.quant.artifact import QuantizedModel
from stages.core.quant.tensor import QuantizedTensor


@dataclass(frozen=True)
class Header:
    """What a file says besides its model's weights and architecture."""

    name: str
    tokenizer: PreTrainedTokenizerBase
    generation: generation_config.Settings


def header_of(served: Served) -> Header:
    """Returns that of the run's files."""
    projector.frame_images(tokenizer := served.exported_tokenizer(), served.checkpoint)
    return Header(served.name, tokenizer, served.generation)


def write(
    export: Export, p: Params, quantized: QuantizedModel, examples: Examples, device: torch.device
) -> dict[str, Any]:
    """Writes the file, any towers' beside it, and the Modelfile with which Ollama takes it."""
    checkpoint, file, kind = export.served.checkpoint, export.folder / FILE, export.entry.variant
    model, header = loading.load_mapped(checkpoint), header_of(export.served)
    extra = carried.of(checkpoint)
    write_file(file, model, quantized, header, kind or "", device, extra)
    text = ollama.modelfile(header.tokenizer, header.generation, model.config.get_text_config())
    (export.folder / ollama.FILE).write_text(text, encoding="utf-8")
    notes = projector.deliver(export)
    sources = [source for entry in tensors.of(model).values() for source in entry.sources]
    notes["written"] += [*sources, *extra.draft_names]
    return notes | ({"draft_head": True} if extra.draft else {})


def write_file(
    file: Path,
    model: PreTrainedModel,
    changes: QuantizedModel,
    header: Header,
    kind: str = "",
    device: torch.device = devices.CPU.device,
    extra: Carried = carried.NOTHING,
) -> None:
    """Writes the mapped `model` with its `changes`. `kind` is llama.cpp's name for the whole.

    The bytes of each tensor are laid out on `device`.
    """
    entries, weights = extra.entries(changes.applied_to(model)), extra.weights(model)
    rounded: dict[str, Any] = changes.tensors

    def blocks(name: str) -> Any:
        weight = rounded[name]
        return packing.of_even_codes(weight) if isinstance(weight, QuantizedTensor) else weight

    def type_of(name: str, entry: Entry) -> str:
        if (first := entry.sources[0]) in rounded:
            return str(blocks(first).scheme.name)
        is_tuned = not changes.weights.keys().isdisjoint(entry.sources)
        as_carried = None if is_tuned else extra.type_of(name, entry, kind)
        return as_carried or float_type(name, entry, weights[first])

    def rows(source: str, entry: Entry, stored_as: str) -> Tensor:
        if source in rounded:
            return packing.rows(blocks(source).map(lambda part: part.to(device))).cpu()
        if stored_as in tensors.FLOATS:
            return entry.of_floats(weights[source]).to(tensors.FLOATS[stored_as])
        return extra.rows(source, stored_as, device).cpu()

    types = {name: type_of(name, entry) for name, entry in entries.items()}
    writer = _opened(file, model, header, extra, types, kind)
    for name, entry in entries.items():
        parts = [entry.arranged(rows(source, entry, types[name])) for source in entry.sources]
        writer.write_tensor_data(torch.cat(parts).view(torch.uint8).numpy())
    for values in architecture.constants(model.config.get_text_config()).values():
        writer.write_tensor_data(values.numpy())
    writer.close()


def float_type(name: str, entry: Entry, weight: Tensor) -> str:
    """Returns the type of a tensor that is not quantized."""
    if not is_matrix(name, entry):
        return "F32"
    return "BF16" if weight.dtype == torch.bfloat16 else "F16"


def tensor_bytes(shape: tuple[int, ...], kind: str) -> int:
    """Returns what a tensor of that type takes in a file, with its padding."""
    block, size = gguf.GGML_QUANT_SIZES[Type[kind]]
    return int(
        gguf.GGUFWriter.ggml_pad(math.prod(shape) // block * size, gguf.GGUF_DEFAULT_ALIGNMENT)
    )


def header_bytes(model: PreTrainedModel, header: Header, extra: Carried) -> int:
    """Returns what a file takes besides the tensors of `extra.entries`."""
    with tempfile.TemporaryDirectory() as folder:
        _opened(file := Path(folder, FILE), model, header, extra, {}, "").close()
        constants = architecture.constants(model.config.get_text_config()).values()
        padded = file.stat().st_size + gguf.GGUF_DEFAULT_ALIGNMENT
        return int(padded + sum(tensor_bytes(values.shape, "F32") for values in constants))


def _opened(
    file: Path,
    model: PreTrainedModel,
    header: Header,
    extra: Carried,
    types: Mapping[str, str],
    kind: str,
) -> Any:
    """Returns a writer that has written all but the tensors' data."""
    config = model.config.get_text_config()
    writer = gguf.GGUFWriter(file, gguf.MODEL_ARCH_NAMES[families.of(config).architecture])
    # llama.cpp changes the tokenizer of any model that has "phi3" or "phi-3" in its name.
    writer.add_name(re.sub(r"(?i)(?<=phi)-?(?=3)", " ", header.name))
    architecture.describe(writer, model.config, draft_blocks=int(bool(extra.draft)))
    vocabulary.describe(writer, header.tokenizer, header.generation, config)
    shapes = {name: entry.shape for name, entry in extra.entries(model).items()}
    shapes |= {name: values.shape for name, values in architecture.constants(config).items()}
    counts: Counter[str] = Counter()
    for name, shape in shapes.items():
        stored_as = Type[types.get(name, "F32")]
        block, size = gguf.GGML_QUANT_SIZES[stored_as]
        writer.add_tensor_info(name, shape, None, math.prod(shape) // block * size, stored_as)
        counts[stored_as.name] += math.prod(shape)
    kind = kind or counts.most_common(1)[0][0]
    known = gguf.LlamaFileType.__members__
    names = (f"MOSTLY_{kind}{suffix}" for suffix in ("", "_M", "_MOE"))
    writer.add_file_type(next((known[name] for name in names if name in known), 0))
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    return writer
