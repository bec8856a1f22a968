"""Refuses a model that llama.cpp cannot be given, before any costly stage."""

import copy
from pathlib import Path

from transformers import PreTrainedModel

from stages.core.data.served import Served
from stages.core.errors import UserError
from stages.core.formats.format import Format
from stages.core.formats.gguf import (
    architecture,
    carried,
    families,
    menu,
    projector,
    sizes,
    tensors,
    token_list,
    vocabulary,
    writer,
)
from stages.core.model import generation_config, loading
from stages.core.pipeline.settings import Params
from stages.core.quant import schemes
from stages.core.quant.settings import Compress

_BLOCK = 32


def require_family(entry: Format, checkpoint: Path) -> None:
    """Returns if llama.cpp reads this architecture as Transformers does."""
    if loading.is_causal(config := loading.load_config(checkpoint)):
        architecture.require_known(config.get_text_config())


def require(entry: Format, p: Params, skeleton: PreTrainedModel, served: Served) -> None:
    """Returns if a file of that kind can hold the model, its tokenizer and its stop tokens."""
    projector.require(served.checkpoint)
    generation_config.require_followed_by_servers(served.generation, entry.name)
    require_known(skeleton, header := writer.header_of(served))
    if p.rotate.method != "none":
        loading.untie(skeleton := copy.deepcopy(skeleton))
    if entry.follows_compress:
        schemes.require_no_input_scales(p.compress, entry.name)
        require_codes_fit(skeleton, p.compress)
    # Only its files show a draft head, and they may not have been fetched yet.
    extra = carried.of(served.checkpoint, sizes.tunes_experts(p), with_draft=False)
    counted = sizes.count(entry, skeleton, header, extra)
    menu.menu(entry, p, skeleton, schemes.inventory_of(skeleton), counted)


def require_known(skeleton: PreTrainedModel, header: writer.Header) -> None:
    """Returns if a file can hold the tokenizer and the stop tokens."""
    architecture.require_known(config := skeleton.config.get_text_config())
    token_list.require_same_text(header.tokenizer, vocabulary.rules(header.tokenizer, config).kind)
    stops = generation_config.stop_tokens(header.generation.get("eos_token_id"))
    if len(stops) > len(vocabulary.STOPS):
        raise UserError(
            f"GGUF holds {len(vocabulary.STOPS)} stop tokens, and the model has {len(stops)}. "
            f"{families.WITHOUT} Or name fewer in its {generation_config.FILE}."
        )


def require_codes_fit(skeleton: PreTrainedModel, settings: Compress) -> None:
    """Returns if a file can hold the codes that `compress.*` gives, as they are."""
    runs = {name: entry.run for entry in tensors.of(skeleton).values() for name in entry.sources}
    for name, scheme in schemes.assign(skeleton, settings).items():
        if scheme.group_size % _BLOCK or runs[name] % _BLOCK:
            fix = (
                "Set compress.group_size to 32, 64 or 128, or take"
                if runs[name] % _BLOCK == 0
                else "Take"
            )
            raise UserError(
                f"GGUF holds blocks of {_BLOCK} weights, and {name} would get groups of "
                f"{scheme.group_size}. {fix} gguf-codes out of export.formats."
            )
