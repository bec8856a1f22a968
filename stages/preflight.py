"""Downloads the models, and refuses one that would fail in a later, costlier stage."""

import json
from contextlib import suppress
from pathlib import Path

from transformers import PreTrainedConfig, PreTrainedModel

from stages.core import errors, params, paths, running
from stages.core.base import artifacts, pins
from stages.core.calibration import sizes
from stages.core.data import tokenization
from stages.core.export import families, genai_template, limits
from stages.core.model import generation_config, loading, vocabulary, weight_files
from stages.core.rotation import residual_roles
from stages.core.runner import capacity, checks, recipes
from stages.core.scoring import lm_eval_harness

PARAMS = (
    "data.source data.samples data.seqlen chat rotate.method compress "
    "finetune.aim finetune.sharding export.device export.gguf export.compressed_tensors "
    "lm_eval.tasks"
)
_DECODER_ONLY = "Set `{}` to a decoder-only language model."


def main() -> None:
    p = params.load()
    model, teacher = pins.read(paths.MODEL_PIN), pins.read(paths.TEACHER_PIN)
    # All that the configs can show comes before any weights are fetched.
    _require_right_version(pins.fetch_config(model))
    config = _float_config("model", pins.fetch_config(model), p.data.seqlen)
    contexts = {loading.context_length(config)}
    families.require_exportable(config.model_type, loading.is_multimodal(config))
    skeleton = _skeleton("model", config)
    awq = p.compress.init == "awq" and p.compress.mode != "none"
    recipes.require_possible(
        skeleton, p.rotate.method != "none", awq, p.finetune.sharding == "fsdp"
    )
    if p.rotate.method != "none":
        residual_roles.find(skeleton)
    if teacher != model:
        config = _float_config("teacher.model", pins.fetch_config(teacher), p.data.seqlen)
        _skeleton("teacher.model", config)
        contexts.add(loading.context_length(config))
    capacity.warn()

    described = pins.fetch_tokenizer(model)
    if loading.is_multimodal(skeleton.config) and not any(described.glob("*processor_config.json")):
        raise errors.UserError(
            f"{described} has no processor for images. "
            "Save it there with `processor.save_pretrained`."
        )
    tokenizer = tokenization.load_tokenizer(described, p.chat)
    template = genai_template.to_export(described, p.chat, with_tools=p.data.source != "self")
    generation = generation_config.with_stops(
        generation_config.read(described), tokenizer, p.finetune.aim.learns_anew(teacher != model)
    )
    if names := generation_config.left_out(described):
        print(f"{generation_config.FILE}: neither scored with nor exported: {', '.join(names)}")
    if p.export.device == "npu":
        limits.require_for_npu(skeleton, p.compress)
    if p.export.gguf:
        limits.require_for_gguf(skeleton, tokenizer, generation, p.compress)
    if p.export.compressed_tensors:
        limits.require_for_compressed_tensors(skeleton, generation, p.compress)
    if p.lm_eval.tasks:
        lm_eval_harness.load(p.lm_eval.tasks, lm_eval_harness.folder(pins.read(paths.LM_EVAL_PIN)))

    # Later stages then need no network.
    for encoder in map(pins.read, (paths.WWB_ENCODER_PIN, paths.SELECTION_ENCODER_PIN)):
        if encoder != pins.OFF:
            pins.fetch(encoder)
    pins.notices(model)
    weight_files.require_sound(pins.fetch(model))
    if teacher != model:
        vocabulary.require_same(tokenizer, tokenization.load_tokenizer(pins.fetch(teacher)))
        weight_files.require_sound(pins.fetch(teacher))
    count, length = p.data.samples, p.data.seqlen
    if p.data.source == "self" and p.finetune.aim.needs_teacher and count != "auto":
        # Writing the corpus is costly itself. About half its tokens, or more, will be scored.
        length = sizes.of(skeleton.config).answer if length == "auto" else length
        checks.require_room_for_teacher(pins.fetch(teacher), count * length // 2)
    context = min(filter(None, contexts), default=None)
    artifacts.write_manifest(
        paths.PREFLIGHT, generation=generation, chat_template=template, context=context
    )


def _require_right_version(checkpoint: Path) -> None:
    """Names the version of Transformers for a model whose config the installed one cannot read."""
    with suppress(OSError, ValueError, KeyError, TypeError):  # Reading it properly will say why.
        config = json.loads((checkpoint / "config.json").read_bytes())
        families.require_right_version(config["model_type"], "vision_config" in config)


def _float_config(key: str, checkpoint: Path, seqlen: int | str) -> PreTrainedConfig:
    weight_files.require_no_adapter(checkpoint)
    config = loading.load_config(checkpoint)
    if "mxfp4" in str(quantized := getattr(config, "quantization_config", None) or "").lower():
        raise errors.UserError(
            f"the {key}'s experts are in MXFP4, and so in 4 bits already: rounding them again "
            "would add error and save nothing. `optimum-cli export openvino` takes it as it is. To "
            "tune it here, load it with `Mxfp4Config(dequantize=True)`, save it, and name the copy."
        )
    if quantized:
        raise errors.UserError(
            f"the {key} is already quantized. Set `{key}` to its float original."
        )
    if loading.is_encoder(config):
        raise errors.UserError(
            f"{config.model_type} is an encoder model. {_DECODER_ONLY.format(key)}"
        )
    context = loading.context_length(config)
    if context and isinstance(seqlen, int) and seqlen > context:
        raise errors.UserError(
            f"data.seqlen is {seqlen}, beyond the {key}'s context. Lower it to {context}."
        )
    return config


def _skeleton(key: str, config: PreTrainedConfig) -> PreTrainedModel:
    if not loading.is_causal(config):
        raise errors.UserError(
            f"{config.model_type} is not a causal language model. {_DECODER_ONLY.format(key)}"
        )
    return loading.skeleton(config)


if __name__ == "__main__":
    running.run(main)
