"""Downloads the model, and refuses one that would fail in a later, costlier stage."""

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig

from stages.core import artifacts, encoding, errors, ir, models, params, paths, pins


def main() -> None:
    p = params.load()
    checkpoint = pins.fetch(pins.read(paths.MODEL_PIN))
    config = models.load_config(checkpoint)
    if getattr(config, "quantization_config", None):
        raise errors.UserError("the model is already quantized. Set `model` to its float original.")
    ir.require_exportable(config.model_type)
    _require_dense_decoder(config)
    context = models.context_length(config)
    if context and p.data.seqlen > context:
        raise errors.UserError(
            f"data.seqlen is {p.data.seqlen}, beyond the model's context. Lower it to {context}."
        )
    encoding.load_tokenizer(checkpoint)
    artifacts.write_manifest(paths.PREFLIGHT)


def _require_dense_decoder(config: PreTrainedConfig) -> None:
    advice = "Set `model` to a dense, decoder-only language model."
    if config.is_encoder_decoder or type(config) not in AutoModelForCausalLM._model_mapping:
        raise errors.UserError(f"{config.model_type} is not a causal language model. {advice}")
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(config)
    for name, weight in skeleton.named_parameters():
        if weight.ndim > 2:
            raise errors.UserError(
                f"{name} has {weight.ndim} dimensions, as stacked experts and convolutions do, "
                f"and NNCF's adapters fit only matrices. {advice}"
            )


if __name__ == "__main__":
    errors.run(main)
