"""The one generation config that references, scoring and every export share."""

import json
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PreTrainedTokenizerBase

from stages.core.base import artifacts
from stages.core.data import rendering
from stages.core.errors import UserError, first_line

FILE = "generation_config.json"
Settings = dict[str, Any]
# These say how Transformers runs, or what it returns. They change no answer's text.
_OF_THE_PROGRAM = {
    *("use_cache", "cache_implementation", "cache_config", "compile_config", "disable_compile"),
    *("prefill_chunk_size", "low_memory", "return_dict_in_generate", "output_scores"),
    *("output_logits", "output_attentions", "output_hidden_states", "transformers_version"),
    *("is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule"),
    *("assistant_confidence_threshold", "assistant_early_exit", "assistant_lookbehind"),
    *("target_lookbehind", "prompt_lookup_num_tokens", "max_matching_ngram_size"),
    *("_from_model_config", "_commit_hash"),
}
# These need code from the hub, give several answers, rewrite the prompt or depend on the clock.
_UNSUPPORTED = {
    *("penalty_alpha", "dola_layers", "constraints", "force_words_ids", "num_beam_groups"),
    *("diversity_penalty", "num_return_sequences", "token_healing", "max_time"),
}
_FLOATS = ("temperature", "repetition_penalty", "encoder_repetition_penalty")
# These change a greedy answer. The first look at the padding too, or at one row alone.
_ONE_AT_A_TIME = {
    *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length", "guidance_scale"),
    *("forced_bos_token_id", "bad_words_ids", "sequence_bias", "stop_strings"),
}
_NOT_IN_GENAI = _ONE_AT_A_TIME - {"stop_strings"} | {
    *("encoder_repetition_penalty", "forced_eos_token_id", "exponential_decay_length_penalty"),
    *("suppress_tokens", "begin_suppress_tokens", "watermarking_config"),
}
_NEUTRAL = {"num_beam_groups": 1, "num_return_sequences": 1, "guidance_scale": 1}
_NEUTRAL |= {"encoder_repetition_penalty": 1}


def read(checkpoint: Path) -> Settings:
    """Returns the checkpoint's settings, without those that Transformers or GenAI would refuse."""
    own = _stored(checkpoint)
    kept = {k: v for k, v in own.items() if k not in _OF_THE_PROGRAM | _UNSUPPORTED}
    try:
        kept |= {key: float(kept[key]) for key in _FLOATS if key in kept}
        if kept.get("temperature", 1) <= 0:
            kept["do_sample"] = False
        for key, least in {"top_k": 1, "no_repeat_ngram_size": 1, "pad_token_id": 0}.items():
            if kept.get(key, least) < least:  # Programs differ in their way to say none.
                del kept[key]
        if kept.get("do_sample") or kept.get("repetition_penalty", 1) != 1:
            kept.pop("num_beams", None)  # GenAI's beam search takes neither.
        if isinstance(kept.get("stop_strings"), str):
            kept["stop_strings"] = [kept["stop_strings"]]
        if kept.get("repetition_penalty", 1) <= 0:
            raise ValueError("`repetition_penalty` must be above 0")
        GenerationConfig(**kept)
    except (TypeError, ValueError) as error:
        raise _faulty(checkpoint, error) from error
    return kept


def with_stops(settings: Settings, tokenizer: PreTrainedTokenizerBase, learns: bool) -> Settings:
    """Returns the settings with stop tokens. A model that `learns` also stops as its data do."""
    stops = stop_tokens(settings.get("eos_token_id")) or stop_tokens(tokenizer.eos_token_id)
    ending = "".join(rendering.closings(tokenizer)[-1:]) if learns else ""
    if ending.strip() in rendering.special_tokens(tokenizer):
        stops.append(tokenizer.convert_tokens_to_ids(ending.strip()))
    elif ending.strip():
        settings = settings | {"stop_strings": [*settings.get("stop_strings", ()), ending]}
    stops = list(dict.fromkeys([*stops, *stop_tokens(tokenizer.eos_token_id if learns else None)]))
    return settings | ({"eos_token_id": stops if len(stops) > 1 else stops[0]} if stops else {})


def recorded(folder: Path, checkpoint: Path, tokenizer: PreTrainedTokenizerBase) -> Settings:
    """Returns the settings in the folder's manifest. One of an earlier release has none."""
    found = artifacts.read_manifest(folder).get("generation")
    return dict(found or with_stops(read(checkpoint), tokenizer, learns=False))


def remarks(checkpoint: Path) -> list[str]:
    """Returns a sentence on the settings that are left out, and one on those that GenAI ignores."""
    own, kept = _stored(checkpoint), read(checkpoint)
    beams = {"num_beams"} if own.get("num_beams", 1) > 1 else set()
    found = []
    if dropped := _active(own, (_UNSUPPORTED | beams) - kept.keys()):
        found.append(f"{FILE}: left out, since not every runtime takes them: {', '.join(dropped)}")
    if ignored := _active(kept, _NOT_IN_GENAI):
        found.append(
            f"{FILE}: kept and scored with, but OpenVINO GenAI ignores: {', '.join(ignored)}"
        )
    return found


def stop_tokens(eos: int | list[int] | None) -> list[int]:
    """Returns an `eos_token_id` as a list."""
    return [] if eos is None else [eos] if isinstance(eos, int) else list(eos)


def allows_batches(config: GenerationConfig) -> bool:
    """Whether the settings give each row of a batch the answer that it would get alone."""
    return not _active(vars(config), _ONE_AT_A_TIME)


def _active(settings: Settings, names: set[str]) -> list[str]:
    return [
        name
        for name in sorted(names)
        if settings.get(name) not in (None, [], _NEUTRAL.get(name))
        and (settings[name] or name.endswith("_id"))
    ]


def _stored(checkpoint: Path) -> Settings:
    """Without that file, Transformers takes the settings from the model's config."""
    own = (checkpoint / FILE).exists()
    try:
        found = dict(json.loads((checkpoint / (FILE if own else "config.json")).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise _faulty(checkpoint, error) from error
    if not own:
        known = vars(GenerationConfig())
        found = {k: v for k, v in ((found.get("text_config") or {}) | found).items() if k in known}
    return {key: value for key, value in found.items() if value is not None}


def _faulty(checkpoint: Path, error: Exception) -> UserError:
    return UserError(
        f"the generation settings in {checkpoint} are not valid ({first_line(error)}). "
        f"Mend its {FILE}; for a model from the hub, in a copy from `hf download --local-dir`."
    )
