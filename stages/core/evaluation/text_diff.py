"""Finds where an answer first differs from its reference."""

from transformers import PreTrainedTokenizerBase


def first_differing_spans(
    tokenizer: PreTrainedTokenizerBase, *texts: str
) -> list[tuple[int, int] | None]:
    """Returns the span of the first token that differs in each of two texts; empty at its end."""
    if texts[0] == texts[1]:
        return [None, None]
    pieces = []
    for text in texts:
        spans = [(at, at + 1) for at in range(len(text))]  # for a tokenizer without offsets
        if getattr(tokenizer, "is_fast", False):
            encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
            spans = encoded["offset_mapping"]
        pieces.append([(text[:end], (start, end)) for start, end in spans])
        pieces[-1].append((f"{text}\0", (len(text), len(text))))
    return next(
        [ours[1], theirs[1]] for ours, theirs in zip(*pieces, strict=False) if ours[0] != theirs[0]
    )
