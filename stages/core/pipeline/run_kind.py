"""The one decision on what kind of run this is, and on where it tunes. Stages are told."""

from typing import Literal, NamedTuple

from stages.core.quant.settings import Compress
from stages.core.train.settings import Finetune

Kind = Literal["copy", "distill", "task"]
_AIMS = {
    "copy": "copies the model as closely as it can",
    "distill": "distils another teacher",
    "task": "learns a task from the data",
}


class Run(NamedTuple):
    """A stage declares what it reads of it, as in `run.needs_teacher`."""

    kind: Kind
    trains: bool  # It takes any steps at all.
    tunes_in_float: bool  # It learns unrounded, and that result is what is rounded.
    frozen_share: float  # the last share of the steps, in which the codes are frozen
    stays_float: bool = False  # `compress.*` rounds nothing.

    @property
    def needs_teacher(self) -> bool:
        """If not, it learns the data's own next tokens, and where documents end."""
        return self.kind != "task"

    @property
    def has_other_teacher(self) -> bool:
        """Whether it learns from another model than itself."""
        return self.kind == "distill"

    @property
    def learns(self) -> bool:
        """Whether the model is meant to move away from the original."""
        return self.kind != "copy"

    @property
    def tunes_rounded(self) -> bool:
        """Whether any steps come after the rounding."""
        return self.trains and (not self.tunes_in_float or bool(self.frozen_share))

    @property
    def learns_through_quantizers(self) -> bool:
        """Whether it has something new to learn, and the codes are to change for that."""
        return self.learns and not self.tunes_in_float and self.frozen_share < 1

    @property
    def metric(self) -> str:
        """The score in metrics/eval.json that tuning lowers."""
        return "kl" if self.needs_teacher else "loss"

    def described(self) -> str:
        """Returns a sentence for the log."""
        places = {"in float": self.tunes_in_float, "after the rounding": self.tunes_rounded}
        where = " and ".join(place for place, tunes in places.items() if tunes)
        return f"this run {_AIMS[self.kind]}, and tunes {where or 'nothing'}"


def decide(finetune: Finetune, compress: Compress, other_teacher: bool) -> Run:
    """Returns the run that these parameters ask for."""
    kind: Kind = "task" if finetune.objective == "sft" else "distill" if other_teacher else "copy"
    learns, share, stays_float = kind != "copy", finetune.frozen_share, compress.mode == "none"
    if not finetune.epochs:
        return Run(kind, False, False, 1.0, stays_float)
    if stays_float:
        return Run(kind, True, True, 0.0, stays_float)
    rerounds = learns if finetune.absorb == "auto" else finetune.absorb == "reround"
    if share == "auto":
        share = 0.0
        if not rerounds and compress.init == "gptq" and finetune.trainable == "adapters":
            # A code that flips undoes what GPTQ did to make up for its error. Only something new
            # to learn is worth that.
            share = 0.5 if learns else 1.0
    return Run(kind, True, rerounds and share != 1, share)
