"""Pairs the training and validation examples with the run's objective."""

from dataclasses import replace

import torch

from stages.core import batches, examples, heads, paths, sharding, targets
from stages.core.distillation import Distillation
from stages.core.learner import Learner
from stages.core.supervision import Supervision
from stages.core.trainer import Task


def of(
    learner: Learner, objective: str, temperature: float = 1.0, ce_weight: float = 0.0
) -> list[Task]:
    """For training, and for validation."""
    model, device = learner.model, learner.model.device
    parts = {part: examples.read(paths.TOKENS, part) for part in ("train", "validation")}
    with torch.no_grad():
        checked = sharding.run(model, heads.of_model, batches.collate(parts["train"], [0], device))
    changing = learner.ranks.sharded or model.get_output_embeddings().weight.requires_grad
    head = None if changing else checked
    if objective == "sft":
        return [Task(replace(one, predicting=True), Supervision(head)) for one in parts.values()]
    teacher_head = targets.read_head(paths.TEACHER, device)
    stored = {part: targets.read(paths.TEACHER, part, one) for part, one in parts.items()}
    return [
        Task(one, Distillation(head, teacher_head, stored[part], temperature, ce_weight))
        for part, one in parts.items()
    ]
