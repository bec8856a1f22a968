"""Compares a model's next-token distributions with other models', on held-out examples."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm import tqdm

from stages.core.data import batches
from stages.core.data.batches import Batch
from stages.core.data.examples import Examples
from stages.core.errors import UserError
from stages.core.model import devices, vocabulary
from stages.core.model.heads import Head
from stages.core.train.teacher_cache import HiddenStates

Reference = Callable[[Batch, slice], Tensor]  # its logits at some of the scored positions
Predictions = Callable[[Batch], Iterable[tuple[slice, Tensor]]]  # the same for all, in chunks
_CHUNK = 128


@dataclass(frozen=True)
class Fidelity:
    """Each tensor has a number for each scored position. Each dictionary is by the reference."""

    loss: Tensor  # NaN at a sequence's last position, which has no next token to predict
    kl: dict[str, Tensor]  # KL(reference ‖ model), in nats
    top1: dict[str, Tensor]  # 1 where both rank the same token first


@torch.no_grad()
def compare(
    model: Predictions,
    references: Mapping[str, Reference],
    examples: Examples,
    device: torch.device = devices.CPU.device,
) -> Fidelity:
    """Returns how well `model` agrees with each reference, with one chunk's logits in memory."""
    losses, kl, top1 = [], defaultdict(list), defaultdict(list)
    for index in tqdm(range(len(examples)), desc="comparing logits", unit="seq"):
        batch = batches.collate(examples, [index], torch.device("cpu"))
        for rows, logits in model(batch):
            log_q = logits.to(device, torch.float32).log_softmax(-1)
            first, following = _likeliest(log_q), batch.following[rows].to(device)
            loss = -log_q.gather(1, following.clamp(min=0)[:, None])[:, 0]
            losses.append(loss.masked_fill_(following < 0, torch.nan))
            for name, reference in references.items():
                theirs = vocabulary.resize_logits(reference(batch, rows), log_q.shape[-1])
                log_p = theirs.float().log_softmax(-1)
                top1[name].append(_likeliest(log_p) == first)
                kl[name].append(log_p.exp().mul_(log_p.sub_(log_q)).sum(-1))
    kls, tops = (
        {n: torch.cat(parts).cpu().double() for n, parts in each.items()} for each in (kl, top1)
    )
    if not all(values.isfinite().all() for values in kls.values()):
        raise UserError(
            "the logits are not finite on the test data. If the model was tuned, lower lr. For "
            "openvino, set evaluate.kv_cache_precision to f32, and "
            "evaluate.dynamic_quantization_group_size to 0."
        )
    return Fidelity(torch.cat(losses).cpu().double(), kls, tops)


def _likeliest(log_p: Tensor) -> Tensor:
    """On a CPU, NumPy's search is vectorized, and torch's is not."""
    return torch.from_numpy(log_p.numpy().argmax(-1)) if log_p.is_cpu else log_p.argmax(-1)


def of_states(states: HiddenStates, head: Head) -> Reference:
    """Returns the model that has these last hidden states. It computes where the head is."""

    def logits(batch: Batch, rows: slice) -> Tensor:
        (index,) = batch.indices
        hidden = states.hidden[states.offsets[index] : states.offsets[index + 1]][rows]
        return head(torch.tensor(hidden).to(head.weight.device))

    return logits


def of_chunks(chunks: Callable[[Tensor, int], Iterable[Tensor]]) -> Predictions:
    """Takes what gives a whole sequence's logits, [1, length], so many positions at a time."""

    def scored(batch: Batch) -> Iterator[tuple[slice, Tensor]]:
        start = 0
        for chunk in chunks(batch.tokens, _CHUNK):
            bounds = torch.tensor([start, start + len(chunk)])
            first, end = torch.searchsorted(batch.scored, bounds).tolist()
            if first < end:
                whole = end - first == len(chunk)
                yield slice(first, end), chunk if whole else chunk[batch.scored[first:end] - start]
            start += len(chunk)

    return scored


def of_reference(reference: Reference) -> Predictions:
    """Returns a reference as a model to be scored."""

    def scored(batch: Batch) -> Iterator[tuple[slice, Tensor]]:
        for start in range(0, len(batch.scored), _CHUNK):
            yield (rows := slice(start, start + _CHUNK)), reference(batch, rows)

    return scored


def by_sequence(values: Tensor, examples: Examples) -> list[float]:
    """Returns each sequence's sum over the mean length, so that their mean is that of the whole."""
    parts = values.tensor_split(examples.scored_offsets()[1:-1].tolist())
    mean_length = int((~values.isnan()).sum()) / len(examples)
    return [round(float(part.nansum()) / mean_length, 8) for part in parts]
