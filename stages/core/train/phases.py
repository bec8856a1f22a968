"""Divides a run's steps between two phases: the weights learn, and then the codes are frozen."""

import math
from dataclasses import dataclass, replace
from typing import Any

from stages.core.quant import artifact
from stages.core.train import loop, objectives
from stages.core.train.checkpoints import Best, Checkpoints
from stages.core.train.history import History
from stages.core.train.learner import Learner
from stages.core.train.settings import Finetune


@dataclass(frozen=True)
class Phases:
    """Each returns its best state, whole. Only the leader is sure to have one without codes."""

    data: objectives.Data
    settings: Finetune
    lr: float
    seed: int
    frozen_share: float
    skipped: int  # training examples, from the first
    similarity: loop.Similarity | None
    history: History

    def first(self, learner: Learner, saved: Checkpoints) -> Best:
        """Takes the steps before the codes are frozen."""
        span = slice(None)
        if self.settings.epochs != "auto":
            count = len(self.data.train) - self.skipped
            steps = self.settings.epochs * math.ceil(count / self.settings.batch_size)
            span = slice(round(steps * (1 - self.frozen_share)))
        return self._train(learner, saved, span)

    def second(self, learner: Learner, saved: Checkpoints, best: Best | None = None) -> Best:
        """Takes the other steps. `best` is the learner's own start, if that is validated."""
        done = sum(entry.curve == "train" for entry in self.history.entries)
        was_open = done and self.settings.epochs == "auto"
        steps = round(done / (1 - self.frozen_share)) if was_open else None
        return self._train(learner, saved, slice(done, None), steps=steps, best=best)

    def _train(self, learner: Learner, saved: Checkpoints, span: slice, **more: Any) -> Best:
        settings = self.settings
        training, validation = objectives.build(
            learner, self.data, settings.temperature, settings.ce_weight
        )
        best = loop.train(
            learner,
            replace(training, skipped=self.skipped),
            validation,
            settings,
            self.lr,
            self.seed,
            self.history,
            saved,
            self.similarity,
            span=span,
            **more,
        )
        schemes, ranks = best.state.schemes(), learner.ranks
        parts = ranks.gather(best.state.parts(), wanted=ranks.leads or bool(schemes))
        return replace(best, state=artifact.from_parts(parts, schemes))
