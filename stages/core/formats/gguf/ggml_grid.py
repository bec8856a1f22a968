"""What all of llama.cpp's grids have in common: a named type, whose blocks take so many bytes."""

from dataclasses import dataclass

from torch import Tensor

from stages.core.quant.grid import Grid, Levels, P

SUPER_BLOCK = 256


@dataclass(frozen=True)
class GgmlGrid(Grid[P]):
    """Its plain rounding searches for levels too, as llama.cpp's does."""

    name: str
    bits: int  # whole ones
    group_size: int
    block_bytes: int
    even_steps: float  # measured on normal weights, beside `Scheme` in groups of 32

    @property
    def steps(self) -> float:
        return self.even_steps

    def label(self, width: int) -> str:
        return self.name

    def bytes(self, elements: int) -> int:
        return elements // self.block * self.block_bytes

    def span(self, groups: Tensor) -> Levels:
        costs = groups.new_ones(groups.shape[-2:])
        return [part[0] for part in self.fit(groups, costs, self.shared(groups, costs), 1)]
