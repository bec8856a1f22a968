"""Predicts the KL divergence that rounding a weight adds, without rounding it.

With E the error, H the second moment of the inputs x and G that of the gradients g, it is about
`½ · mean(|g|² |x|²) · trace(Eᵀ G E H) / (trace G · trace H)`. An error is spread evenly over its
step. GPTQ's feedback leaves of each diagonal element of H and G only its LDL pivot.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from stages.core.quant.inventory import MEASURED_GROUPS, MEASURED_STEPS

_FINEST = MEASURED_GROUPS[0]  # The others are made of these.


def kl_by_group(weight: Tensor, strength: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Returns the KL of `MEASURED_STEPS` in each of the `MEASURED_GROUPS`.

    `strength` is `mean(|g|² |x|²)`. `rows` and `columns` are the cost of an error in each, as
    shares of G's trace and of H's. All may have a first axis of experts.
    """
    width, kls = weight.shape[-1], []
    weight = pad(weight, (0, -width % _FINEST)) if width % _FINEST else weight
    groups = weight.unflatten(-1, (-1, _FINEST))
    ends = torch.stack([groups.amax(-1), -groups.amin(-1)]).float().clamp_(min=0)
    for size in (min(width, group) if group > 0 else width for group in MEASURED_GROUPS):
        count = -(-size // _FINEST)
        spans = pad(ends, (0, -ends.shape[-1] % count)).unflatten(-1, (-1, count)).amax(-1).sum(0)
        costs = pad(columns, (0, -width % (count * _FINEST))).unflatten(-1, (-1, count * _FINEST))
        kls.append((rows[..., None, :] @ spans.square() @ costs.sum(-1, keepdim=True))[..., 0, 0])
    return torch.stack(kls, -1) * (strength[..., None] / (2 * 12 * MEASURED_STEPS**2))


def shares(diagonal: Tensor) -> Tensor:
    """Returns a moment's diagonal as shares of its trace, or 0 if that is 0."""
    return (diagonal / diagonal.sum(-1, keepdim=True)).nan_to_num(0.0, 0.0)
