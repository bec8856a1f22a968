"""The matrices that can be quantized, with all that a plan needs to know of each."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np

from stages.core.quant.grid import Grid

MEASURED_GROUPS = (32, 64, 128, -1)  # -1 is a whole row
MEASURED_STEPS = 15  # even ones, across a group's span


@dataclass(frozen=True)
class Matrix:
    """One weight. `tokens` are the head and the embeddings of tokens; a `table` is any other."""

    rows: int
    columns: int
    role: Literal["linear", "tokens", "table"]
    stack: str  # a name that it shares with the experts that an export holds in one constant
    fused: str = ""  # a name that it shares with the layers that read the same input
    # The KL that `MEASURED_STEPS` add in each of the `MEASURED_GROUPS`: with GPTQ, and without.
    kl: list[list[float]] | None = None

    def predicted_kl(self, grid: Grid[Any], gptq: bool) -> float:
        """Returns the KL that the grid adds, or 0 if the matrix was not measured."""
        if self.kl is None:
            return 0.0
        sizes = [min(size, self.columns) if size > 0 else self.columns for size in MEASURED_GROUPS]
        measured = np.interp(np.log(grid.group_size), np.log(sizes), self.kl[not gptq])
        return float(measured) * (MEASURED_STEPS / grid.steps) ** 2


Inventory = dict[str, Matrix]  # by the weight's name


def described(inventory: Inventory) -> dict[str, Any]:
    """Returns it as JSON values."""
    return {name: asdict(matrix) for name, matrix in inventory.items()}


def parse(values: dict[str, Any]) -> Inventory:
    """Undoes `described`."""
    return {name: Matrix(**fields) for name, fields in values.items()}
