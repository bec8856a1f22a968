"""Downloads the models, and refuses one that would fail in a later, costlier stage."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from transformers import AutoModelForCausalLM, PreTrainedConfig

from stages.core.base import artifacts, errors, paths, pins
from stages.core.base.errors import UserText
from stages.core.data import tokenization
from stages.core.export import openvino_ir
from stages.core.model import loading, vocabulary
from stages.core.rotation import residual_roles
from stages.core.runner import checks, params, stage

_DECODER_ONLY: UserText = "Set `{}` to a dense, decoder-only language model."


def main() -> None:
    p = params.load()
    checkpoint = pins.fetch(pins.read(paths.MODEL_PIN))
    config = _float_config("model", checkpoint, p.data.seqlen)
    openvino_ir.require_exportable(config.model_type)
    skeleton = _skeleton("model", config)
    _require_matrices(skeleton)
    if p.rotate.method != "none":
        residual_roles.find(skeleton)
    tokenizer = tokenization.load_tokenizer(checkpoint)
    pins.notices(pins.read(paths.MODEL_PIN))  # The model card needs them, perhaps offline.
    _require_whole_weights(checkpoint)

    teacher = pins.fetch(pins.read(paths.TEACHER_PIN))
    if teacher != checkpoint:
        _skeleton("teacher.model", _float_config("teacher.model", teacher, p.data.seqlen))
        vocabulary.require_same(tokenizer, tokenization.load_tokenizer(teacher))
        _require_whole_weights(teacher)
    if p.data.source == "self" and p.finetune.objective == "distill":
        # Writing the corpus is costly itself. About half its tokens, or more, will be scored.
        checks.require_room_for_teacher(teacher, p.data.samples * p.data.seqlen // 2)
    artifacts.write_manifest(paths.PREFLIGHT)


def _float_config(key: str, checkpoint: Path, seqlen: int) -> PreTrainedConfig:
    config = loading.load_config(checkpoint)
    if getattr(config, "quantization_config", None):
        raise errors.UserError(
            f"the {key} is already quantized. Set `{key}` to its float original."
        )
    if loading.is_encoder(config):
        raise errors.UserError(
            f"{config.model_type} is an encoder model. {_DECODER_ONLY.format(key)}"
        )
    context = loading.context_length(config)
    if context and seqlen > context:
        raise errors.UserError(
            f"data.seqlen is {seqlen}, beyond the {key}'s context. Lower it to {context}."
        )
    return config


def _skeleton(key: str, config: PreTrainedConfig) -> torch.nn.Module:
    if not loading.is_causal(config):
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
    advice: UserText = "Copy or download the model again."
    files = sorted(checkpoint.glob("model*.safetensors"))
    if not files and not any(checkpoint.glob("pytorch_model*.bin")):
        raise errors.UserError(f"{checkpoint} has no model.safetensors. {advice}")
    for file in files:
        try:
            safe_open(file, "pt")
        except SafetensorError as error:
            raise errors.UserError(f"{file} is truncated or damaged. {advice}") from error


if __name__ == "__main__":
    stage.run(main)
