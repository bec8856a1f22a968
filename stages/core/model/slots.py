"""A KV cache with a slot for each row, and the model's passes over it.

Each row has a position of its own, so none is padded and any can leave. The cache is allocated
once and written in place, which also lets a GPU replay a step as one CUDA graph.
"""

import warnings
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from stages.core.model import batching, devices, forward, streaming, structure

_FULL, _SLIDING = "full_attention", "sliding_attention"
_GRAPH_ROWS, _GRAPH_LENGTH = 16, 128  # A graph serves all sizes up to a multiple of these.
_ALIGNMENT = 16  # A GPU's attention copies a mask whose length is no multiple of this.


class CacheWithoutStates(DynamicCache):  # type: ignore[misc]
    """For a hybrid architecture with attention alone, on whose own cache this question raises."""

    def has_previous_state(self, *_: Any, **__: Any) -> bool:
        return False


class _Cache(CacheWithoutStates):
    """It tells the model that it is empty, since the model is given positions and masks."""

    def __init__(self, count: int, capacity: int) -> None:
        super().__init__()
        self._shape = count, capacity
        self.stores: dict[tuple[int, int], Tensor] = {}  # each [slots, heads, capacity, width]
        self.first_slot, self.length = 0, 0
        self.positions: Tensor | None = None  # of a step; None while prompts are read

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        return self._stored((layer_idx, 0), keys), self._stored((layer_idx, 1), values)

    def _stored(self, key: tuple[int, int], states: Tensor) -> Tensor:
        rows, heads, length, width = states.shape
        if key not in self.stores:
            self.stores[key] = states.new_zeros(self._shape[0], heads, self._shape[1], width)
        if self.positions is None:
            self.stores[key][self.first_slot : self.first_slot + rows, :, :length] = states
            return states
        store = self.stores[key][:rows]
        store.scatter_(2, self.positions[:, None, :, None].expand_as(states), states)
        return store[:, :, : self.length]


class Slots:
    """Holds up to `count` rows of up to `longest` tokens. The live rows are the first ones."""

    def __init__(self, model: PreTrainedModel, count: int, longest: int, graphs: bool) -> None:
        self._model, self._count, self._device = model, count, model.device
        self._dtype, self._capacity = model.dtype, _rounded_up(longest, _ALIGNMENT)
        self._cache = _Cache(count, self._capacity)
        config = model.config.get_text_config()
        self._kinds, self._window = _layer_kinds(config), getattr(config, "sliding_window", 0)
        self._inputs = torch.zeros(2, count, 1, dtype=torch.long, device=self._device)
        self._columns = torch.arange(self._capacity, device=self._device)
        self._graphs: dict[tuple[int, int], torch.cuda.CUDAGraph] = {}
        self._logits: Tensor | None = None  # what the graphs write
        self.uses_graphs = graphs and self._device.type == "cuda" and torch.cuda.is_initialized()
        self.uses_graphs &= not streaming.is_streamed(model)

    def read(self, first_slot: int, prompts: list[list[int]]) -> None:
        """Fills the slots from `first_slot` on. Causal attention never sees the padding."""
        if width := max(map(len, prompts)):
            padded = torch.tensor([prompt + [0] * (width - len(prompt)) for prompt in prompts])
            self._cache.first_slot, self._cache.positions = first_slot, None
            self._model.base_model(
                input_ids=devices.moved(padded, self._device),
                past_key_values=self._cache,
                use_cache=True,
            )

    def move(self, sources: list[int], targets: list[int], length: int) -> None:
        """Copies the first `length` tokens of some slots to others."""
        source, target = devices.moved(torch.tensor([sources, targets]), self._device)
        for store in self._cache.stores.values():
            used = store[:, :, :length]
            used.index_copy_(0, target, used.index_select(0, source))

    def step(self, tokens: Tensor, positions: Tensor, length: int) -> Tensor:
        """Returns fp32 logits, given each row's next token and its position, both [rows, 1].

        All positions are below `length`.
        """
        rows = len(tokens)
        if self.uses_graphs:
            self._inputs[:, :rows] = torch.stack([tokens, positions])
            shape = (
                min(self._count, _rounded_up(rows, _GRAPH_ROWS)),
                min(self._capacity, _rounded_up(length, _GRAPH_LENGTH)),
            )
            self._inputs[:, rows:] = 0  # These slots are free, so what they get does no harm.
            if shape not in self._graphs:
                self._capture(*shape)
            if self.uses_graphs and self._logits is not None:
                self._graphs[shape].replay()
                return self._logits[:rows].to(torch.float32, copy=True)
        return self._forward(tokens, positions, _rounded_up(length, _ALIGNMENT)).float()

    def token_bytes(self) -> int:
        """Returns what one token takes in the cache."""
        stored = sum(store.nbytes for store in self._cache.stores.values())
        return stored // (self._count * self._capacity)

    def _forward(self, tokens: Tensor, positions: Tensor, length: int) -> Tensor:
        self._cache.positions, self._cache.length = positions, length
        ages = (positions - self._columns[:length])[:, None, None]
        masks = {}
        for kind in self._kinds:
            unseen = (ages < 0) | (ages >= self._window) if kind == _SLIDING else ages < 0
            mask = torch.zeros_like(ages, dtype=self._dtype)
            masks[kind] = mask.masked_fill_(unseen, torch.finfo(self._dtype).min)
        logits: Tensor = self._model(
            input_ids=tokens,
            position_ids=positions,
            attention_mask=masks if len(masks) > 1 else mask,
            past_key_values=self._cache,
            use_cache=True,
        ).logits
        return logits[:, -1]

    def _capture(self, rows: int, length: int) -> None:
        """Records a step, unless the host has a part in it. To run a step twice changes nothing."""
        tokens, positions = self._inputs[:, :rows]
        if self._logits is None:
            logits = self._forward(tokens, positions, length)  # It sets up the libraries.
            self._logits = logits.new_empty(self._count, logits.shape[-1])
        try:
            with warnings.catch_warnings(action="ignore"):  # Torch calls this mode a prototype.
                torch.cuda.set_sync_debug_mode("error")
            self._forward(tokens, positions, length)
        except RuntimeError as error:
            if batching.is_out_of_memory(error):
                raise
            self.uses_graphs = False
            return
        finally:
            torch.cuda.set_sync_debug_mode("default")
        graph = torch.cuda.CUDAGraph()
        pool = next((earlier.pool() for earlier in self._graphs.values()), None)
        with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
            self._logits[:rows] = self._forward(tokens, positions, length)
        self._graphs[rows, length] = graph


def token_bytes_if_suited(model: Any) -> int | None:
    """Returns what a token takes in a slot, once the model is seen to give its logits from slots.

    It returns None for a model that does not, such as one with state-space layers.
    """
    if not isinstance(model, PreTrainedModel) or not model.is_backend_compatible():
        return None
    kinds = _layer_kinds(model.config.get_text_config())
    if structure.has_state(model) or not kinds <= {_FULL, _SLIDING}:
        return None
    tokens = torch.arange(5, 17, device=model.device).view(2, 6)
    positions = torch.tensor([[5], [2]], device=model.device)
    logits = model(input_ids=tokens, use_cache=False).logits
    expected, slots = torch.stack([logits[0, 5], logits[1, 2]]), Slots(model, 2, 6, graphs=False)
    try:
        first, second = tokens.tolist()
        slots.read(0, [first[:5], second[:2]])
        error = forward.relative_error(
            slots.step(tokens.gather(1, positions), positions, 6), expected
        )
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as fault:
        if isinstance(fault, RuntimeError) and batching.is_out_of_memory(fault):
            raise
        return None  # It wants more of a cache or a mask than these are.
    return slots.token_bytes() if error < (1e-3 if model.dtype == torch.float32 else 0.1) else None


def _layer_kinds(config: Any) -> set[str]:
    if kinds := getattr(config, "layer_types", None):
        return {_FULL if kind == "attention" else kind for kind in kinds}
    return {_SLIDING if getattr(config, "sliding_window", None) else _FULL}


def _rounded_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
