"""What goes from the checkpoint into a GGUF file past GPTQ: experts in MXFP4, and a draft head."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from stages.core.formats.gguf import families, packing, tensors
from stages.core.formats.gguf.grids import GRIDS
from stages.core.formats.gguf.tensors import Entry
from stages.core.model import blocks, dequantizing, experts, loading, unloaded
from stages.core.quant.grid import round_to_nearest

MXFP4 = "MXFP4"
_LEVELS = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_BLOCK_BYTES = 17  # an exponent, and 32 codes
_ROWS_APART = 61  # An adapter changes every row of a matrix, so a few of them show it.
# By the start of the file's name, a draft head's types, of which it gets the first that fits. No
# calibration reaches it, and under 4 bits plain rounding would spoil its guesses.
_DRAFT_TYPES = {"F1": (), "Q8": ("Q8_0",), "Q6": ("Q6_K", "Q8_0"), "Q5": ("Q5_K", "Q5_0")}
_IN_4_BITS = ("Q4_K", "IQ4_NL")
_OF_THE_DRAFT = re.compile(r"(?:model\.)?mtp\.(?:layers\.0\.)?(.+)")


@dataclass(frozen=True)
class Carried:
    """Its tensors are maps of the checkpoint's files."""

    mxfp4: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)  # codes and exponents
    draft: dict[str, Tensor] = field(default_factory=dict)  # as a block after the model's last
    draft_names: tuple[str, ...] = ()  # in the checkpoint

    def weights(self, model: PreTrainedModel) -> dict[str, Tensor]:
        """Returns the model's weights, and then the draft head's."""
        return tensors.weights_of(model) | self.draft

    def entries(self, model: PreTrainedModel) -> dict[str, Entry]:
        """Returns the file's tensors for all those."""
        return tensors.of_weights(model.config.get_text_config(), self.weights(model))

    def type_of(self, name: str, entry: Entry, kind: str) -> str | None:
        """Returns the tensor's type in a file of that `kind`, if it is carried and not in float."""
        if all(source in self.mxfp4 for source in entry.sources):
            return MXFP4
        if entry.sources[0] not in self.draft or not tensors.is_matrix(name, entry):
            return None
        types = _DRAFT_TYPES.get(kind[:2], _IN_4_BITS)
        return next((chosen for chosen in types if not entry.run % GRIDS[chosen].block), None)

    def rows(self, source: str, kind: str, device: torch.device) -> Tensor:
        """Returns the bytes of each row of a weight, in the type that `type_of` gave."""
        if kind != MXFP4:
            grid: Any = GRIDS[kind]
            return packing.rows(round_to_nearest(self.draft[source].to(device), grid))
        # The checkpoint has neighbours in a byte, and the file has codes that lie 16 apart.
        codes, exponents = (part.to(device) for part in self.mxfp4[source])
        low, high = torch.stack([codes & 15, codes >> 4], -1).flatten(-2).chunk(2, -1)
        return torch.cat([exponents[..., None], low | high << 4], -1).flatten(-2)


NOTHING = Carried()


def of(checkpoint: Path, tunes_experts: bool = False, with_draft: bool = True) -> Carried:
    """Returns what the checkpoint has. If the run `tunes_experts`, they must be rounded anew."""
    stored = {} if tunes_experts else dequantizing.mxfp4(checkpoint)
    weights = tensors.weights_of(loading.load_mapped(checkpoint)) if stored else {}
    mxfp4 = {name: parts for name, parts in stored.items() if _holds(weights[name], *parts)}
    config = loading.load_config(checkpoint)
    if not (with_draft and families.of(config.get_text_config()).drafts):
        return Carried(mxfp4)
    return Carried(mxfp4, *_draft(unloaded.draft_head(checkpoint, False), loading.skeleton(config)))


def decoded_mxfp4(held: Tensor) -> Tensor:
    """Returns the weight in fp32, given what `Carried.rows` gave."""
    exponents, codes = held.unflatten(-1, (-1, _BLOCK_BYTES)).split([1, _BLOCK_BYTES - 1], -1)
    levels = torch.tensor([*_LEVELS, *(-level for level in _LEVELS)], device=held.device)
    values = levels[torch.cat([codes & 15, codes >> 4], -1).int()]
    return torch.flatten(values * (exponents.float() - 127).exp2(), -2)


def _holds(weight: Tensor, codes: Tensor, exponents: Tensor) -> bool:
    """Whether no adapter has been merged into the weight since it was read from these."""
    rows = dequantizing.of_mxfp4(codes[::_ROWS_APART], exponents[::_ROWS_APART])
    return torch.equal(rows.to(weight.dtype), weight[::_ROWS_APART])


def _draft(
    stored: dict[str, Tensor], model: PreTrainedModel
) -> tuple[dict[str, Tensor], tuple[str, ...]]:
    """Returns the head and its names in the checkpoint, or nothing if llama.cpp cannot run it.

    It runs one block like the model's with full attention, behind a layer that joins a token's
    embedding to the hidden state before it.
    """
    config = model.config.get_text_config()
    if "full_attention" not in config.layer_types:
        return {}, ()
    block = list(blocks.find(model).values())[config.layer_types.index("full_attention")]
    shapes: dict[str, tuple[int, ...]] = {n: w.shape for n, w in block.named_parameters()}
    width = config.hidden_size
    norms = ("pre_fc_norm_embedding.weight", "pre_fc_norm_hidden.weight", "norm.weight")
    shapes |= {"fc.weight": (width, 2 * width)} | dict.fromkeys(norms, (width,))
    weights, names = {}, {}
    for match in filter(None, map(_OF_THE_DRAFT.fullmatch, stored)):
        for name, weight in _unstacked(match[1], stored[match[0]]).items():
            weights[name], names[name] = weight, match[0]
    if any(name not in weights or weights[name].shape != shape for name, shape in shapes.items()):
        return {}, ()
    draft = {f"model.layers.{config.num_hidden_layers}.{name}": weights[name] for name in shapes}
    return draft, tuple(dict.fromkeys(names[name] for name in shapes))


def _unstacked(name: str, weight: Tensor) -> dict[str, Tensor]:
    """Some checkpoints have a draft head's experts in stacks, and others each by itself."""
    prefix, _, stack = name.rpartition(".")
    layers = {experts.UP: ("gate_proj", "up_proj"), experts.DOWN: (experts.DOWN,)}.get(stack)
    if not layers:
        return {name: weight}
    return {
        f"{prefix}.{number}.{layer}.weight": part
        for number, expert in enumerate(weight)
        for layer, part in zip(layers, expert.chunk(len(layers)), strict=True)
    }
