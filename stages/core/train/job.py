"""What `finetune` was asked to do, and the learners that it can do it with."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from transformers import PreTrainedModel

from stages.core.distributed.ranks import Ranks
from stages.core.model import devices, loading
from stages.core.model.streaming import Replacements
from stages.core.quant.artifact import QuantizedModel
from stages.core.quant.fq_state import Compressed, State
from stages.core.train import loop, objectives
from stages.core.train.checkpoints import Best, Checkpoints
from stages.core.train.history import History
from stages.core.train.learner import Learner
from stages.core.train.objectives import TokenObjective
from stages.core.train.settings import Finetune

# Takes a mapped model and its tuned weights, and returns them with the run's rotations applied.
Rotate = Callable[[PreTrainedModel, Replacements], Replacements]


@dataclass(frozen=True)
class Outcome:
    """The state to keep. Only the leader has its tensors."""

    epoch: int  # 0 is the untuned state
    scores: dict[str, float]
    changes: QuantizedModel
    whole: bool = False  # The changes then stand in for the untuned model, and do not add to it.


@dataclass(frozen=True)
class Job:
    """One run's settings and surroundings."""

    checkpoint: Path
    rotate: Rotate
    settings: Finetune
    lr: float
    seed: int
    lora_rank: int
    frozen_share: float
    skipped: int  # training examples, from the first
    similarity: loop.Similarity | None
    where: devices.Placement
    ranks: Ranks
    history: History

    def train(
        self, learner: Learner, saved: Checkpoints, phases: tuple[bool, ...] = (False, True)
    ) -> Best:
        """Returns the best state of those `phases`. The leader gets its whole tensors."""
        training, validation = self._tasks(learner)
        best = loop.train(
            learner,
            replace(training, skipped=self.skipped),
            validation,
            self.settings,
            self.lr,
            self.seed,
            self.history,
            self.similarity,
            self.frozen_share,
            saved,
            phases=phases,
        )
        tensors = best.state.quantizers, best.state.weights
        return replace(best, state=State(*map(self.ranks.gather_to_leader, tensors)))

    def validate(self, learner: Learner) -> dict[str, float]:
        """Returns the scores of an untuned learner, and records them as those of step 0."""
        given = learner, self._tasks(learner)[1], self.settings, self.history, self.similarity
        return loop.validate(*given, 0, 0, None).scores

    def float_lora(self, start: Compressed) -> Learner:
        """Returns a learner of PEFT's adapters on the float model `start`."""
        from stages.core.train.trainable import peft_lora  # PEFT takes seconds to import

        model = self.float_model(start, self.where)
        return peft_lora.learner(model, self.lora_rank, self.seed, self.where, self.ranks)

    def float_model(self, start: Compressed, where: devices.Placement) -> PreTrainedModel:
        """Returns the checkpoint with the weights of `start`, on the host."""
        model = loading.load_on_host(self.checkpoint, where.dtype)
        loading.apply_weights(model, {n: one.to(model.dtype) for n, one in start.weights.items()})
        return model

    def _tasks(self, learner: Learner) -> list[TokenObjective]:
        own = self.settings
        return objectives.build(learner, own.aim, own.temperature, own.ce_weight)
