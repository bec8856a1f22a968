"""A tiny student with its objective, and the comparison of gradients."""

import tiny
import torch

from benchmarks import in_memory
from stages.core.data import batches
from stages.core.model import devices, forward, heads
from stages.core.quant import fq_lora
from stages.core.train import objectives
from stages.core.train.objectives import TokenObjective
from stages.core.train.teacher_cache import HiddenStates

CPU = torch.device("cpu")


def student_and_task(
    architecture, data, settings, where=devices.CPU, on_the_fly=False, frozen=False
):
    """Any adapters that it has are far from 0, so that every tensor has a gradient."""
    teacher = tiny.model(architecture)
    everything = batches.collate(data, range(len(data)), CPU)
    targets = HiddenStates(
        forward.hidden_states(teacher, everything).numpy(), data.scored_offsets()
    )
    start = in_memory.compress(tiny.model(architecture), data, settings)
    if frozen:
        student = in_memory.frozen(tiny.model(architecture), start, where, on_the_fly)
    else:
        student = in_memory.through_quantizers(
            tiny.model(architecture), start, settings, where, on_the_fly=on_the_fly
        )
        torch.manual_seed(1)
        for quantizer in student.tuned.quantizers.values():
            quantizer.lora_B.data.normal_(std=0.02)
        student.refresh()
    objective = objectives.Distillation(
        heads.verified(student.model, everything), heads.verified(teacher, everything), targets
    )
    return student, TokenObjective(data, objective)


def gradients(student):
    return {
        f"{name}.{key}": tensor.grad
        for name, quantizer in student.tuned.quantizers.items()
        for key, tensor in fq_lora.tensors(quantizer).items()
    }


def assert_same(found, expected, tolerance=1e-4):
    assert found.keys() == expected.keys()
    for key, gradient in expected.items():
        assert (found[key] - gradient).norm() <= tolerance * gradient.norm(), key
