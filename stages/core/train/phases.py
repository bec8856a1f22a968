"""Divides a run's steps between two phases: the weights learn, and then the codes are frozen."""

import math
from dataclasses import dataclass, replace

from stages.core import paths
from stages.core.data import examples
from stages.core.quant import artifact
from stages.core.train import loop, objectives
from stages.core.train.checkpoints import Best, Checkpoints
from stages.core.train.history import History
from stages.core.train.learner import Learner
from stages.core.train.objectives import TokenObjective
from stages.core.train.settings import Finetune


@dataclass(frozen=True)
class Phases:
    """Each returns its best state, whole. Only the leader is sure to have one without codes."""

    settings: Finetune
    lr: float
    seed: int
    frozen_share: float
    skipped: int  # training examples, from the first
    similarity: loop.Similarity | None
    history: History

    @property
    def switch(self) -> int:
        """The number of steps before the codes are frozen."""
        count = len(examples.read(paths.TOKENS, "train")) - self.skipped
        steps = self.settings.epochs * math.ceil(count / self.settings.batch_size)
        return round(steps * (1 - self.frozen_share))

    def first(self, learner: Learner, saved: Checkpoints) -> Best:
        """Takes the steps before the switch."""
        return self._train(learner, saved, slice(self.switch), None)

    def second(self, learner: Learner, saved: Checkpoints, best: Best | None = None) -> Best:
        """Takes the other steps. `best` is the learner's own start, if that is validated."""
        return self._train(learner, saved, slice(self.switch, None), best)

    def validate(self, learner: Learner) -> dict[str, float]:
        """Returns the scores of an untuned learner, and records them as those of step 0."""
        validation = self._tasks(learner)[1]
        return loop.validate(
            learner, validation, self.settings, self.history, self.similarity, 0, 0
        )

    def _train(self, learner: Learner, saved: Checkpoints, span: slice, best: Best | None) -> Best:
        training, validation = self._tasks(learner)
        best = loop.train(
            learner,
            replace(training, skipped=self.skipped),
            validation,
            self.settings,
            self.lr,
            self.seed,
            self.history,
            saved,
            self.similarity,
            span=span,
            best=best,
        )
        schemes, ranks = best.state.schemes(), learner.ranks
        parts = ranks.gather(best.state.parts(), wanted=ranks.leads or bool(schemes))
        return replace(best, state=artifact.from_parts(parts, schemes))

    def _tasks(self, learner: Learner) -> list[TokenObjective]:
        own = self.settings
        return objectives.build(learner, own.aim, own.temperature, own.ce_weight)
