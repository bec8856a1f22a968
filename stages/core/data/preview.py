"""Shows one example as the model gets it, with its scored tokens marked."""

import itertools
import re

from transformers import PreTrainedTokenizerBase

from stages.core.data.examples import Example

Piece = tuple[str, bool]  # some of the text, and whether it is scored
_CHARACTERS, _PIECES = 600, 12  # of a piece, and of an example


def pieces(tokenizer: PreTrainedTokenizerBase, example: Example) -> list[Piece]:
    """Returns the example's text in runs. A token is scored if the prediction of it counts."""
    tokens, scored = example.tokens.tolist(), [False, *example.scored[:-1].tolist()]
    runs, end, before = [], 0, ""
    for counts, run in itertools.islice(itertools.groupby(scored), _PIECES):
        end += len(list(run))
        # Decoded alone, a run could lose its first space.
        upto = str(tokenizer.decode(tokens[:end], clean_up_tokenization_spaces=False)).rstrip(
            "\ufffd"
        )
        text, before, half = upto[len(before) :], upto, _CHARACTERS // 2
        runs.append(
            (f"{text[:half]} … {text[-half:]}" if len(text) > _CHARACTERS else text, counts)
        )
    return runs + [(" …", False)] * (end < len(tokens))


def for_terminal(runs: list[Piece]) -> str:
    """Returns the pieces with brackets around the scored ones, and control characters spelled."""
    text = "".join(f"⟦{piece}⟧" if counts else piece for piece, counts in runs)
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)
