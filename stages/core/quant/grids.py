"""What tuning still imports from here. `grid.py` and `even_levels.py` replace it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from stages.core.quant.even_levels import EvenLevels
from stages.core.quant.grid import storable as storable

Grid = EvenLevels
TOP = 15  # the highest level of 4 bits, counted from the lowest


@dataclass(frozen=True)
class Rounded:
    """A weight while it is worked on: unpacked codes, and their levels."""

    codes: Tensor  # int8, split into groups: the multiples of the step
    grid: EvenLevels
    shape: torch.Size  # of the weight
