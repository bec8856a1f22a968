"""Whether a teacher and a student mean the same by each token."""

from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedTokenizerBase

from stages.core.errors import UserError


def require_same(student: PreTrainedTokenizerBase, teacher: PreTrainedTokenizerBase) -> None:
    """Refuses a teacher whose tokens differ from the student's."""
    ours, theirs = (
        {number: token for token, number in one.get_vocab().items()} for one in (student, teacher)
    )
    if differing := sorted(n for n in ours | theirs if ours.get(n) != theirs.get(n)):
        first = differing[0]
        shown = [repr(one[first]) if first in one else "missing" for one in (theirs, ours)]
        raise UserError(
            f"teacher.model has another vocabulary than `model`: {len(differing):,} of "
            f"{len(ours | theirs):,} tokens differ. Token {first} is {shown[0]} in the teacher and "
            f"{shown[1]} in the student. Choose a teacher of the same family, or leave it empty."
        )


def resize_logits(teacher_logits: Tensor, size: int) -> Tensor:
    """Returns [positions, size] for a student with `size` logits. The surplus is padding.

    The student's own get no probability, which stays finite so that `p · log p` is 0.
    """
    missing = size - teacher_logits.shape[-1]
    return pad(teacher_logits, (0, missing), value=-1e30) if missing else teacher_logits
