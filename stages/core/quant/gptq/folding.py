"""Column scales: they give the inputs that matter finer levels, and cost no bytes.

A layer's columns are multiplied by the scales before rounding. The inverse is folded into what
makes its input: a norm's weight, or the rows of the linear layer before it. Where that leaves the
model's outputs unchanged is found by trying it, so no architecture is named here.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from transformers import PreTrainedModel

from stages.core.data.batches import Batch
from stages.core.model import blocks, devices, forward, streaming, structure, wrappers

# The powers come from runs on validation text.
_COST_POWER, _SIZE_POWER = 0.14, 0.3
_LARGEST = 8.0
_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Fold:
    """Where the inverse of some layers' column scales goes."""

    source: str  # the norm or linear layer, by its name in the block
    rows: Tensor  # for each column, the source's output that it reads; heads may share one
    offset: int = 0  # what the source adds to its weight, as Gemma's norms add 1

    def shared(self, values: Tensor) -> Tensor:
        """Returns one value for each column: the mean over all that read the same output."""
        rows = devices.moved(self.rows, values.device)
        same = torch.zeros(int(self.rows.max()) + 1, device=values.device)
        return same.index_put_((rows,), values, accumulate=True)[rows] * self._share()

    def factors(self, source: Tensor, scales: Tensor) -> Tensor:
        """Returns what each row of the source's weight is to be multiplied by."""
        rows = devices.moved(self.rows, scales.device)
        return scales.new_ones(len(source)).index_put_((rows,), 1 / scales)

    def vectors(self, block: nn.Module, scales: Tensor) -> dict[str, Tensor]:
        """Returns the source's new vectors by their names: a norm's weight, and any bias."""
        vectors = {}
        for key, vector in block.get_submodule(self.source).named_parameters():
            if vector.ndim == 1:
                offset = self.offset if key == "weight" else 0
                vectors[f"{self.source}.{key}"] = (vector + offset) * self.factors(
                    vector, scales
                ) - offset
        return vectors

    def exact(self, norm: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        """Returns the nearest scales that leave a norm's weight with values that `dtype` holds."""
        whole = norm + self.offset
        exact = whole / ((whole / scales - self.offset).to(dtype).float() + self.offset)
        return torch.where(exact.isfinite() & (exact > 0), exact, 1.0)

    def _share(self) -> float:
        return len(self.rows.unique()) / len(self.rows)


Folds = dict[tuple[str, ...], Fold]  # of one block, by the layers that read the input


def column_scales(costs: Tensor, sizes: Tensor) -> Tensor:
    """Returns scales near 1, from the cost of an error in each column and its squared weights."""
    return _product((_COST_POWER, costs), (-_SIZE_POWER, sizes))


def input_scales(squares: Tensor, slopes: Tensor) -> Tensor:
    """Returns the scales that suit rounded inputs, from their squares and their gradients'.

    A group's step grows with the sum of its squares, and its cost with that of the gradients'.
    The product of the two sums is least when each channel has the same share of both.
    """
    return _product((0.25, squares), (-0.25, slopes))


def _product(*powers: tuple[float, Tensor]) -> Tensor:
    logs = sum(
        power * values.clamp(min=1e-6 * values.mean() + 1e-30).log() for power, values in powers
    )
    assert isinstance(logs, Tensor)
    return (logs - logs.mean()).exp().clamp(1 / _LARGEST, _LARGEST)


@torch.no_grad()
def find(model: PreTrainedModel, batch: Batch, device: torch.device) -> dict[str, Folds]:
    """Returns each block's folds, by its name. There are none if all together change the model."""
    folds: dict[str, Folds] = {}
    known: dict[object, Folds] = {}
    probe = blocks.probe(batch)

    def folded(name: str, stored: nn.Module, given: Tensor, *args: Any, **kwargs: Any) -> Any:
        block, call = streaming.copy_of(stored, device), blocks.Call(args, kwargs)
        hidden = devices.moved(given, device)
        outputs: list[Tensor] = []
        groups = blocks.by_input(
            structure.dense(block), lambda: outputs.append(call(block, hidden.clone()))
        )

        def holds(weights: dict[str, Tensor]) -> bool:
            output = call(partial(_run, block, weights), hidden.clone())
            return forward.relative_error(output - hidden, outputs[0] - hidden) < _TOLERANCE

        # A block is usually built as an earlier one was, which saves the search.
        kind = tuple((key, weight.shape) for key, weight in block.named_parameters())
        if kind not in known or not holds(_scaled(block, known[kind])):
            known[kind] = _search(block, groups, holds)
        folds[name] = known[kind]
        scaled = partial(_run, block, _scaled(block, folds[name]))
        return streaming.run_on(device, scaled, given, *args, **kwargs)

    expected = forward.hidden_states(model, probe)
    with wrappers.wrapping(model, {name: partial(folded, name) for name in blocks.find(model)}):
        error = forward.relative_error(forward.hidden_states(model, probe), expected)
    return folds if error < _TOLERANCE else {}


def _run(block: nn.Module, weights: dict[str, Tensor], *args: Any, **kwargs: Any) -> Any:
    return functional_call(block, weights, args, kwargs)


def _search(
    block: nn.Module, groups: list[tuple[str, ...]], holds: Callable[[dict[str, Tensor]], bool]
) -> Folds:
    folds: Folds = {}
    for layers in groups:
        trials = (folds | {layers: fold} for fold in _candidates(block, layers, groups, folds))
        folds = next((trial for trial in trials if holds(_scaled(block, trial))), folds)
    return folds


def _scaled(block: nn.Module, folds: Folds) -> dict[str, Tensor]:
    """Returns the weights that the folds change, with random scales."""
    generator, changed = torch.Generator().manual_seed(0), dict[str, Tensor]()

    def weight(layer: str) -> Tensor:
        return changed.get(f"{layer}.weight", block.get_parameter(f"{layer}.weight"))

    for layers, fold in folds.items():
        scales = fold.shared(2 ** torch.randn(len(fold.rows), generator=generator))
        scales = devices.moved(scales, weight(layers[0]).device)
        changed |= {f"{layer}.weight": weight(layer) * scales for layer in layers}
        if (source := weight(fold.source)).ndim == 2:
            changed[f"{fold.source}.weight"] = source * fold.factors(source, scales)[:, None]
        changed |= fold.vectors(block, scales)
    return changed


def _candidates(
    block: nn.Module, layers: tuple[str, ...], groups: list[tuple[str, ...]], taken: Folds
) -> Iterator[Fold]:
    """Yields what might make the input of `layers`, the likeliest first."""
    width, branch = block.get_submodule(layers[0]).in_features, layers[0].partition(".")[0]
    assert isinstance(width, int)
    columns, used = torch.arange(width), {fold.source for fold in taken.values()}
    before = [name for group in groups[: groups.index(layers)] for name in group]
    for name in reversed([layer for layer in before if layer.startswith(f"{branch}.")]):
        count = len(block.get_parameter(f"{name}.weight"))
        if name in used:
            continue
        # A fused layer has the values, or the MLP's linear half, in its last rows.
        if count >= width:
            yield Fold(name, count - width + columns)
        attention = block.get_submodule(name.rpartition(".")[0])
        size, sharing = (getattr(attention, key, 1) for key in ("head_dim", "num_key_value_groups"))
        if sharing > 1 and count >= width // sharing:
            rows = columns // (size * sharing) * size + columns % size
            yield Fold(name, count - width // sharing + rows)
    for name, norm in structure.norms(block).items():
        if name not in used and getattr(norm, "weight", columns[:0]).shape == (width,):
            yield from (Fold(name, columns, offset) for offset in (0, 1))
