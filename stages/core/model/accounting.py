"""Names each tensor of the checkpoint that an export does not hold.

A writer says what it has written, and all the rest is left out. So a writer that forgets a tensor,
or forgets to say, cannot hide it.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from stages.core.model import experts, loading, unloaded, weight_files

_DRAFT = "This is a draft head for speculative decoding, {}. The answers are the same without it."
_NO_DRAFT = _DRAFT.format("which this export has no place for")
_ROTATED = _DRAFT.format("which cannot read the hidden states of a rotated model")
_UNUSED = "Transformers does not load this, so the original's answers do not depend on it."
_FP8 = "The original rounds its activations to FP8 with this, and it was read as a float model."
_TOWER = "This is for images or sound, and this export has no place for it."
_MISSING = "This is part of the language model, and this export has no place for it."


def settled(checkpoint: Path, notes: dict[str, Any], rotated: bool) -> dict[str, Any]:
    """Returns a writer's notes with `left_out` in place of their `written`, and prints that.

    `written` has names as `loading.load_mapped` gives them with its towers, or as `unloaded` does.
    The name of one of the model's modules stands for all that it has loaded.
    """
    notes = dict(notes)
    groups = left_out(checkpoint, notes.pop("written", ()), rotated)
    for group in groups:
        count = f"{group['tensors']:,} tensor{'s' * (group['tensors'] > 1)}"
        print(f"left out: {', '.join(group['names'])} ({count}). {group['reason']}")
    return notes | {"left_out": groups}


def left_out(checkpoint: Path, written: Iterable[str], rotated: bool) -> list[dict[str, Any]]:
    """Returns for each `reason` the `names` in short, and the number of `tensors`."""
    config, held = loading.load_config(checkpoint), set(written)
    experts.split(whole := loading.on_meta(config))
    of_text, extra = loading.skeleton(config).state_dict(), unloaded.tensors(checkpoint)
    draft = _ROTATED if rotated else _NO_DRAFT
    reasons = {name: _MISSING if name in of_text else _TOWER for name in _lacking(whole, held)}
    for name in extra:
        if name not in held:
            unused = _FP8 if unloaded.OF_ACTIVATIONS.search(name) else _UNUSED
            reasons[name] = draft if unloaded.is_of_draft_head(name, config) else unused
    by_reason = defaultdict(list)
    for name, reason in reasons.items():
        by_reason[reason].append(name)
    # Transformers may respell the names that it loads, so each kind is set against its own.
    stored = [*weight_files.read(weight_files.find(checkpoint)), *extra]
    return [
        {
            "names": _in_short(names, stored if names[0] in extra else whole.state_dict()),
            "tensors": len(names),
            "reason": reason,
        }
        for reason, names in by_reason.items()
    ]


def _lacking(model: PreTrainedModel, held: set[str]) -> Iterator[str]:
    """Yields a name of each tensor that is not held. Tied ones have several, and any will do."""
    names = defaultdict(list)
    for name, tensor in model.state_dict(keep_vars=True).items():
        names[id(tensor)].append(name)
    for aliases in names.values():
        if all(held.isdisjoint(_prefixes(name)) for name in aliases):
            yield aliases[0]


def _in_short(names: Collection[str], among: Iterable[str]) -> list[str]:
    """Returns the widest modules that hold only `names`, with a star for numbers that vary."""
    shared = {prefix for name in set(among).difference(names) for prefix in _prefixes(name)}
    alike = defaultdict(set)
    for name in names:
        prefix = next((prefix for prefix in _prefixes(name) if prefix not in shared), name)
        short = name if prefix == name else f"{prefix}.*"
        if unloaded.OF_ACTIVATIONS.search(name):  # Every layer has one.
            short = f"*.{name.rpartition('.')[2]}"
        alike[re.sub(r"(?<=\.)\d+(?=\.)", "*", short)].add(short)
    return sorted(pattern if len(shorts) > 1 else shorts.pop() for pattern, shorts in alike.items())


def _prefixes(name: str) -> Iterator[str]:
    return accumulate(name.split("."), "{}.{}".format)
