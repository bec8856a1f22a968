"""Writes a model's codes as a GGUF file for llama.cpp, one weight at a time.

GGUF's blocks have 32 weights, so a longer group repeats its scale. Symmetric codes become Q4_0 or
Q8_0 exactly. Asymmetric ones become Q4_1, whose offset is the zero point times the scale in fp16:
that moves a level by at most 0.004 of a step.
"""

import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import gguf
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor
from transformers import PreTrainedConfig

from stages.core.base import artifacts
from stages.core.data import tokenization
from stages.core.errors import UserError
from stages.core.export import gguf_architecture, gguf_vocabulary, openvino_graph
from stages.core.model import generation_config, loading
from stages.core.quant.artifact import QuantizedModel
from stages.core.quant.tensor import QuantizedTensor

FILE = "model.gguf"
BLOCK = 32
_QUANTIZED = {(4, True): Type.Q4_0, (4, False): Type.Q4_1, (8, True): Type.Q8_0}
_FLOATS = {torch.float32: Type.F32, torch.float16: Type.F16, torch.bfloat16: Type.BF16}
_OF_AN_EXPERT = re.compile(r"(?<=\.experts)\.\d+")

Weight = QuantizedTensor | Tensor


def write(folder: Path, checkpoint: Path, model: QuantizedModel, like: Path, name: str) -> None:
    """Writes the file. It gets the tokenizer and the generation config of the export `like`."""
    float_model = model.applied_to(loading.load_mapped(checkpoint))
    config, tokenizer = float_model.config, tokenization.load_tokenizer(like)
    architecture = gguf_architecture.ARCHITECTURES[config.model_type]
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    stacks: dict[str, dict[str, Weight]] = defaultdict(dict)  # Experts go out as one tensor.
    for key, stored in float_model.named_parameters():
        weight = model.tensors.get(key) or _float(key, stored.data)
        stacks[names.get_name(_OF_AN_EXPERT.sub("", key), (".weight", ".bias"))][key] = weight
    if (divisors := gguf_architecture.frequency_divisors(config)) is not None:
        stacks["rope_freqs.weight"]["rope_freqs.weight"] = divisors

    artifacts.clear(folder)
    writer = gguf.GGUFWriter(folder / FILE, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_name(name)
    gguf_architecture.describe(writer, config)
    gguf_vocabulary.describe(writer, tokenizer, generation_config.read(like), config)
    _list_tensors(writer, stacks)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for stack in stacks.values():
        rows = torch.cat([_rows(config, key, weight) for key, weight in stack.items()])
        writer.write_tensor_data(rows.numpy())
    writer.close()
    artifacts.write_manifest(folder, enabled=True)
    print(f"{folder / FILE}: {(folder / FILE).stat().st_size / 1e6:.1f} MB")


def blocks_of(weight: QuantizedTensor) -> Tensor:
    """Returns the bytes of each row: for every 32 codes a scale, any offset, and those codes."""
    codes, repeats = weight.codes().unflatten(-1, (-1, BLOCK)), weight.scheme.group_size // BLOCK
    numbers = [weight.scales]
    if weight.zero_points is not None:
        numbers.append((-weight.scales.float() * weight.zero_points).half())
    header = torch.stack(numbers, -1).repeat_interleave(repeats, -2).view(torch.uint8)
    first, second = codes.chunk(2, -1)
    # 8 bits are signed, and 4 bits pair the two halves of a block.
    packed = codes ^ 0x80 if weight.scheme.bits == 8 else first | second << 4
    return torch.cat([header, packed], -1).flatten(-2)


def _float(name: str, weight: Tensor) -> Tensor:
    """llama.cpp wants vectors and routers in fp32."""
    exact = weight.ndim == 1 or name.endswith(".gate.weight")
    return weight.float() if exact else openvino_graph.as_stored(weight)


def _type(name: str, weight: Weight) -> Any:
    if isinstance(weight, Tensor):
        return _FLOATS[weight.dtype]
    scheme = weight.scheme
    if scheme.group_size % BLOCK or (scheme.bits, scheme.symmetric) not in _QUANTIZED:
        raise UserError(f"GGUF cannot hold {name} as it was quantized. Run `dvc repro`.")
    return _QUANTIZED[scheme.bits, scheme.symmetric]


def _list_tensors(writer: Any, stacks: dict[str, dict[str, Weight]]) -> None:
    counts: Counter[Any] = Counter()
    for name, stack in stacks.items():
        key, first = next(iter(stack.items()))
        kind, shape = _type(key, first), [len(stack)] * bool(_OF_AN_EXPERT.search(key))
        block, size = gguf.GGML_QUANT_SIZES[kind]
        elements = len(stack) * first.shape.numel()
        writer.add_tensor_info(name, [*shape, *first.shape], None, elements // block * size, kind)
        counts[kind] += elements
    most = counts.most_common(1)[0][0].name
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if most == "F32" else f"MOSTLY_{most}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)


def _rows(config: PreTrainedConfig, name: str, weight: Weight) -> Tensor:
    order = gguf_architecture.row_order(config, name, weight.shape[0])
    if isinstance(weight, Tensor):
        return weight[order].contiguous().view(torch.uint8)
    return blocks_of(weight.map(lambda part: part[order]))
