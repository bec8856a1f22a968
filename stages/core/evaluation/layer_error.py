"""How far each block of a student is from that of its float source, in the residual stream."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from stages.core.data.examples import Examples
from stages.core.model import blocks, wrappers

Trace = list[tuple[Tensor, Tensor]]  # each block's input and output, [1, tokens, width]


def trace(model: PreTrainedModel, sample: Examples) -> list[Trace]:
    """Returns each sequence's trace, on the host."""
    return _run(model, _sequences(sample), [])


def errors(
    model: PreTrainedModel, sample: Examples, expected: list[Trace]
) -> dict[str, list[float]]:
    """Returns for each block the length of a token's error over that of a reference, averaged.

    `own`: given the float model's input, against what the block should add to it.
    `accumulated`: given the student's own input, against the whole stream.
    """
    shares: dict[str, list[list[Tensor]]] = {"own": [], "accumulated": []}
    both = _run(model, _sequences(sample) * 2, expected)
    for fed, free, right in zip(both, both[len(sample) :], expected, strict=False):
        rows = list(zip(fed, free, right, strict=True))
        shares["own"].append([_share(alone[1] - b, b - a) for alone, _, (a, b) in rows])
        shares["accumulated"].append([_share(chained[1] - b, b) for _, chained, (_, b) in rows])
    return {
        kind: [round(float(torch.cat(block).mean()), 6) for block in zip(*sequences, strict=True)]
        for kind, sequences in shares.items()
    }


def _sequences(sample: Examples) -> list[Tensor]:
    return [torch.tensor(example.tokens).long()[None] for example in sample]


def _share(error: Tensor, reference: Tensor) -> Tensor:
    return torch.flatten(error.norm(dim=-1) / reference.norm(dim=-1).clamp(min=1e-12))


@torch.no_grad()
def _run(model: PreTrainedModel, sequences: list[Tensor], given: list[Trace]) -> list[Trace]:
    """Runs all sequences at once, so that a streamed model loads each block once.

    For the first of them, as many as are `given`, each block gets the input that it had there.
    """
    lengths = [tokens.shape[1] for tokens in sequences]
    traces: list[Trace] = [[] for _ in sequences]

    def around(number: int, block: nn.Module, stream: Tensor, *args: Any, **kwargs: Any) -> Any:
        stream = stream.clone()
        for row, known in enumerate(given):
            stream[row, : lengths[row]] = known[number][0][0].to(stream)
        output = block(stream, *args, **kwargs)
        before, after = stream.cpu().float(), blocks.hidden_states_of(output).cpu().float()
        for row, length in enumerate(lengths):
            traces[row].append((before[None, row, :length], after[None, row, :length]))
        return output

    arounds = {name: partial(around, number) for number, name in enumerate(blocks.find(model))}
    padded = nn.utils.rnn.pad_sequence([tokens[0] for tokens in sequences], batch_first=True)
    with wrappers.wrapping(model, arounds):
        model.base_model(input_ids=padded.to(model.device), use_cache=False)
    return traces
