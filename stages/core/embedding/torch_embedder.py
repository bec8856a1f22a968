"""The exported `Embedder`'s twin in torch."""

from typing import Any

import torch
from transformers import PreTrainedModel

from stages.core.data import batches, examples
from stages.core.embedding import prompt_tokens
from stages.core.embedding.embedder import Embedder, Prompter, Vectors
from stages.core.model import forward


class TorchEmbedder(Embedder):
    """An `Embedder` that runs a torch model."""

    def __init__(self, model: PreTrainedModel, prompter: Prompter) -> None:
        self._model, self.prompter = model, prompter

    @torch.no_grad()
    def _embed(self, rows: list[list[int]], pixels: Vectors | None) -> Any:
        model, joined = self._model, examples.join(map(prompt_tokens.example, rows))
        batch = batches.collate(joined, range(len(rows)), model.device)
        seen = {}
        if pixels is not None:
            seen["pixel_values"] = torch.from_numpy(pixels).to(model.device, model.dtype)
        return forward.hidden_states(model, batch, **seen).float().cpu().numpy()
