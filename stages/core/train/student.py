"""The model that `compress` describes: it runs on quantized weights, where it has quantizers."""

from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor
from transformers import PreTrainedModel

from stages.core.distributed import fsdp
from stages.core.distributed.ranks import ALONE, Ranks
from stages.core.errors import UserError
from stages.core.model import blocks, devices, loading, structure
from stages.core.quant import fq_lora
from stages.core.quant.fq_state import Compressed, State
from stages.core.quant.tensor import QuantizedTensor, as_float
from stages.core.train.learner import Learner, Parametrization, scaled
from stages.core.train.on_the_fly import install
from stages.core.train.trainable.full_weights import FullWeights, master_weight
from stages.core.train.trainable.quantized_lora import QuantizedLora
from stages.core.train.trainable.scales import FrozenCodes

_ByName = QuantizedLora | FrozenCodes  # They can make one weight at a time.


class Student(Learner):
    """A learner whose quantized weights come from NNCF's quantizers, or from frozen codes."""

    def __init__(
        self,
        model: PreTrainedModel,
        compressed: Compressed,
        where: devices.Placement = devices.CPU,
        ranks: Ranks = ALONE,
        full: bool = False,
        on_the_fly: bool = False,
    ) -> None:
        """Takes over `model`, which is on the host and has the checkpoint's weights unrounded.

        It tunes the adapters and ranges, or if `full` every weight and the ranges. `on_the_fly`
        saves the memory of the blocks' dequantized weights, unless they are `full` or sharded.
        """
        own_memory = {n: w.clone() for n, w in compressed.weights.items() if w.dtype == where.dtype}
        loading.untie_if_named(model, compressed.packed)
        loading.apply_weights(model, compressed.weights | own_memory)  # `refresh` writes into them.
        self.compressed = _own_rows(compressed, ranks) if ranks.sharded else compressed
        body, tunable = set(model.base_model.parameters()), structure.tunable(model)
        vectors = (n for n, w in model.named_parameters() if w.ndim == 1 and w in body)
        self._vector_names = [name for name in vectors if name in tunable]
        norms = list(structure.norms(model).values())
        in_blocks = tuple(f"{name}." for name in blocks.find_all(model))
        self._transient = {
            name
            for name, layout in compressed.layouts.items()
            if on_the_fly and not (full or ranks.sharded)
            if layout.trainable and name.startswith(in_blocks)
        }

        sources: dict[str, Tensor | QuantizedTensor] = {}
        for name, weight in model.named_parameters():
            layout, packed = compressed.layouts.get(name), compressed.packed.get(name)
            weight.requires_grad_((full and name in tunable) or bool(layout and layout.trainable))
            if weight.requires_grad or name in self._vector_names:
                sources[name] = packed.map(ranks.rows) if packed else ranks.rows(weight.data)
            elif layout:
                quantizer = compressed.quantizers[name]
                exact = packed.dequantize() if packed else fq_lora.quantize(quantizer, weight.data)
                weight.data = scaled(exact, compressed.input_scales.get(name))
            if name in self._transient:
                weight.data = weight.data.new_empty(0)
        fsdp.place(model, where, ranks, norms)  # Tuning moves them by less than a step of bf16.

        own = {n: q.to(where.device) for n, q in self.compressed.quantizers.items() if n in sources}
        sizes = {name: fq_lora.mean_range(compressed.quantizers[name]) for name in own}
        # The weights before their quantizers, and those of norms and biases.
        self._sources: dict[str, Any] = {}
        for name in list(sources):
            source = sources.pop(name)
            if full:
                twin = None if name in own else model.get_parameter(name)
                self._sources[name] = master_weight(as_float(source), where.device, twin)
            elif isinstance(source, QuantizedTensor):
                self._sources[name] = source.map(lambda part: part.to(where.device))
            elif name in self._transient and source.itemsize == 2:  # Nothing writes into it.
                self._sources[name] = source.to(where.device)
            else:
                self._sources[name] = devices.lossless_half(source).to(where.device)
        tuned: Parametrization = (
            FullWeights(self._sources, own, sizes)
            if full
            else QuantizedLora(own, self._sources, sizes, ranks)
        )
        self._kept: dict[str, Tensor] = {}  # weights that were tuned before the codes froze
        input_scales = {k: v.to(where.device) for k, v in compressed.input_scales.items()}
        super().__init__(model, tuned, ranks, input_scales)
        if self._transient:
            install(model, self._transient, self._make, self._take)

    @torch.no_grad()
    def refresh(self) -> None:
        """Writes the present weights into the model, but for those that are made on the fly."""
        if not self._transient:
            return super().refresh()
        for name in cast(_ByName, self._tuned).names:
            if name not in self._transient:
                self.model.get_parameter(name).copy_(self._make(name))

    def _make(self, name: str) -> Tensor:
        weight = cast(_ByName, self._tuned).weight(name)
        return scaled(weight, self._input_scales.get(name)).to(self.model.dtype)

    def _take(self, name: str, gradient: Tensor) -> None:
        with devices.tensor_cores():
            self._tuned.backpropagate([(name, scaled(gradient, self._input_scales.get(name)))])

    @torch.no_grad()
    def freeze_codes(self, start: State) -> None:
        """Freezes the codes as they are in `start`, a state from before this call."""
        for key, tensor in self.compressed.tensors().items():
            rows = start.quantizers[key]
            tensor.copy_(self.ranks.whole(rows, len(tensor)) if _is_a(key) else rows)
        for name, weight in start.weights.items():
            self._sources[name].copy_(weight)
        if start.weights:
            self.refresh()
        four_bit = [name for name, layout in self.compressed.layouts.items() if layout.trainable]
        matrices = {name: self._sources.pop(name) for name in four_bit}
        vectors = {
            name: self._sources[name].detach().float().clone() for name in self._vector_names
        }
        self._sources.clear()
        self._kept = {n: w for n, w in start.weights.items() if n not in matrices | vectors}
        for name, weight in self.model.named_parameters():
            weight.requires_grad_(name in matrices or name in vectors)
        self._tuned = FrozenCodes(self.compressed, matrices, vectors)
        self.refresh()

    @torch.no_grad()
    def state(self) -> State:
        """Returns the quantizers' tensors and the tuned weights, on the host."""
        weights = self._kept | self._tuned.state().weights  # It may set the quantizers' ranges.
        for name in weights.keys() & self._vector_names:  # The export gets what validation saw.
            weights[name] = weights[name].to(self.model.get_parameter(name).dtype).float()
        tensors = self.compressed.state().quantizers.items()
        return State({k: self.ranks.rows(v) if _is_a(k) else v for k, v in tensors}, weights)


def _own_rows(compressed: Compressed, ranks: Ranks) -> Compressed:
    """Quantizers for this rank's rows. No group crosses a row, and only `A` is needed whole."""
    layouts, built = {}, {}
    for name, layout in compressed.layouts.items():
        shapes = {key: getattr(layout, key) for key in ("shape", "grouped_shape", "scale_shape")}
        whole = fq_lora.tensors(compressed.quantizers[name])
        rows = len(ranks.rows(whole["lora_B"]))
        if not rows or len({shape[0] for shape in shapes.values()}) > 1:
            raise UserError(f"the rows of {name} cannot be shared out. Set sharding to ddp.")
        own: dict[str, Any] = {key: [rows, *shape[1:]] for key, shape in shapes.items()}
        layouts[name] = replace(layout, **own)
        built[name] = fq_lora.build(layouts[name])
        for key, tensor in fq_lora.tensors(built[name]).items():
            tensor.data.copy_(whole[key] if _is_a(key) else ranks.rows(whole[key]))
    return Compressed(layouts, built, {}, compressed.input_scales)


def _is_a(key: str) -> bool:
    return key.endswith("lora_A")
