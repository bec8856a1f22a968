"""Which weights are tuned and at what rank, and which weights could not be done as asked."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from stages.core.model import structure
from stages.core.quant import planning
from stages.core.quant.settings import Compress
from stages.core.quant.tensor import Scheme

_IN_FLOAT = "left in float: routers, gates, and what is no linear layer or embedding"
_FINE_STEPS = 16  # across a group's span


@dataclass(frozen=True)
class Layout:
    """A quantized matrix, and the rank of its adapter."""

    scheme: Scheme
    shape: Sequence[int]
    rank: int


def is_tuned(scheme: Scheme) -> bool:
    """Whether such a weight learns. A fine one loses too little to be worth its gradient."""
    return scheme.steps < _FINE_STEPS


def of_all(
    schemes: Mapping[str, Scheme], shapes: Mapping[str, Sequence[int]], rank: int
) -> dict[str, Layout]:
    """Returns each weight's layout. A layer's experts divide the rank among them."""
    kinds = {name: (structure.kind_and_number(name)[0], *shapes[name]) for name in schemes}
    experts = Counter(kind for name, kind in kinds.items() if structure.is_expert(name))
    found = {}
    for name, scheme in schemes.items():
        own = min(max(1, rank // max(1, experts[kinds[name]])), *shapes[name])
        found[name] = Layout(scheme, shapes[name], own if is_tuned(scheme) else 1)
    return found


def report(
    layouts: dict[str, Layout], matrices: list[str], embeddings: set[str], asked: Compress
) -> dict[str, list[str]]:
    """Returns the model's weight matrices, listed under a description of what became of them."""
    found = defaultdict(list)
    for name in matrices:
        if layout := layouts.get(name):
            outcome = _outcome(name, layout, embeddings, asked)
            found[f"{layout.scheme.bits}-bit, {outcome}"].append(name)
        else:
            found[_IN_FLOAT].append(name)
    return dict(found)


def _outcome(name: str, layout: Layout, embeddings: set[str], asked: Compress) -> str:
    size, width = layout.scheme.group_size, layout.shape[1]
    if not is_tuned(layout.scheme):
        if name in embeddings:
            return "frozen: embeddings and head"
        if asked.mode == "int8" or is_tuned(planning.four_bits(width, asked)):
            return "frozen"
        return f"frozen: no usable group size divides their width, {size}"
    outcome = f"group size {size}, rank {layout.rank}"
    if asked.group_size != -1 and width % asked.group_size:
        outcome += f"; {asked.group_size} does not divide their width"
    if structure.is_expert(name):
        outcome += "; experts"
    elif layout.rank != asked.lora_rank:
        outcome += f"; too narrow for rank {asked.lora_rank}"
    return outcome
