"""Which weights are tuned and at what rank."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median_low
from typing import Any

from stages.core.model import structure
from stages.core.quant.grid import Grid
from stages.core.quant.tensor import Scheme

_MOST_TUNED_BITS = 4


@dataclass(frozen=True)
class Layout:
    """A quantized matrix, and the rank of its adapter."""

    scheme: Scheme
    shape: Sequence[int]
    rank: int


def is_tuned(scheme: Grid[Any]) -> bool:
    """Whether such a weight learns. A fine one loses too little to be worth its gradient."""
    return scheme.bits <= _MOST_TUNED_BITS


def with_tuned_scales(schemes: Mapping[str, Grid[Any]]) -> set[str]:
    """Returns the weights whose scales learn beside frozen codes: at least the coarser half."""
    usual = median_low([scheme.bits for scheme in schemes.values()] or [0])
    return {name for name, scheme in schemes.items() if is_tuned(scheme) or scheme.bits <= usual}


def of_all(
    schemes: Mapping[str, Scheme], shapes: Mapping[str, Sequence[int]], rank: int
) -> dict[str, Layout]:
    """Returns each weight's layout. A layer's experts divide the rank among them."""
    kinds = {name: (structure.kind_and_number(name)[0], *shapes[name]) for name in schemes}
    experts = Counter(kind for name, kind in kinds.items() if structure.is_expert(name))
    layouts = {}
    for name, scheme in schemes.items():
        share = min(max(1, rank // max(1, experts[kinds[name]])), *shapes[name])
        layouts[name] = Layout(scheme, shapes[name], share if is_tuned(scheme) else 1)
    return layouts
