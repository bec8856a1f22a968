"""Downloads the models, and refuses one that would fail in a later, costlier stage."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from transformers import AutoModelForCausalLM, PreTrainedConfig

from stages.core import (
    artifacts,
    disk,
    encoding,
    errors,
    ir,
    models,
    params,
    paths,
    pins,
    running,
    vocabularies,
    wiring,
)

_DECODER_ONLY = "Set `{}` to a dense, decoder-only language model."


def main() -> None:
    p = params.load()
    checkpoint = pins.fetch(pins.read(paths.MODEL_PIN))
    config = _float_config("model", checkpoint, p.data.seqlen)
    ir.require_exportable(config.model_type)
    skeleton = _skeleton("model", config)
    _require_matrices(skeleton)
    if p.rotate.method != "none":
        wiring.of(skeleton)
    tokenizer = encoding.load_tokenizer(checkpoint)
    pins.notices(pins.read(paths.MODEL_PIN))  # The model card needs them, perhaps offline.
    _require_whole_weights(checkpoint)

    teacher = pins.fetch(pins.read(paths.TEACHER_PIN))
    if teacher != checkpoint:
        _skeleton("teacher.model", _float_config("teacher.model", teacher, p.data.seqlen))
        vocabularies.require_same(tokenizer, encoding.load_tokenizer(teacher))
        _require_whole_weights(teacher)
    if p.data.source == "self" and p.finetune.objective == "distill":
        # Writing the corpus is costly itself. About half its tokens, or more, will be scored.
        disk.require_room_for_teacher(teacher, p.data.samples * p.data.seqlen // 2)
    artifacts.write_manifest(paths.PREFLIGHT)


def _float_config(key: str, checkpoint: Path, seqlen: int) -> PreTrainedConfig:
    config = models.load_config(checkpoint)
    if getattr(config, "quantization_config", None):
        raise errors.UserError(
            f"the {key} is already quantized. Set `{key}` to its float original."
        )
    if models.is_encoder(config):
        raise errors.UserError(
            f"{config.model_type} is an encoder model. {_DECODER_ONLY.format(key)}"
        )
    context = models.context_length(config)
    if context and seqlen > context:
        raise errors.UserError(
            f"data.seqlen is {seqlen}, beyond the {key}'s context. Lower it to {context}."
        )
    return config


def _skeleton(key: str, config: PreTrainedConfig) -> torch.nn.Module:
    if not models.is_causal(config):
        raise errors.UserError(
            f"{config.model_type} is not a causal language model. {_DECODER_ONLY.format(key)}"
        )
    with torch.device("meta"):
        made: torch.nn.Module = AutoModelForCausalLM.from_config(
            config, trust_remote_code=pins.may_run_code()
        )
    return made


def _require_matrices(skeleton: torch.nn.Module) -> None:
    for name, weight in skeleton.named_parameters():
        if weight.ndim > 2:
            raise errors.UserError(
                f"{name} has {weight.ndim} dimensions, as stacked experts and convolutions do, "
                f"and NNCF's adapters fit only matrices. {_DECODER_ONLY.format('model')}"
            )


def _require_whole_weights(checkpoint: Path) -> None:
    advice = "Copy or download the model again."
    files = sorted(checkpoint.glob("model*.safetensors"))
    if not files and not any(checkpoint.glob("pytorch_model*.bin")):
        raise errors.UserError(f"{checkpoint} has no model.safetensors. {advice}")
    for file in files:
        try:
            safe_open(file, "pt")
        except SafetensorError as error:
            raise errors.UserError(f"{file} is truncated or damaged. {advice}") from error


if __name__ == "__main__":
    running.run(main)
