"""How large a run is: the model's weights and the data's tokens, counted before it starts."""

import copy
import json
import re
from typing import NamedTuple

import torch
from transformers import PreTrainedConfig

from stages.core import paths
from stages.core.data import sizes
from stages.core.data.readers import quotas, row_formats, sources
from stages.core.data.settings import held_out
from stages.core.formats.format import Format
from stages.core.model import batching, blocks, loading, structure
from stages.core.pipeline import pins
from stages.core.pipeline.settings import Params
from stages.core.quant import footprint, schemes

_BYTES_PER_TOKEN = 4


class Work(NamedTuple):
    """Numbers of tokens, with every `auto` worked out."""

    train: int
    held_out: int
    calibration: int
    longest: int  # sequence


class Model:
    """Counts of a model's elements, from its config alone."""

    def __init__(self, config: PreTrainedConfig) -> None:
        self.skeleton = skeleton = loading.skeleton(copy.deepcopy(config))
        self.config, stack = config.get_text_config(), list(blocks.find(skeleton).values())
        self.weights, self.depth = skeleton.num_parameters(), len(stack)
        in_blocks = [sum(weight.numel() for weight in block.parameters()) for block in stack]
        self.block, self.outside = max(in_blocks, default=0), self.weights - sum(in_blocks)
        self.head = (head := skeleton.get_output_embeddings()).weight.numel()
        self.width = head.in_features
        routed = [layer for block in stack for layer in structure.routed(block).items()]
        experts = len({structure.kind_and_number(name)[1] for name, _ in routed}) or 1
        used = (getattr(self.config, key, None) for key in ("num_experts_per_tok", "top_k_experts"))
        idle = 1 - next(filter(None, used), experts) / experts
        self.active = sum(in_blocks) + self.head - idle * sum(w.weight.numel() for _, w in routed)
        self.shapes = [w.weight.shape for block in stack for w in structure.dense(block).values()]
        self.cache = loading.cached_numbers(config)  # of one token

    def least_bytes(self, itemsize: int, tokens: int) -> float:
        """Returns the memory for one sequence through streamed blocks, and for the head in fp32."""
        activations = tokens * batching.activation_bytes(self.config, torch.float32) / 4
        return float(itemsize * (self.outside + 1.5 * self.block + activations) + 4 * self.head)

    def export_bytes(self, entry: Format, p: Params) -> int:
        """Returns about the size of that format's weights."""
        if budget := entry.budget_mb(p.compress):
            return round(min(budget * 1e6, 2 * self.weights))
        if entry.sized_by_shapes:
            menu = entry.grids.menu(
                entry, p, self.skeleton, schemes.inventory_of(self.skeleton), {}
            )
            return menu.other_bytes + (menu.fixed.size if menu.fixed else 0)
        if bits := re.search(r"\d+", entry.variant or ""):  # Scales and wider layers add a bit.
            return int(self.weights) * min(16, int(bits[0]) + 1) // 8
        chosen, named = schemes.assign(self.skeleton, p.compress), self.skeleton.named_parameters()
        return sum(footprint.exported_bytes(w.shape, chosen.get(name)) for name, w in named)


def work_of(config: PreTrainedConfig, p: Params) -> Work:
    """Counts the user's files by their bytes. A data set on the hub is taken to be large enough."""
    suited = sizes.of(config, p.data.seqlen, p.compress.calibration_samples)
    limit = p.data.seqlen if p.data.seqlen != "auto" else loading.context_length(config) or 2**31
    written = suited.answer if p.data.seqlen == "auto" else limit
    tokens, sequences, longest, is_all_read = 0.0, 0.0, suited.window, True
    for source in p.data.sources():
        if source.source == "self" or not paths.locate(source.source).exists():
            is_all_read = False
            continue
        for item in sources.read(pins.Pin("local", source.source), source, p.keeps_documents):
            if isinstance(item, row_formats.Chat):
                text = json.dumps([item.messages, item.tools], ensure_ascii=False, default=str)
                length = min(limit, len(text.encode(errors="replace")) // _BYTES_PER_TOKEN)
                sequences, longest = sequences + 1, max(longest, length)
            else:
                text = item if isinstance(item, str) else item.text
                length = len(text.encode(errors="replace")) // _BYTES_PER_TOKEN
                sequences += length / suited.window
            tokens += length
    usual = tokens / sequences if tokens else written if p.data.source == "self" else suited.window
    need, held = p.training_need, sum(held_out(p.data).values()) * usual
    train = need.sequences * usual + need.calibrations * suited.calibration
    if is_all_read:
        held = min(held, quotas.SMALL_SHARE * tokens)
        train = min(train or tokens, tokens - held)
    train = train or max(tokens, suited.calibration)
    share = sizes.mix_share(p.data.mix, p.data.is_shipped_self)
    own = min(train, (1 - share) * suited.calibration)
    mixed = sizes.mix_tokens(suited.calibration, own, p.keeps_whole_mix) if share else 0
    return Work(round(train), round(held), round(own + mixed), longest)
