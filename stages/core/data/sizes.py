"""What the sizes that are `auto` become. They follow from the model, never from the machine."""

import math
from dataclasses import dataclass
from typing import Any, Literal

Auto = int | Literal["auto"]
_TOKENS_PER_CHANNEL = 64  # of the residual stream; the widest layers have about 20 for each input
WRITTEN_TOKENS = 40_000  # about what the mix has before the model continues it
_WINDOWS = 128, 2048  # the shortest and the longest
_ANSWERS = 128, 512
_BESIDE_OWN_DATA = 0.4  # The user's data leads, and other kinds of text still get enough.
_MOST_FOR_EXPERTS = 4  # times the tokens of a dense model
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


@dataclass(frozen=True)
class Sizes:
    """Numbers of tokens."""

    window: int  # of text
    calibration: int
    answer: int  # that the model writes to one prompt, at most


def of(config: Any, seqlen: Auto = "auto", calibration_samples: Auto = "auto") -> Sizes:
    """Returns them for a Transformers config, given what the user has set."""
    config = config.get_text_config()
    width, context = config.hidden_size, getattr(config, "max_position_embeddings", None)
    suited = _between(2 ** int(math.log2(width / 2)), *_WINDOWS)
    window = min(suited, context or suited) if seqlen == "auto" else seqlen
    answer = min(_between(suited // 2, *_ANSWERS), (context or 2 * suited) // 2)
    if calibration_samples != "auto":
        return Sizes(window, calibration_samples * window, answer)
    # An expert sees only a share of the tokens, but it is narrower too.
    experts = max(getattr(config, name, None) or 1 for name in _EXPERT_COUNTS)
    share = (getattr(config, "num_experts_per_tok", None) or experts) / experts
    more = _between(round(share**-0.5), 1, _MOST_FOR_EXPERTS)
    return Sizes(window, max(_TOKENS_PER_CHANNEL * width, WRITTEN_TOKENS) * more, answer)


def mix_share(mix: float | Literal["auto"], shipped: bool) -> float:
    """Returns the least share of the calibration that is the built-in mix.

    The `shipped` source is only English chat, which the mix has enough of.
    """
    return (1.0 if shipped else _BESIDE_OWN_DATA) if mix == "auto" else mix


def mix_tokens(calibration: float, own: float, is_whole: bool) -> int:
    """Returns the tokens of the built-in mix, beside the user's `own` in that calibration."""
    return round(max(calibration - own, WRITTEN_TOKENS * is_whole))


def _between(value: int, least: int, most: int) -> int:
    return max(least, min(value, most))
