"""The shapes of each weight's fake quantizer, and which weights could not be done as asked."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from stages.core.model import structure
from stages.core.quant import planning
from stages.core.quant.settings import Compress
from stages.core.quant.tensor import Scheme


@dataclass(frozen=True)
class Layout:
    """The shapes of one weight's fake quantizer."""

    bits: int
    symmetric: bool
    shape: list[int]  # of the weight
    grouped_shape: list[int]  # the same, with its input axis split into [groups, group size]
    scale_shape: list[int]  # `grouped_shape` with 1 for the group size
    rank: int

    @property
    def group_size(self) -> int:
        """How many weights share a scale."""
        return math.prod(self.shape) // math.prod(self.scale_shape)

    @property
    def trainable(self) -> bool:
        """Whether it is tuned. 8-bit weights lose too little to be worth their gradients."""
        return self.bits == 4

    @property
    def scheme(self) -> Scheme:
        """The scheme that the quantizer rounds to."""
        return Scheme(self.bits, self.group_size, self.symmetric)


def of(scheme: Scheme, shape: Sequence[int], rank: int) -> Layout:
    """Returns the layout for a matrix. The adapter's rank is at most the matrix's smaller side."""
    rows, columns = shape
    groups = [columns // scheme.group_size] if scheme.bits == 4 else []
    rank = min(rank, rows, columns) if scheme.bits == 4 else 1
    return Layout(
        scheme.bits,
        scheme.symmetric,
        [rows, columns],
        [rows, *groups, scheme.group_size],
        [rows, *groups, 1],
        rank,
    )


def of_all(
    schemes: Mapping[str, Scheme], shapes: Mapping[str, Sequence[int]], rank: int
) -> dict[str, Layout]:
    """Returns each weight's layout. A layer's experts divide the rank among them."""
    kinds = {name: (structure.kind_and_number(name)[0], *shapes[name]) for name in schemes}
    experts = Counter(kind for name, kind in kinds.items() if structure.is_expert(name))
    return {
        name: of(scheme, shapes[name], max(1, rank // max(1, experts[kinds[name]])))
        for name, scheme in schemes.items()
    }


def report(
    layouts: dict[str, Layout], matrices: list[str], embeddings: set[str], asked: Compress
) -> dict[str, list[str]]:
    """Returns the model's weight matrices, listed under a description of what became of them."""
    fates = defaultdict(list)
    for name in matrices:
        layout = layouts.get(name)
        if layout is None:
            fate = "left in float: routers, gates, and what is no linear layer or embedding"
        elif name in embeddings and not layout.trainable:
            fate = "8-bit, frozen: embeddings and head"
        elif not layout.trainable and (asked.mode == "int8" or not _must_be_8_bit(layout, asked)):
            fate = "8-bit, frozen"
        elif not layout.trainable:
            fate = f"8-bit, frozen: no usable group size divides their width, {layout.group_size}"
        else:
            fate = f"4-bit, group size {layout.group_size}, rank {layout.rank}"
            if asked.group_size != -1 and layout.shape[1] % asked.group_size:
                fate += f"; {asked.group_size} does not divide their width"
            if structure.is_expert(name):
                fate += "; experts"
            elif layout.rank != asked.lora_rank:
                fate += f"; too narrow for rank {asked.lora_rank}"
        fates[fate].append(name)
    return dict(fates)


def _must_be_8_bit(layout: Layout, asked: Compress) -> bool:
    return planning.four_bits(layout.shape[1], asked).bits == 8
