"""Downloads the models, and refuses one that would fail in a later, costlier stage."""

from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path

from transformers import PreTrainedConfig, PreTrainedModel

from stages.core import params, paths, running
from stages.core.data import served, served_template, sizes, tokenization
from stages.core.data.readers import prompt_files, row_formats, sources
from stages.core.data.settings import Data
from stages.core.errors import UserError
from stages.core.evaluation import lm_eval_harness
from stages.core.model import generation_config, loading, structure, vocabulary, weight_files
from stages.core.pipeline import artifacts, checks, estimate, pins
from stages.core.quant.rotation import residual_roles

PARAMS = (
    "data.source data.samples data.seqlen data.config data.split data.format data.column chat "
    "rotate.method compress.mode compress.init finetune.sharding export lm_eval.tasks "
    "run.needs_teacher run.has_other_teacher run.learns has_answers"
)
PARTS = "limits"
_ROWS_FROM_HUB = 10_000
_DECODER_ONLY = "Set `{}` to a decoder-only language model."


def main() -> None:
    p = params.load()
    model, teacher = pins.read(paths.MODEL_PIN), pins.read(paths.TEACHER_PIN)
    # All that the configs can show comes before any weights are fetched.
    if model.base or model.float_copy or teacher.float_copy:
        artifacts.read_manifest(paths.MERGED)
    entries = p.export.entries()
    for entry in entries:
        entry.limits.require_family(entry, pins.fetch_config(model))
    config = _float_config("model", pins.fetch_config(model), p.data.seqlen)
    configs = {"model": config}
    skeleton = _skeleton("model", config)
    awq = p.compress.init == "awq" and p.compress.mode != "none"
    _require_possible(skeleton, p.rotate.method != "none", awq, p.finetune.sharding == "fsdp")
    if p.rotate.method != "none":
        residual_roles.find(skeleton)
    if p.run.has_other_teacher:
        config = _float_config("teacher.model", pins.fetch_config(teacher), p.data.seqlen)
        _skeleton("teacher.model", config)
        configs["teacher.model"] = config
    estimate.warn()

    described = pins.fetch_tokenizer(model)
    if loading.is_multimodal(skeleton.config) and not any(described.glob("*processor_config.json")):
        raise UserError(
            f"{described} has no processor for images. "
            "Save it there with `processor.save_pretrained`."
        )
    chat = p.chat
    if chat.system is None and (shared := _shared_system(p.data)):
        print(f"chat.system is that of all your conversations: {shared[:200]!r}")
        chat = chat.model_copy(update={"system": shared})
    tokenizer = tokenization.load_tokenizer(described, chat)
    for key, config in configs.items():
        vocabulary.require_rows(key, config.get_text_config().vocab_size, tokenizer, _texts(p.data))
    conversations = (item.tools for item in _items(p.data) if isinstance(item, row_formats.Chat))
    templates = served_template.candidates(described, chat, p.data.source != "self", conversations)
    generation = generation_config.with_stops(
        generation_config.read(described), tokenizer, p.run.learns
    )
    if names := generation_config.left_out(described):
        print(f"{generation_config.FILE}: neither scored with nor exported: {', '.join(names)}")
    context = min(filter(None, map(loading.context_length, configs.values())), default=None)
    settled = served.Served(Path(model.name).name, described, chat, generation, templates, context)
    for entry in entries:
        entry.limits.require(entry, p, skeleton, settled)
    if p.lm_eval.tasks:
        lm_eval_harness.load(p.lm_eval.tasks, lm_eval_harness.folder(pins.read(paths.LM_EVAL_PIN)))

    # Later stages then need no network.
    encoders = [paths.WWB_ENCODER_PIN] * p.has_answers + [paths.SELECTION_ENCODER_PIN]
    for encoder in map(pins.read, encoders):
        if encoder != pins.OFF:
            pins.fetch(encoder)
    pins.copy_notices(model, paths.NOTICES)
    weight_files.require_sound(pins.fetch(model))
    if p.run.has_other_teacher:
        vocabulary.require_same(tokenizer, tokenization.load_tokenizer(pins.fetch(teacher)))
        weight_files.require_sound(pins.fetch(teacher))
    count, length = p.data.samples, p.data.seqlen
    if p.data.source == "self" and p.run.needs_teacher and count != "auto":
        # Writing the corpus is costly itself. About half its tokens, or more, will be scored.
        length = sizes.of(skeleton.config).answer if length == "auto" else length
        checks.require_room_for_teacher(pins.fetch(teacher), count * length // 2)
    served.write(paths.PREFLIGHT, settled)


def _shared_system(data: Data) -> str | None:
    pairs = zip(pins.read_all(paths.DATA_PIN), Data.sources(data), strict=True)
    return sources.shared_system([(pin, entry) for pin, entry in pairs if entry.source != "self"])


def _items(data: Data) -> Iterator[row_formats.Item]:
    """Yields what the sources hold, and the first rows of those on the hub."""
    for pin, entry in zip(pins.read_all(paths.DATA_PIN), Data.sources(data), strict=True):
        if entry.source == "self":
            yield from prompt_files.read(pins.fetch(pin))
            continue
        with closing(sources.read(pin, entry)) as items:
            yield from islice(items, _ROWS_FROM_HUB if pin.kind == "hub" else None)
        for split in sources.held_out(pin, entry, documents=False).values():
            yield from split


def _texts(data: Data) -> Iterator[str]:
    for item in _items(data):
        if isinstance(item, row_formats.Chat):
            yield from (str(value) for turn in item.messages for value in turn.values())
            yield str(item.tools)
        else:
            yield item if isinstance(item, str) else item.text


def _require_possible(
    skeleton: PreTrainedModel, rotates: bool, uses_awq: bool, shards: bool
) -> None:
    """Returns if the model can be rotated, given to AWQ and sharded, as far as those are asked."""
    if unknown := structure.unknown_experts(skeleton):
        raise UserError(
            f"the experts in {unknown} of this {skeleton.config.model_type} model are not "
            "gated MLPs as Transformers stacks them, so they cannot be rounded. "
            "Choose another model."
        )
    if not (traits := structure.unusual_traits(skeleton)):
        return
    model = f"this {skeleton.config.model_type} model {traits[0]}"
    if rotates:
        raise UserError(f"{model}, so it cannot be rotated. Set rotate.method to none.")
    if uses_awq:
        raise UserError(f"{model}, which NNCF's AWQ does not take here. Set compress.init to gptq.")
    if shards and structure.has_experts(skeleton):
        raise UserError(
            f"{model}, which cannot be sharded. Set finetune.sharding to ddp, and to save "
            "memory finetune.gradient_checkpointing to true."
        )


def _float_config(key: str, checkpoint: Path, seqlen: int | str) -> PreTrainedConfig:
    weight_files.require_no_adapter(checkpoint)
    config = loading.load_config(checkpoint)
    if loading.is_encoder(config):
        raise UserError(f"{config.model_type} is an encoder model. {_DECODER_ONLY.format(key)}")
    context = loading.context_length(config)
    if context and isinstance(seqlen, int) and seqlen > context:
        raise UserError(
            f"data.seqlen is {seqlen}, beyond the {key}'s context. Lower it to {context}."
        )
    return config


def _skeleton(key: str, config: PreTrainedConfig) -> PreTrainedModel:
    if not loading.is_causal(config):
        raise UserError(
            f"{config.model_type} is not a causal language model. {_DECODER_ONLY.format(key)}"
        )
    return loading.skeleton(config)


if __name__ == "__main__":
    running.run(main)
