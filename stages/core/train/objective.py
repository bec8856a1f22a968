"""What each objective asks of the pipeline. No other file goes by an objective's name.

It imports no torch. The losses themselves are in `objectives.py`.
"""

from typing import Literal, NamedTuple

Name = Literal["distill", "sft"]


class Objective(NamedTuple):
    """A stage declares and reads it as `finetune.aim`. A report looks it up in `BY_NAME`."""

    needs_teacher: bool  # If not, it learns the data's own next tokens, and where documents end.
    metric: str  # the score in metrics/eval.json that it lowers
    title: str  # of that score, within a sentence
    gate: str  # the parameter in `gates` that limits that score

    def learns_anew(self, other_teacher: bool) -> bool:
        """Whether the model learns something new, and does not just teach itself.

        Such a run is meant to move away from the original, and `absorb: auto` rounds it again.
        """
        return other_teacher or not self.needs_teacher

    def gates(self, other_teacher: bool) -> set[str]:
        """Returns the gates on quality that `auto` switches on."""
        faithful = (
            set()
            if self.learns_anew(other_teacher)
            else {"max_worst_kl", "min_top1", "min_similarity"}
        )
        return {self.gate, *faithful}


BY_NAME: dict[str, Objective] = {
    "distill": Objective(True, "kl", "KL divergence", "max_kl"),
    "sft": Objective(False, "loss", "cross-entropy", "max_loss_increase"),
}
