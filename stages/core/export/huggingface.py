"""Writes a float model as a Hugging Face checkpoint."""

from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoProcessor, GenerationConfig
from transformers.pytorch_utils import Conv1D

from stages.core.base import artifacts
from stages.core.data import tokenization
from stages.core.model import experts, generation_config, loading


def save_float(folder: Path, checkpoint: Path, tuned: dict[str, Tensor], like: Path) -> None:
    """Writes an ordinary checkpoint, in fp32 so that no small update rounds away.

    It gets the tokenizer and the generation config of the export `like`.
    """
    model = loading.load_as_saved(checkpoint, torch.float32)
    transposed = {f"{n}.weight" for n, layer in model.named_modules() if isinstance(layer, Conv1D)}
    weights = {n: w.T if n in transposed else w for n, w in tuned.items()}
    experts.split(model)
    loading.apply_weights(
        model, {name: weight.float().contiguous() for name, weight in weights.items()}
    )
    experts.join(model)
    if loading.is_multimodal(model.config):
        AutoProcessor.from_pretrained(checkpoint).save_pretrained(folder)
    model.generation_config = GenerationConfig()  # Transformers saves only what it finds flawless.
    model.save_pretrained(folder)
    artifacts.write_json(folder / generation_config.FILE, generation_config.read(like))
    tokenization.load_tokenizer(like).save_pretrained(folder)
    artifacts.write_manifest(folder, enabled=True)
