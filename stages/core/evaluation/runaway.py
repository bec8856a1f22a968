"""Finds the answers that loop, or that do not stop, where the original's are sound."""

from statistics import fmean

Tokens = list[int]
_TAIL, _RUN = 64, 4  # A loop shows in an answer's last so many tokens, as few distinct runs.
_UNFINISHED = 0.9  # of the limit, since an answer's text may be tokenized into fewer tokens


def share(references: list[Tokens], answers: list[Tokens], limit: int) -> float:
    """Returns the share of such answers. Each had at most `limit` tokens to stop in.

    An original that stops only just within the limit proves nothing, so it must stop within half.
    """
    return fmean(
        (_loops(answer) and not _loops(reference))
        or (len(answer) >= _UNFINISHED * limit and len(reference) <= limit / 2)
        for reference, answer in zip(references, answers, strict=True)
    )


def _loops(tokens: Tokens) -> bool:
    """Whether it ends with something said three times or more."""
    tail = tokens[-_TAIL:]
    runs = [tuple(tail[start : start + _RUN]) for start in range(len(tail) - _RUN + 1)]
    return len(tail) == _TAIL and len(set(runs)) <= _TAIL // 3
