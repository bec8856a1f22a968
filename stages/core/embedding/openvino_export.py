"""Writes an embedding model as OpenVINO IR, and proves that the IR is that model."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import nncf
import numpy as np
import openvino
import torch
from PIL import Image
from torch import Tensor, nn
from transformers import PreTrainedModel

from stages.core.embedding import base_models, embedder
from stages.core.embedding.base_models import TorchEmbedder
from stages.core.embedding.embedder import Prompter
from stages.core.embedding.settings import Export, Lora
from stages.core.errors import UserError, first_line
from stages.core.model import devices, loading, structure
from stages.core.quant import grid, schemes

# The tests export these. Any other architecture is tried before it is tuned.
_TESTED = {"llama", "qwen3", "mistral", "phi3", "gemma2", "gpt2"}
_TESTED |= {"llava", "clip_vision_model", "idefics3", "idefics3_vision"}
_LEAST_COSINE = 0.999
_LONG_TEXT_TOKENS = 600
_TEXTS = ["A kite.", "Three swimmers wait on their blocks for the start of the race."]


class _Language(nn.Module):
    """The last token's hidden state, wherever the padding is. Image tokens take the features."""

    def __init__(self, model: PreTrainedModel, image_token_id: int | None) -> None:
        super().__init__()
        self.body = base_models.language_model(model)
        self.image_token_id = -1 if image_token_id is None else image_token_id

    def forward(self, input_ids: Tensor, attention_mask: Tensor, image_features: Tensor) -> Tensor:
        is_image = input_ids == self.image_token_id
        numbers = (is_image.flatten().long().cumsum(0) - 1).clamp(min=0).view_as(input_ids)
        words = self.body.get_input_embeddings()(input_ids)
        counts = attention_mask.cumsum(1)
        hidden: Tensor = self.body(
            inputs_embeds=torch.where(is_image[..., None], image_features[numbers], words),
            attention_mask=self._masks(counts, attention_mask),
            position_ids=(counts - 1).clamp(min=0),
            use_cache=False,
        ).last_hidden_state
        last = (counts == counts[:, -1:]) & (attention_mask > 0)
        return (hidden * last[..., None]).sum(1)

    def _masks(self, counts: Tensor, attention_mask: Tensor) -> Tensor | dict[str, Tensor]:
        """A model with several kinds of layer takes one mask for each kind."""
        if self.body.config.model_type == "bloom":  # It counts its positions in the plain mask.
            return attention_mask
        distance = counts[:, :, None] - counts[:, None, :]
        visible = (distance >= 0) & (attention_mask[:, None, :] > 0)
        full = torch.where(visible, 0.0, -1e9)[:, None]
        if not (window := getattr(self.body.config, "sliding_window", None)):
            return full
        sliding = torch.where(visible & (distance < window), 0.0, -1e9)[:, None]
        by_kind = {"full_attention": full, "sliding_attention": sliding}
        return by_kind if getattr(self.body.config, "layer_types", None) else sliding


class _Vision(nn.Module):
    """One image's pixels to a feature for each of its tokens."""

    def __init__(self, model: PreTrainedModel, pixels: Tensor) -> None:
        super().__init__()
        self.body = model.base_model
        self.positions = None
        if hasattr(self.body, "connector"):  # SmolVLM finds them by operations that have no IR.
            layer = self.body.vision_model.embeddings
            kept: list[Tensor] = []
            with layer.position_embedding.register_forward_hook(lambda *seen: kept.append(seen[2])):
                self.body.get_image_features(pixel_values=pixels)
            self.positions = kept[0]

    def forward(self, pixel_values: Tensor) -> Tensor:
        if self.positions is None:
            return torch.as_tensor(
                self.body.get_image_features(
                    pixel_values=pixel_values, return_dict=True
                ).pooler_output[0]
            )
        tower = self.body.vision_model
        patches = tower.embeddings.patch_embedding(pixel_values[0]).flatten(2).transpose(1, 2)
        hidden = tower.encoder(inputs_embeds=patches + self.positions).last_hidden_state
        return torch.as_tensor(self.body.connector(tower.post_layernorm(hidden))[0])


class _Checked(embedder.Embedder):
    def __init__(self, graphs: dict[str, Any], prompter: Prompter) -> None:
        self.prompter = prompter
        self._parts = {
            n: openvino.compile_model(g, "CPU", embedder.EXACT) for n, g in graphs.items()
        }


def require_exportable(checkpoint: Path, prompter: Prompter) -> None:
    """Refuses a model that would be tuned in vain."""
    config = loading.load_config(checkpoint)
    parts = config, config.get_text_config(), getattr(config, "vision_config", config)
    if {part.model_type for part in parts} <= _TESTED:
        return
    if structure.has_experts(loading.skeleton(config)):
        raise _refusal("it has experts, and a trace would keep only those that one text chooses")
    model = base_models.load(checkpoint, "float", devices.CPU)
    with _refusing():
        model = base_models.with_adapters(model, Lora(rank=1)).merge_and_unload()
    _graphs(loading.with_linear_layers(model), prompter)


@torch.no_grad()
def _graphs(model: PreTrainedModel, prompter: Prompter) -> dict[str, Any]:
    """Returns the float graphs by their files' names, once they have given torch's embeddings."""
    width, tokens = prompter.settings["width"], torch.tensor([prompter.text(_TEXTS[1])] * 2)
    example = tokens, torch.ones_like(tokens), torch.zeros(3, width)
    language = _Language(model, prompter.settings["image_token_id"])
    graphs = {embedder.LANGUAGE: _traced(language, example, [[-1, -1], [-1, -1], [-1, width]])}
    picture = Image.radial_gradient("L").rotate(20, translate=(40, 0))
    if prompter.sees:
        pixels = torch.from_numpy(prompter.image(picture, None, "")[1])
        graphs[embedder.VISION] = _traced(_Vision(model, pixels), [pixels], [list(pixels.shape)])

    # The trace has seen only a short text.
    length = min(_LONG_TEXT_TOKENS, (prompter.context or _LONG_TEXT_TOKENS) - tokens.shape[1])
    texts = [*_TEXTS, prompter.plain(" ".join(_TEXTS * length), length)]
    with _refusing():
        ours, theirs = (
            np.concatenate([side.texts(texts), side.images([picture] * prompter.sees)])
            for side in (_Checked(graphs, prompter), TorchEmbedder(model, prompter))
        )
    if not (cosine := (ours * theirs).sum(1).min()) >= _LEAST_COSINE:
        raise _refusal(f"its embeddings have a cosine of only {cosine:.4f} with torch's")
    return graphs


@torch.no_grad()
def write(folder: Path, model: PreTrainedModel, prompter: Prompter, settings: Export) -> None:
    """Exports `model`, which is in fp32 on the host. Vision tower and embeddings get 8 bits."""
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            grid.require_storable(weight, f"with the adapter merged in, {name}")
    nncf.set_log_level(logging.WARNING)
    for name, graph in _graphs(model, prompter).items():
        options = {}
        if name == embedder.LANGUAGE and settings.weights == "int4":
            fallback = nncf.AdvancedCompressionParameters(
                group_size_fallback_mode=nncf.GroupSizeFallbackMode.ADJUST,
                min_adjusted_group_size=schemes.SMALLEST_FALLBACK_GROUP,
            )
            options = {
                "mode": nncf.CompressWeightsMode.INT4_ASYM,
                "group_size": settings.group_size,
                "advanced_parameters": fallback,
            }
        small = nncf.compress_weights(graph, **options)
        openvino.save_model(small, folder / name, compress_to_fp16=False)


def _traced(module: nn.Module, example: Sequence[Tensor], shapes: list[list[int]]) -> Any:
    with _refusing(), warnings.catch_warnings(action="ignore"):  # The tracer warns of every branch.
        script = torch.jit.trace(module.eval(), tuple(example), check_trace=False)
        return openvino.convert_model(script, example_input=tuple(example), input=shapes)


@contextmanager
def _refusing() -> Iterator[None]:
    """A model's own code may raise anything at inputs that it was not written for."""
    try:
        yield
    except Exception as error:
        if isinstance(error, MemoryError | OSError) or "alloc" in str(error):
            raise
        raise _refusal(first_line(error)) from error


def _refusal(reason: str) -> UserError:
    return UserError(
        f"this model does not convert to OpenVINO ({reason}). "
        "Set `model` to another architecture, such as a Llama or a Qwen3 with no experts."
    )
