"""How many sequences each source gives to the train, validation and test parts."""

import itertools
import random
from collections import Counter
from typing import TypeVar

from stages.core.data.readers.passages import fingerprint
from stages.core.errors import UserError

T = TypeVar("T")
HELD_OUT = ("test", "validation")
PARTS = (*HELD_OUT, "train")  # in the order of dealing
SMALL_SHARE = 0.2  # of a small source is held out, or half of that for one part alone


def position(key: str, split_seed: int) -> float:
    """Returns a number from 0 up to 1 that only `key` and the seed decide, whatever the spacing.

    The test part is taken from the low end and the validation part from the high end. So no row
    passes from one to the other when rows are added. Rows that belong together need one key.
    """
    return int.from_bytes(fingerprint(f"{split_seed} {key}")[:6]) / 2**48


def part_of(key: str, split_seed: int, test_share: float, validation_share: float) -> str:
    """Returns the part of a row, which no other row has a say in."""
    place = position(key, split_seed)
    return (
        "test" if place < test_share else "validation" if 1 - place < validation_share else "train"
    )


def shares(sizes: dict[str, int], weights: list[float]) -> list[dict[str, int]]:
    """Returns each part's sequences, divided among the sources by their weights."""
    divided: list[dict[str, int]] = [{} for _ in weights]
    for part, total in sizes.items():
        exact = [total * weight / sum(weights) for weight in weights]
        by_remainder = sorted(range(len(exact)), key=lambda index: -(exact[index] % 1))
        rounded_up = by_remainder[: total - sum(map(int, exact))]
        for index, share in enumerate(divided):
            share[part] = int(exact[index]) + (index in rounded_up)
    return divided


def held_out(wanted: dict[str, int], available: float, training: float) -> dict[str, float]:
    """Returns the held-out parts' sequences: what training leaves, if that is more than a share.

    It returns nothing for a small source, whose parts are then those of `small_shares`.
    """
    total = sum(wanted[part] for part in HELD_OUT)
    left = available - training if training < available else 0
    room = sum(small_shares(wanted).values()) * available
    if not total or (room < total and left < room):
        return {}
    exact = {part: wanted[part] * min(total, max(room, left)) / total for part in HELD_OUT}
    return {part: round(size) or size for part, size in exact.items()}


def small_shares(wanted: dict[str, int]) -> dict[str, float]:
    """Returns the share of a small source that each held-out part takes."""
    total = sum(wanted[part] for part in HELD_OUT)
    share = SMALL_SHARE * sum(bool(wanted[part]) for part in HELD_OUT) / len(HELD_OUT)
    return {part: share * wanted[part] / (total or 1) for part in HELD_OUT}


def split_prompts(
    prompts: list[str], wanted: dict[str, int], split_seed: int, seed: int, fixed: bool = True
) -> dict[str, list[str]]:
    """Returns each part's prompts. Training prompts recur if there are too few.

    If it wants -1 for training, each is taken once. A `fixed` size can do with a single one.
    """
    has_spare = fixed and len(prompts) > wanted["test"] + wanted["validation"]
    sizes = held_out(wanted, len(prompts), 1 if has_spare else len(prompts))
    sizes = sizes or _within_small_shares(prompts, wanted, split_seed)
    test, validation = (max(int(sizes[part]), bool(wanted[part])) for part in HELD_OUT)
    if len(prompts) <= test + validation:
        raise UserError(
            f"data.prompts has {len(prompts)} usable prompts, and each part needs its own. Add "
            "prompts that wwb.prompts lacks, or raise data.seqlen if prompts were too long for it."
        )
    order = sorted(prompts, key=lambda prompt: position(prompt, split_seed))
    train = shuffled(order[test : len(order) - validation], seed)
    if wanted["train"] >= 0:
        train = list(itertools.islice(itertools.cycle(train), wanted["train"]))
    return {"test": order[:test], "validation": order[::-1][:validation], "train": train}


def _within_small_shares(
    prompts: list[str], wanted: dict[str, int], split_seed: int
) -> dict[str, float]:
    shares = small_shares(wanted)
    counts = Counter(part_of(p, split_seed, shares["test"], shares["validation"]) for p in prompts)
    most = max(1, len(prompts) // len(PARTS))  # Of a few prompts, chance could hold out all.
    return {part: min(counts[part], wanted[part], most) for part in HELD_OUT}


def shuffled(items: list[T], seed: int) -> list[T]:
    """Returns the items in an order that `seed` decides."""
    return random.Random(seed).sample(items, len(items))
