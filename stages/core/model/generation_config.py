"""The one generation config that references, scoring and every export share."""

import json
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PreTrainedTokenizerBase

from stages.core.data import rendering
from stages.core.errors import UserError, first_line

FILE = "generation_config.json"
Settings = dict[str, Any]
# What both Transformers and GenAI follow. With any other, scores would not be of what is served.
_KEPT = {
    *("bos_token_id", "eos_token_id", "pad_token_id", "stop_strings", "repetition_penalty"),
    *("max_length", "max_new_tokens", "min_new_tokens"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p"),
}
_BOOKKEEPING = {"_from_model_config", "_commit_hash", "transformers_version", "use_cache"}
_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}  # Transformers' defaults


def read(checkpoint: Path) -> Settings:
    """Returns those of the checkpoint's settings that every stage and export follows."""
    kept = {key: value for key, value in _stored(checkpoint).items() if key in _KEPT}
    try:
        kept |= {k: float(kept[k]) for k in ("temperature", "repetition_penalty") if k in kept}
        if kept.get("temperature", 1) <= 0:
            kept["do_sample"] = False
        for key, least in {"top_k": 1, "pad_token_id": 0}.items():
            if kept.get(key, least) < least:  # Programs differ in their way to say none.
                del kept[key]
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


def left_out(checkpoint: Path) -> list[str]:
    """Returns the names of the settings that the checkpoint has and `read` does not keep."""
    used = {key for key, value in _stored(checkpoint).items() if value}
    return sorted(used - _KEPT - _BOOKKEEPING)


def sampling(settings: Settings) -> Settings:
    """Returns how Transformers draws a token, for a runtime that knows no `do_sample`."""
    if not settings.get("do_sample"):
        return {"temperature": 0.0}
    return {key: settings.get(key, default) for key, default in _SAMPLING.items()}


def stop_tokens(eos: int | list[int] | None) -> list[int]:
    """Returns an `eos_token_id` as a list."""
    return [] if eos is None else [eos] if isinstance(eos, int) else list(eos)


def _stored(checkpoint: Path) -> Settings:
    """Without that file, Transformers takes the settings from the model's config."""
    has_file = (checkpoint / FILE).exists()
    try:
        settings = dict(
            json.loads((checkpoint / (FILE if has_file else "config.json")).read_bytes())
        )
    except (OSError, ValueError, TypeError) as error:
        raise _faulty(checkpoint, error) from error
    if not has_file:
        known = vars(GenerationConfig())
        settings = {
            k: v for k, v in ((settings.get("text_config") or {}) | settings).items() if k in known
        }
    return {key: value for key, value in settings.items() if value is not None}


def _faulty(checkpoint: Path, error: Exception) -> UserError:
    return UserError(
        f"the generation settings in {checkpoint} are not valid ({first_line(error)}). "
        f"Mend its {FILE}; for a model from the hub, in a copy from `hf download --local-dir`."
    )


def require_followed_by_servers(settings: Settings, entry: str) -> None:
    """Refuses what neither llama.cpp nor vLLM takes from a model's files."""
    for key in filter(settings.get, ("stop_strings", "min_new_tokens")):
        raise UserError(
            f"the model is scored with {key} of {settings[key]!r}, which {entry}'s servers would "
            f"ignore. Take {entry} out of export.formats. Or remove that from the model's "
            f"{FILE}, and make its template end replies with a special token."
        )
